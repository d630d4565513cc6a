"""A user's PPO script, for a release of TRL that has it: `ppo_script.py MODELS OUTPUT`."""

import json
import sys
from pathlib import Path

import datasets
import peft
import transformers
import trl
from torch.nn.parallel import DistributedDataParallel


def run(models, output, adapters):
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "policy", padding_side="left")
    prompts = datasets.load_from_disk(models / "pairs")["prompt"]
    rows = datasets.Dataset.from_dict({"input_ids": tokenizer(list(prompts)).input_ids})
    policy, reference = (
        transformers.AutoModelForCausalLM.from_pretrained(models / "policy") for _ in range(2)
    )
    reward, value = (
        transformers.AutoModelForSequenceClassification.from_pretrained(models / "reward")
        for _ in range(2)
    )
    args = trl.PPOConfig(
        output_dir=str(output),
        total_episodes=24,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=2,
        num_ppo_epochs=2,
        num_sample_generations=0,
        response_length=6,
        learning_rate=0.01,
        adam_epsilon=1e-4,
        save_steps=2,
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=True,
        report_to="none",
    )
    trainer = trl.PPOTrainer(
        args, tokenizer, policy, reference, reward, rows, value, None, rows, peft_config=adapters
    )
    if isinstance(wrapper := trainer.model, DistributedDataParallel):  # TRL's saving forgets it.
        vars(wrapper).update(config=wrapper.module.config, policy=wrapper.module.policy)
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    if args.should_save:
        kinds = [type(next(each.parameters())).__name__ for each in (policy, reference, reward)]
        (output / "parameters.json").write_text(json.dumps(kinds))


if __name__ == "__main__":
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    for name, adapters in (("full", None), ("lora", lora)):
        run(Path(sys.argv[1]), Path(sys.argv[2], name), adapters)

"""Trains a reward model, and then a policy against it. Nothing here mentions paramd.

    paramd-run --nproc-per-node 2 reward_model.py --deepspeed ds_config_offload.json

The reward model is a Llama with LoRA and a trained score head, and each backward pass follows two
forward passes. Users report size mismatches and tensors on the wrong device under ZeRO-3.
"""

import argparse
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

THINGS = ("film", "book", "meal", "song", "hotel", "game", "play", "trip")
PRAISE = ("wonderful", "great fun", "lovely", "very good")
BLAME = ("awful", "a dull mess", "terrible", "very bad")


class PairTrainer(transformers.Trainer):
    def compute_loss(  # type: ignore[override]
        self, model: Any, inputs: Any, **_: Any
    ) -> torch.Tensor:
        chosen, rejected = (model(**inputs[side]).logits.float() for side in ("chosen", "rejected"))
        return -torch.nn.functional.logsigmoid(chosen - rejected).mean()


def train_reward_model(name: str, folder: Path, arguments: dict[str, Any]) -> None:
    """Teaches it to prefer praise."""
    args = transformers.TrainingArguments(str(folder), remove_unused_columns=False, **arguments)
    transformers.set_seed(args.seed)  # For the new head.
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=1, pad_token_id=tokenizer.pad_token_id, dtype=torch.float32
    )
    lora = peft.LoraConfig(task_type="SEQ_CLS", modules_to_save=["score"])
    pairs = [
        {"chosen": f"The {thing} was {good}", "rejected": f"The {thing} was {bad}"}
        for thing in THINGS
        for good, bad in zip(PRAISE, BLAME, strict=True)
    ]

    def collate(rows: list[dict[str, str]]) -> dict[str, Any]:
        return {
            side: dict(tokenizer([row[side] for row in rows], padding=True, return_tensors="pt"))
            for side in ("chosen", "rejected")
        }

    trainer = PairTrainer(
        peft.get_peft_model(model, lora), args, collate, pairs, processing_class=tokenizer
    )
    trainer.train()
    trainer.save_state()
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()


def train_policy(name: str, reward: Path, folder: Path, arguments: dict[str, Any]) -> None:
    args = trl.GRPOConfig(
        str(folder), num_generations=4, max_completion_length=4, beta=0.02, **arguments
    )
    trainer = trl.GRPOTrainer(
        name,
        reward_funcs=str(reward),
        args=args,
        train_dataset=datasets.Dataset.from_dict({"prompt": [f"The {x} was" for x in THINGS]}),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
    )
    trainer.train()
    trainer.save_state()
    trainer.save_model()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output_dir", type=Path, default=Path("out/reward-model"))
    parser.add_argument("--deepspeed")
    parser.add_argument("--max_steps", type=int, default=12)
    parser.add_argument("--per_device_train_batch_size", type=int, default=4)
    parser.add_argument("--learning_rate", type=float, default=1e-3)
    arguments = vars(parser.parse_args())
    name, folder = arguments.pop("model"), arguments.pop("output_dir")
    arguments.update(bf16=True, logging_steps=1, use_cpu=not torch.accelerator.is_available())
    train_reward_model(name, folder / "reward", arguments)
    train_policy(name, folder / "reward", folder / "policy", arguments)


if __name__ == "__main__":
    main()

"""TRL's trainers on a tiny Llama. It knows nothing of paramd.

As a script it is a user's: `tiny_trl.py MODELS OUTPUT CASE...`, with each case as JSON.
"""

import contextlib
import itertools
import json
import os
import random
import sys
from pathlib import Path
from unittest import mock

import datasets
import peft
import tokenizers
import torch
import transformers
import trl

import tiny_training

datasets.disable_progress_bars()

GLOBAL_BATCH = 8
WORDS = [f"w{index}" for index in range(20)]


def save_models(folder):
    """A policy and a reward model. One sampled token in twenty ends an answer."""
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<eos>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )
    config = tiny_training.language_model().config
    config.update({"vocab_size": len(vocabulary), "pad_token_id": 0, "eos_token_id": 1})
    config.update({"initializer_range": 0.2, "num_labels": 1})
    config.update({"summary_dropout_prob": 0.0})  # A value head's, which each rank draws apart.
    for name, kind in (("policy", "CausalLM"), ("reward", "SequenceClassification")):
        getattr(transformers, f"LlamaFor{kind}")(config).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    rows("prompt", "chosen", "rejected").save_to_disk(folder / "pairs")
    return folder


def rows(*columns):
    generator = random.Random(0)

    def text():
        return "".join(f" {word}" for word in generator.choices(WORDS, k=generator.randint(1, 6)))

    return datasets.Dataset.from_dict({name: [text() for _ in range(32)] for name in columns})


def build(kind, models, output_dir, mix_in=lambda kind: kind, lora=False, **arguments):
    """`kind` is SFT, Reward, DPO, KTO, GRPO or RLOO. `mix_in` may change its classes."""
    policy, reward = str(models / "policy"), str(models / "reward")
    batch = GLOBAL_BATCH // int(os.environ.get("WORLD_SIZE", "1"))
    options = tiny_training.DEFAULTS | {"max_steps": 4, "bf16": False}
    options.update(per_device_train_batch_size=batch, per_device_eval_batch_size=batch)
    given = {"model": reward if kind == "Reward" else policy}
    if kind in ("GRPO", "RLOO"):
        options.update(num_generations=4, max_completion_length=12, beta=0.1)
        given.update(reward_funcs=reward, train_dataset=rows("prompt"))
    elif kind == "SFT":
        given.update(train_dataset=rows("prompt", "completion"))
    elif batch < GLOBAL_BATCH:  # Ranks share what they precompute through the dataset's folder.
        given.update(train_dataset=datasets.load_from_disk(models / "pairs"))
    else:
        given.update(train_dataset=rows("prompt", "chosen", "rejected"))
    if lora:
        task = "SEQ_CLS" if kind == "Reward" else "CAUSAL_LM"
        given.update(peft_config=peft.LoraConfig(task_type=task, target_modules="all-linear"))
    args = mix_in(getattr(trl, f"{kind}Config"))(output_dir=str(output_dir), **options | arguments)
    eval_dataset = given["train_dataset"].select(range(GLOBAL_BATCH))
    trainer = mix_in(getattr(trl, f"{kind}Trainer"))(args=args, eval_dataset=eval_dataset, **given)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


@contextlib.contextmanager
def sampling_alike_on_any_ranks(temper=lambda probabilities: probabilities):
    """TRL seeds each rank's sampling apart. Here a token's noise depends on its global row."""
    plain_sample, answers = transformers.GenerationMixin._sample, itertools.count()
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))

    def sample(*args, **kwargs):
        generator = torch.Generator().manual_seed(next(answers))

        def multinomial(probabilities, num_samples):
            shape = (ranks, *probabilities.shape)
            noise = torch.empty(shape).exponential_(generator=generator)[rank]
            return (temper(probabilities) / noise).argmax(-1, keepdim=True)

        with mock.patch("torch.multinomial", multinomial):
            return plain_sample(*args, **kwargs)

    with mock.patch.object(transformers.GenerationMixin, "_sample", sample):
        yield


def run(models, output_dir, **case):
    trainer = build(models=models, output_dir=output_dir, **case)
    with sampling_alike_on_any_ranks():
        trainer.train()
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    for number, each in enumerate(sys.argv[3:]):
        run(Path(sys.argv[1]), Path(sys.argv[2], str(number)), **json.loads(each))

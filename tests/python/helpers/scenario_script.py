"""A user's script for Transformers' Trainer, which knows nothing of paramd.

As a program it makes all RUNS in the current folder. A plain process makes the reference, with the
batch of both ranks.
"""

import json
import os
from pathlib import Path

import peft
import torch
import transformers as hf

ZERO3 = {"zero_optimization": {"stage": 3}}  # Without the key that gathers weights for saving.
SCHEDULED = {"max_steps": 10, "warmup_steps": 6, "save_strategy": "steps", "save_steps": 4}
BEST = {
    "max_steps": 3,
    "eval_strategy": "steps",
    "save_strategy": "steps",
    "eval_steps": 1,
    "save_steps": 1,
    "load_best_model_at_end": True,
    "metric_for_best_model": "earliness",
}
RUNS = {
    "whole": {"batch": 8},
    "halves": {"batch": 4, "gradient_accumulation_steps": 2},
    "quarters": {"batch": 2, "gradient_accumulation_steps": 4},
    "epochs": {
        "rows": 10,
        "gradient_accumulation_steps": 2,
        "max_steps": -1,
        "num_train_epochs": 2,
    },
    "scheduled": SCHEDULED,
    "resumed": SCHEDULED | {"checkpoint": "scheduled/checkpoint-4"},
    "best": BEST,
    "custom loss": {"use_liger_kernel": True, "eval_strategy": "steps", "eval_steps": 2},
    "adapter": {"adapt": True, "deepspeed": ZERO3, "merging_ranks": (0, 1)},
    "best adapter": BEST | {"adapt": True, "merging_ranks": (0,)},
}


def base_model():
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        vocab_size=101,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    return hf.LlamaForCausalLM(config)


def dataset(count):
    tokens = torch.randint(25, (count, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens]


def loss_from_logits(outputs, labels, num_items_in_batch):
    return outputs.logits.square().sum() / num_items_in_batch


def run(name, batch=2, rows=24, checkpoint=None, adapt=False, merging_ranks=(), **arguments):
    """`batch` is that of all ranks together."""
    model = base_model()
    if adapt:
        config = peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["lm_head"])
        model = peft.get_peft_model(model, config)
    defaults = {
        "use_cpu": True,
        "per_device_train_batch_size": batch // int(os.environ.get("WORLD_SIZE", 1)),
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,  # Keeps Adam from magnifying rounding noise.
        "max_steps": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": "none",
    }
    trainer = hf.Trainer(
        model,
        hf.TrainingArguments(name, **defaults | arguments),
        train_dataset=dataset(rows),
        eval_dataset=dataset(4),
        compute_loss_func=loss_from_logits if name == "custom loss" else None,
        compute_metrics=lambda found: {
            "earliness": -trainer.state.global_step,
            "spread": float(found.predictions.std()),
        },
    )
    trainer.train(checkpoint)
    trainer.save_model()
    if trainer.args.process_index in merging_ranks:
        merged = trainer.model.merge_and_unload()
    trainer.evaluate()
    if trainer.args.process_index in merging_ranks:
        merged.half().save_pretrained(Path(name, "merged"))
    if trainer.args.should_save:
        Path(name, "log.json").write_text(json.dumps(trainer.state.log_history))


if __name__ == "__main__":
    for name, options in RUNS.items():
        run(name, **options)

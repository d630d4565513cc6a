"""A loop with a DeepSpeed config. As a script, DeepSpeed itself runs it, and saves the results."""

import sys
from pathlib import Path

import accelerate
import torch
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler

from loops import Loop, loader, seeded
from support import ADAM_EPS

SAVED_AT = 4
CONFIG = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.2,
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True},
    "optimizer": {
        "type": "AdamW",
        "params": {"lr": "auto", "weight_decay": "auto", "eps": ADAM_EPS, "torch_adam": True},
    },
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(
            ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"
        ),
    },
}


def configured(build, config=CONFIG, seed=0, **options):
    accelerator = build(deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=config), **options)
    model = seeded(seed=seed)
    optimizer = DummyOptim(model.parameters(), lr=0.02, weight_decay=0.1)
    scheduler = DummyScheduler(optimizer, total_num_steps=12, warmup_num_steps=3)
    return Loop(accelerator, *accelerator.prepare(model, optimizer, loader(32), scheduler))


def outcome(loop):
    weights = dict(loop.accelerator.get_state_dict(loop.model))
    return {
        "weights": weights,
        "rates": loop.scheduler.get_last_lr(),
        "norm": float(loop.norms[-1]),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for precision in ("no", "bf16"):
        AcceleratorState._reset_state()
        GradientState._reset_state()
        loop = configured(accelerate.Accelerator, mixed_precision=precision).train(stop=SAVED_AT)
        loop.accelerator.save_state(folder / precision)
        torch.save(outcome(loop.train(SAVED_AT)), folder / f"{precision}.pt")

"""TRL's PPOTrainer is a hand-written Accelerate loop, which borrows Trainer's saving alone."""

from __future__ import annotations

import functools
import sys
from typing import Any

from paramd._native import Error
from paramd.accelerate._jobs import attach_untrained, stands_apart


def install() -> None:
    """It never prepares its reference and its reward model, but moves them whole to the device."""
    trainer_class: Any = sys.modules["trl.trainer.ppo_trainer"].PPOTrainer
    plain_create = trainer_class.create_optimizer_and_scheduler

    @functools.wraps(plain_create)
    def create_optimizer_and_scheduler(trainer: Any, *args: Any, **kwargs: Any) -> None:
        if trainer.args.deepspeed:
            raise Error(
                "paramd does not support deepspeed= in PPOConfig, which PPOTrainer never reads; "
                "name that config in Accelerate's file, and give that to paramd-run --config-file"
            )
        accelerator = trainer.accelerator
        for model in (trainer.ref_model, trainer.reward_model):
            if model is not None and stands_apart(model, trainer.model):
                attach_untrained(model, accelerator._job_options(accelerator._plugin))
        plain_create(trainer, *args, **kwargs)

    trainer_class.create_optimizer_and_scheduler = create_optimizer_and_scheduler

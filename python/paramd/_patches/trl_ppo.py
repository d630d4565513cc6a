"""TRL's PPOTrainer is a hand-written Accelerate loop, which borrows Trainer's saving alone."""

from __future__ import annotations

from typing import Any

from paramd._native import Error
from paramd._upstream.patching import wrap
from paramd.accelerate._jobs import attach_untrained, stands_apart


def patch_ppo_trainer() -> None:
    """PPOTrainer never prepares its reference and reward models, so they are attached here."""

    @wrap("trl.trainer.ppo_trainer:PPOTrainer", "create_optimizer_and_scheduler")
    def create(plain: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        if trainer.args.deepspeed:
            raise Error(
                "paramd does not support deepspeed= in PPOConfig, which PPOTrainer never reads; "
                "name that config in Accelerate's file, and give that to paramd-run --config-file"
            )
        accelerator = trainer.accelerator
        for model in (trainer.ref_model, trainer.reward_model):
            if model is not None and stands_apart(model, trainer.model):
                attach_untrained(model, accelerator._job_options(accelerator._plugin))
        plain(trainer, *args, **kwargs)

"""The engine that a Trainer with a DeepSpeed config shows as `deepspeed` and `model_wrapped`."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import Tensor

from paramd._engine.base import FrameworksEngine
from paramd._native import Error


class TrainersEngine(FrameworksEngine):
    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer.model_wrapped, trainer.accelerator)
        self.config = trainer.args.hf_deepspeed_config.config
        self.optimizer, self.lr_scheduler = trainer.optimizer, trainer.lr_scheduler
        self._settings = trainer._settings

    def backward(self, loss: Tensor, **kwargs: Any) -> Tensor:
        """Older scripts call this from their own training_step."""
        share = loss / self._settings.accumulation
        self._accelerator.backward(share * self._accelerator.gradient_accumulation_steps, **kwargs)
        return share

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Error(
            "under paramd, a Trainer's engine loads no checkpoint; pass resume_from_checkpoint to "
            "train(), or load the weights with load_state_dict_from_zero_checkpoint"
        )

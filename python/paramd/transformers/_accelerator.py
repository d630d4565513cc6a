"""Makes a Trainer's Accelerator leave the gradients, the step and the skipping to the shards."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.optim import Optimizer

from paramd._job import job_of
from paramd.accelerate._jobs import stands_apart
from paramd.accelerate._loop_optimizer import unwrapped


class ShardedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """Leaves the step to `take_step`, which returns whether the step was skipped."""

    step_was_skipped = False

    def __init__(self, optimizer: Optimizer, take_step: Callable[[], bool]) -> None:
        super().__init__(optimizer, device_placement=False)
        self._take_step = take_step
        self._is_accelerate_prepared = True

    def step(self, closure: None = None) -> None:
        if self.gradient_state.sync_gradients:
            self.step_was_skipped = self._take_step()


def take_over(
    trainer: Any, take_step: Callable[[], bool], attach_to_read: Callable[[nn.Module], None]
) -> None:
    """Gives a reference model or a teacher a read-only job, and prepares other models as usual."""
    accelerator = trainer.accelerator
    prepare_model, prepare_optimizer = accelerator.prepare_model, accelerator.prepare_optimizer

    def prepare_sharded_model(
        model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if model is not trainer.model and job_of(model) is None:
            if not (evaluation_mode and stands_apart(model, trainer.model)):
                return prepare_model(model, device_placement, evaluation_mode)
            attach_to_read(model)
        # In evaluation mode, Accelerate adds no DDP.
        return prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_sharded_optimizer(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if optimizer is trainer.optimizer:
            optimizer = ShardedOptimizer(unwrapped(optimizer), take_step)
        return prepare_optimizer(optimizer, *args, **kwargs)

    accelerator.prepare_model = prepare_sharded_model
    accelerator.prepare_optimizer = prepare_sharded_optimizer

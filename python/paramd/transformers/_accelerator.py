"""Makes a Trainer's Accelerator leave the gradients, the step and the skipping to the shards."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from paramd.accelerate._optimizer import ShardedOptimizer, unwrapped


def take_over(
    accelerator: Any,
    is_sharded: Callable[[nn.Module | Optimizer], bool],
    take_step: Callable[[], bool],
) -> None:
    """Other models and optimizers that it is given are prepared as usual."""
    prepare_model, prepare_optimizer = accelerator.prepare_model, accelerator.prepare_optimizer

    def prepare_sharded_model(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not is_sharded(model):
            return prepare_model(model, *args, **kwargs)
        return prepare_model(model, device_placement=False, evaluation_mode=True)  # So no DDP.

    def prepare_sharded_optimizer(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if is_sharded(optimizer):
            optimizer = ShardedOptimizer(unwrapped(optimizer), take_step)
        return prepare_optimizer(optimizer, *args, **kwargs)

    accelerator.prepare_model = prepare_sharded_model
    accelerator.prepare_optimizer = prepare_sharded_optimizer

"""Makes a Trainer's Accelerator leave the gradients, the step and the skipping to the shards."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from paramd._stateful import update_scale
from paramd.deepspeed import LossScaler


class ConfigScaler:
    """A DeepSpeed config's loss scaler, as much like a GradScaler as Trainer needs."""

    def __init__(self, scaler: LossScaler) -> None:
        self.scaler = scaler
        self.state_dict = scaler.state_dict
        self.load_state_dict = scaler.load_state_dict

    def get_scale(self) -> float:
        return self.scaler.scale

    def scale(self, loss: Tensor) -> Tensor:
        return loss.float() * self.scaler.scale


def update_scaler(scaler: GradScaler | ConfigScaler, overflowed: bool) -> None:
    if isinstance(scaler, ConfigScaler):
        scaler.scaler.update(overflowed)
    elif state := scaler.state_dict():
        update_scale(state, overflowed)
        scaler.load_state_dict(state)


class ShardedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """`take_step` returns whether the step was skipped."""

    def __init__(self, optimizer: Optimizer, take_step: Callable[[], bool]) -> None:
        super().__init__(optimizer, device_placement=False)
        self._take_step = take_step
        self._is_accelerate_prepared = True

    def step(self, closure: None = None) -> None:
        if self.gradient_state.sync_gradients:
            self._is_overflow = self._take_step()


def unwrapped(optimizer: Any) -> Optimizer:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer  # type: ignore[no-any-return]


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

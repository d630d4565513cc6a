"""An optimizer that Accelerate has prepared, and whose step the shards take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch.optim import Optimizer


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

"""A config's optimizer and scheduler, which replace the Trainer's own."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from paramd._native import Error
from paramd.accelerate._loop_optimizer import unwrapped
from paramd.deepspeed._settings import Settings

_logger = logging.getLogger("paramd")

_made: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def methods(trainer: Any, settings: Settings, plain: type) -> dict[str, Callable[..., Any]]:
    """Returns replacements for the Trainer's `create_optimizer` and `create_scheduler`."""

    def create_optimizer(*_: Any, **__: Any) -> Any:
        if trainer.optimizer is None and trainer.optimizer_cls_and_kwargs is None:
            trained = [each for each in trainer.model.parameters() if each.requires_grad]
            trainer.optimizer = settings.optimizer(trained)
            _made.add(trainer.optimizer)
        if unwrapped(trainer.optimizer) not in _made:
            raise _conflict("optimizer")
        return trainer.optimizer

    def create_scheduler(*_: Any, **__: Any) -> Any:
        if trainer.lr_scheduler is not None:
            raise _conflict("scheduler")
        trainer.lr_scheduler = settings.scheduler(unwrapped(trainer.optimizer))
        trainer._created_lr_scheduler = True  # The next train() then gets a new scheduler.
        return trainer.lr_scheduler

    result: dict[str, Callable[..., Any]] = {}
    for block, method, is_in_config in (
        ("optimizer", create_optimizer, settings.has_optimizer),
        ("scheduler", create_scheduler, settings.has_scheduler),
    ):
        name = method.__name__
        if is_in_config:
            result[name] = method
            owners = {each for each in type(trainer).__mro__ if name in vars(each)} - {plain}
            if any(not each.__module__.startswith("paramd.") for each in owners):
                _logger.warning("the config's %s takes the place of %s()'s", block, name)
    return result


def _conflict(block: str) -> Error:
    return Error(f"the Trainer was given its {block}, but the config also has one; remove either")

"""Refuses the ways in which Lightning would train without paramd under paramd-run.

It is apart from paramd.lightning, which needs the `lightning` package and not only its namesakes.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, NoReturn

from paramd._native import Error


def guard_fit(package: str, is_on_shards: Callable[[object], bool], remedy: str) -> None:
    """Evaluating and predicting stay as they are."""
    trainer_class = importlib.import_module(package).Trainer
    plain_fit = trainer_class.fit

    @functools.wraps(plain_fit)
    def fit(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_on_shards(trainer.strategy):
            _refuse(f"{package}'s {type(trainer.strategy).__name__}", remedy)
        return plain_fit(trainer, *args, **kwargs)

    trainer_class.fit = fit


def guard_fabric(package: str = "lightning_fabric") -> None:
    _guard_deepspeed(package, "Use the Trainer, or call paramd.attach in a plain PyTorch loop")


def guard_pytorch_lightning() -> None:
    remedy = "Import lightning.pytorch instead of pytorch_lightning"
    _guard_deepspeed("pytorch_lightning", remedy)
    guard_fit("pytorch_lightning", lambda _: False, remedy)


def _guard_deepspeed(package: str, remedy: str) -> None:
    strategy_class = importlib.import_module(f"{package}.strategies").DeepSpeedStrategy
    strategy_class.__init__ = lambda *_, **__: _refuse(f"{package}'s DeepSpeedStrategy", remedy)


def _refuse(what: str, remedy: str) -> NoReturn:
    raise Error(
        f"{what} would train without paramd. {remedy}, or use torchrun instead of paramd-run"
    )

"""Puts paramd in the place of Lightning's DeepSpeed strategy, and refuses to train without it."""

from __future__ import annotations

import importlib
from typing import Any, NoReturn

from paramd._native import Error
from paramd._upstream import find
from paramd._upstream.patching import patch, wrap

_USE_THE_TRAINER = "Use the Trainer, or call paramd.attach in a plain PyTorch loop"


def patch_lightning() -> None:
    # The other two packages can be installed without `lightning`, which this module needs.
    ours = importlib.import_module("paramd._patches.lightning_strategy")
    plain_class = find("lightning.pytorch.strategies:DeepSpeedStrategy")
    patch("lightning.pytorch.strategies", DeepSpeedStrategy=ours.DeepSpeedStrategy)
    patch("lightning.pytorch.strategies.deepspeed", DeepSpeedStrategy=ours.DeepSpeedStrategy)
    for entry in find("lightning.pytorch.strategies:StrategyRegistry").values():
        if entry["strategy"] is plain_class:
            entry["strategy"] = ours.DeepSpeedStrategy

    @wrap("lightning.pytorch:Trainer", "fit")
    def fit(plain: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(trainer.strategy, ours.Strategy):
            remedy = "Pass strategy='paramd' or a DeepSpeed strategy"
            _refuse("lightning.pytorch", trainer.strategy, remedy)
        return plain(trainer, *args, **kwargs)

    patch(
        "lightning.fabric.strategies:DeepSpeedStrategy",
        __init__=lambda self, *_, **__: _refuse("lightning.fabric", self, _USE_THE_TRAINER),
    )


def patch_lightning_fabric() -> None:
    patch(
        "lightning_fabric.strategies:DeepSpeedStrategy",
        __init__=lambda self, *_, **__: _refuse("lightning_fabric", self, _USE_THE_TRAINER),
    )


def patch_pytorch_lightning() -> None:
    """Evaluating and predicting stay as they are."""

    def refuse(strategy: object, *_: object, **__: object) -> NoReturn:
        remedy = "Import lightning.pytorch instead of pytorch_lightning"
        _refuse("pytorch_lightning", strategy, remedy)

    patch("pytorch_lightning.strategies:DeepSpeedStrategy", __init__=refuse)
    wrap("pytorch_lightning:Trainer", "fit")(lambda _, trainer, *a, **k: refuse(trainer.strategy))


def _refuse(package: str, strategy: object, remedy: str) -> NoReturn:
    raise Error(
        f"{package}'s {type(strategy).__name__} would train without paramd. {remedy}, or use "
        "torchrun instead of paramd-run"
    )

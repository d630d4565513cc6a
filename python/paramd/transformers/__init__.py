"""Transformers' Trainer, with the weights and the optimizer's state on paramd shards."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from paramd._upstream import check

if TYPE_CHECKING:
    from paramd.transformers._arguments import TrainingArguments
    from paramd.transformers._trainer import Trainer

__all__ = ["Trainer", "TrainingArguments"]

_HOMES = {"Trainer": "_trainer", "TrainingArguments": "_arguments"}


def __getattr__(name: str) -> Any:
    # Under paramd-run, importing Transformers' modules imports ours, so ours are imported late.
    if name not in _HOMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    importlib.import_module("transformers.trainer")
    check("Trainer")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

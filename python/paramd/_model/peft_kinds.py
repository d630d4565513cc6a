"""Recognises PEFT's modules. A model that has one has imported PEFT already."""

from __future__ import annotations

import sys

from torch import nn


def is_tuner(module: nn.Module) -> bool:
    """A LoraModel or the like: it holds the base model as `model`, and can merge into it."""
    return _is_a(module, "peft.tuners.tuners_utils", "BaseTuner")


def is_adapted(module: nn.Module) -> bool:
    """What PEFT has put in the place of one of the base model's modules."""
    return _is_a(module, "peft.tuners.tuners_utils", "BaseTunerLayer") or _is_a(
        module, "peft.utils.other", "AuxiliaryTrainingWrapper"
    )


def _is_a(module: nn.Module, home: str, name: str) -> bool:
    return isinstance(module, getattr(sys.modules.get(home), name, ()))

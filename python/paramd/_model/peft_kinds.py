"""Recognises PEFT's modules. A model that has one has imported PEFT already."""

from __future__ import annotations

from torch import nn

from paramd._upstream import find


def is_tuner(module: nn.Module) -> bool:
    """Whether it is a LoraModel or the like, which holds the base model and can merge into it."""
    return isinstance(module, find("peft.tuners.tuners_utils:BaseTuner") or ())


def is_adapted(module: nn.Module) -> bool:
    """Whether PEFT has put it in the place of one of the base model's modules."""
    kinds = ("peft.tuners.tuners_utils:BaseTunerLayer", "peft.utils.other:AuxiliaryTrainingWrapper")
    return any(isinstance(module, find(kind) or ()) for kind in kinds)

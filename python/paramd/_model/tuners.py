"""Overrides the methods of an attached PEFT tuner that would replace or convert parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn


def merge_and_unload(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    vars(tuner)["_paramd_link"].leave()
    return type(tuner).merge_and_unload(tuner, *args, **kwargs)


def unload(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    vars(tuner)["_paramd_link"].leave()
    return type(tuner).unload(tuner, *args, **kwargs)


def _cast_adapter_dtype(tuner: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Keeps load_adapter() from widening 16-bit weights, which must keep their job's dtype."""


OVERRIDES: tuple[Callable[..., Any], ...] = (
    merge_and_unload,
    unload,
    _cast_adapter_dtype,
)

"""Overrides the methods of an attached PEFT tuner that would write to the base model's weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

from paramd._native import Error


def merge_and_unload(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    vars(tuner)["_paramd_link"].leave()
    return type(tuner).merge_and_unload(tuner, *args, **kwargs)


def unload(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    vars(tuner)["_paramd_link"].leave()
    return type(tuner).unload(tuner, *args, **kwargs)


def merge_adapter(tuner: nn.Module, *args: Any, **kwargs: Any) -> NoReturn:
    raise Error(
        "merge_adapter() would change the base weights in place, but all trainers share them on "
        "the paramd shards. Use merge_and_unload() after training, job.export(folder, merge=True) "
        "at any time, or a copy.deepcopy of the model"
    )


def unmerge_adapter(tuner: nn.Module, *args: Any, **kwargs: Any) -> NoReturn:
    raise Error(
        "unmerge_adapter() would change the base weights in place, but all trainers share them on "
        "the paramd shards; call it before paramd.attach"
    )


def _cast_adapter_dtype(tuner: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Keeps load_adapter() from widening 16-bit weights, which must keep their job's dtype."""


OVERRIDES: tuple[Callable[..., Any], ...] = (
    merge_and_unload,
    unload,
    merge_adapter,
    unmerge_adapter,
    _cast_adapter_dtype,
)

"""Agreement between ranks, over the process group that a framework keeps anyway."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from paramd._native import Error

_Result = TypeVar("_Result")


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def barrier() -> None:
    if _is_distributed():
        dist.barrier()


def on_first_rank(function: Callable[[], _Result]) -> _Result:
    """Calls the function on rank 0. Every rank must call this, and gets the result or an error."""
    if not _is_distributed():
        return function()
    outcome: list[Any] = [None, None]
    failure = None
    if dist.get_rank() == 0:
        try:
            outcome[0] = function()
        except Exception as error:
            failure, outcome[1] = error, str(error)
    dist.broadcast_object_list(outcome, src=0)
    if outcome[1] is not None:
        raise failure or Error(outcome[1])
    result: _Result = outcome[0]
    return result

"""Agreement between ranks, over the process group that a framework keeps anyway."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from paramd._native import Error

_Result = TypeVar("_Result")

_POLL_SECONDS = 0.005
_PATIENCE_SECONDS = 0.5


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def barrier() -> None:
    if is_distributed():
        dist.barrier()


def all_agree(answer: bool, while_waiting: Callable[[], None]) -> bool:
    """Returns whether every rank says True. It returns False if a rank has died.

    `while_waiting` is called now and then until all ranks have come, and never once one has left.
    """
    if not is_distributed():
        return answer
    is_on_host = "gloo" in dist.get_backend() or not torch.cuda.is_available()
    answers = torch.tensor([int(answer)], device="cpu" if is_on_host else "cuda")
    work = dist.all_reduce(answers, dist.ReduceOp.MIN, async_op=True)
    due = time.monotonic() + _PATIENCE_SECONDS
    while not work.is_completed():
        time.sleep(_POLL_SECONDS)
        if time.monotonic() > due:
            while_waiting()
            due = time.monotonic() + _PATIENCE_SECONDS
    try:
        work.wait()
        dist.barrier()
    except RuntimeError:
        return False
    return bool(answers.item())


def from_all_ranks(own: _Result) -> list[_Result]:
    """Returns each rank's value. Every rank must call this."""
    if not is_distributed():
        return [own]
    values = [own] * dist.get_world_size()
    dist.all_gather_object(values, own)
    return values


def on_first_rank(function: Callable[[], _Result]) -> _Result:
    """Calls the function on rank 0. Every rank must call this, and gets the result or an error."""
    if not is_distributed():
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

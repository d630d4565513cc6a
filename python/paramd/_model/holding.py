"""Reading while a job's steps wait, so that all that is read is of one step."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from paramd import _native

_Result = TypeVar("_Result")


def once_while_held(native: _native.Job, body: Callable[[], _Result]) -> _Result:
    results: list[_Result] = []
    native.while_held(lambda: results.append(body()))
    return results[0]


def while_held(native: _native.Job, read: Callable[[], _Result]) -> _Result:
    """Calls `read` again if an outage has interrupted it."""
    outages_at_start: list[int] = []

    def start() -> _Result:
        outages_at_start.append(native.outages)
        return read()

    while True:
        try:
            return once_while_held(native, start)
        except _native.StepAborted:
            native.rejoin()
            # A rollback is announced before a read starts, and so is never hidden.
            if not outages_at_start or outages_at_start.pop() == native.outages:
                raise

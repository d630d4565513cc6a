"""Changes an attribute for a while, where a framework offers no other way in."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

_ABSENT = object()


def replace(owner: object, name: str, value: Any) -> Callable[[], None]:
    """Returns what undoes it, which may be called more than once."""
    before = vars(owner).get(name, _ABSENT)
    vars(owner)[name] = value

    def undo() -> None:
        if before is _ABSENT:
            vars(owner).pop(name, None)
        else:
            vars(owner)[name] = before

    return undo


@contextlib.contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    undo = replace(owner, name, value)
    try:
        yield
    finally:
        undo()

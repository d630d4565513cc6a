"""Changes an attribute for a while, where a framework offers no other way in."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

_ABSENT = object()


def replace(owner: object, name: str, value: Any) -> Callable[[], None]:
    """Returns a function that undoes the change, and that may be called more than once."""
    getattr(owner, name)  # If a library has renamed the attribute, fail rather than do nothing.
    before = vars(owner).get(name, _ABSENT)
    _put(owner, name, value)
    return lambda: _put(owner, name, before)


@contextlib.contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    undo = replace(owner, name, value)
    try:
        yield
    finally:
        undo()


def _put(owner: object, name: str, value: Any) -> None:
    """Sets or removes the attribute, without calling an instance's `__setattr__`."""
    if not isinstance(owner, type):
        vars(owner)[name] = value
        if value is _ABSENT:
            del vars(owner)[name]
    elif value is not _ABSENT:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)

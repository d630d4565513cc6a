"""Changes another library's attributes, for good or for a while, where it offers no other way."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from paramd._upstream import check_patched, find

_ABSENT = object()


def patch(owner: str, **values: Any) -> None:
    """Replaces names for the rest of the process. They need a `Patched` row in table.py."""
    check_patched(owner)
    for name, value in values.items():
        setattr(find(owner), name, value)


def wrap(owner: str, name: str) -> Callable[[Callable[..., Any]], None]:
    """Patches a function with the decorated one, which gets the original as its first argument."""

    def install(wrapper: Callable[..., Any]) -> None:
        check_patched(owner)
        plain = getattr(find(owner), name)
        wrapped = functools.wraps(plain)(lambda *args, **kwargs: wrapper(plain, *args, **kwargs))
        setattr(find(owner), name, wrapped)

    return install


@contextlib.contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    getattr(owner, name)  # If a library has renamed the attribute, fail rather than do nothing.
    before = vars(owner).get(name, _ABSENT)
    _put(owner, name, value)
    try:
        yield
    finally:
        _put(owner, name, before)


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

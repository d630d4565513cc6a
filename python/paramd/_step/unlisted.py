"""Finds the schedulers and scalers that a loop uses but has left out of `stateful`."""

from __future__ import annotations

import functools
import gc
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paramd._upstream.patching import wrap


class _Watch(threading.local):
    scalers: set[GradScaler] | None = None


_watch = _Watch()


def unlisted_schedulers(optimizer: Optimizer | None, listed: Iterable[object]) -> list[LRScheduler]:
    """An optimizer does not know its schedulers, so this searches the heap: use it rarely."""
    listed = list(listed)
    if not _search(optimizer, listed):
        return []
    gc.collect()  # A scheduler that the script has dropped does no harm.
    return _search(optimizer, listed)


def watch_scalers() -> None:
    """Starts to note which scalers this thread scales a loss with."""
    _patch_scale()
    _watch.scalers = set()


def used_scalers() -> set[GradScaler]:
    """Returns the scalers that were used since `watch_scalers`, and ends the watch."""
    used, _watch.scalers = _watch.scalers, None
    return used or set()


def _search(optimizer: Optimizer | None, listed: list[object]) -> list[LRScheduler]:
    found = [
        each
        for each in gc.get_referrers(*_with_subclasses(LRScheduler))
        # Unlike isinstance, this runs no code of a proxy's.
        if issubclass(type(each), LRScheduler) and vars(each).get("optimizer") is optimizer
    ]
    # A scheduler that another object holds, as a chain does, is saved with that object.
    covered = {id(part) for each in (*listed, *found) for part in _attributes_of(each)}
    covered.update(map(id, listed))
    return [each for each in found if id(each) not in covered]


def _with_subclasses(base: type[LRScheduler]) -> Iterator[type[LRScheduler]]:
    yield base
    for subclass in base.__subclasses__():
        yield from _with_subclasses(subclass)


def _attributes_of(holder: object) -> Iterator[object]:
    for value in getattr(holder, "__dict__", {}).values():
        if isinstance(value, dict):
            yield from value.values()
        else:
            yield from value if isinstance(value, list | tuple) else [value]


@functools.cache
def _patch_scale() -> None:
    """A scaled loss does not show that it was scaled, and under slots() the scaler never meets the
    optimizer. This call is the only sign."""

    @wrap("torch.amp:GradScaler", "scale")
    def scale(plain: Any, scaler: GradScaler, outputs: Any) -> Any:
        if _watch.scalers is not None and scaler.is_enabled():
            _watch.scalers.add(scaler)
        return plain(scaler, outputs)

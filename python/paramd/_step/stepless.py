"""Gives the job the loop's changes to weights without a step, for a snapshot or at the end."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch

from paramd._model.weights import Weights
from paramd._native import Lag, StepAborted


def commit_writes(weights: Weights) -> None:
    """Other ranks must not go on training, since they may have yet to make the same changes."""
    if weights.writes.changed():
        _commit(weights, weights.writes.send, lends=False)
        weights.is_written_since_step = True
    weights.writes.drop()


@contextlib.contextmanager
def lending_writes(weights: Weights) -> Iterator[None]:
    """The job has the changes only during the body, while the other ranks wait. Afterwards its
    masters are exactly as before, and the changes are still this process's to commit or undo."""
    writes = weights.writes
    changed = writes.changed()
    if not changed:
        yield
        return
    writes.drop(writes.copies.keys() - changed)
    parts = weights.exact_parts(changed)
    before = weights.while_held(lambda: weights.read_whole(parts, with_writes=False))

    def send_undoing() -> None:
        for index, part in parts.items():
            weights.native.patch((index, part, before[index]))

    _commit(weights, writes.send, lends=True)
    try:
        # A rank that has finished its step may have patched other elements, which must not be lost.
        with torch.no_grad():
            for index in changed:
                writes.copies[index].copy_(weights.fetch(index))
        yield
    finally:
        _commit(weights, send_undoing, lends=False)


def _commit(weights: Weights, send: Callable[[], None], lends: bool) -> None:
    native = weights.native
    while True:
        rewrites = native.rewrites
        try:
            send()
            native.commit_patches(lends)
            return
        except StepAborted:
            native.rejoin()
            if native.lag is not Lag.NONE or native.rewrites != rewrites:
                raise
        finally:
            weights.writes.mark_unsent()

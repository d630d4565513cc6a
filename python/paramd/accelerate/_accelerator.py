"""Accelerate's Accelerator, with the prepared models' weights and optimizers on the shards."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_is_left_plain = ContextVar("paramd_accelerator_is_left_plain", default=False)


@contextlib.contextmanager
def left_plain() -> Iterator[None]:
    """An Accelerator created inside acts as Accelerate's own, for a caller that has the job."""
    token = _is_left_plain.set(True)
    try:
        yield
    finally:
        _is_left_plain.reset(token)

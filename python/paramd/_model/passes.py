"""Gives each forward pass the weights of one step, in a model that follows others' steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paramd._model.holding import once_while_held
from paramd._model.weights import Pinned, Weights


class Passes:
    """If the trained weights fit the cache, a pass begins by fetching them all, and training goes
    on beside it. Otherwise the job's steps wait until the pass has ended."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        own = weights.native.tensors[: len(weights.parameters)]
        self._trained = [index for index, (_, group) in enumerate(own) if group is not None]
        size = sum(weights.parameters[index].nbytes for index in self._trained)
        self._fits_cache = size <= weights.native.cache_bytes
        self._latest: Pinned | None = None

    def run(self, forward: Callable[[], Any]) -> Any:
        weights = self._weights
        if weights.thread.pinned is not None:
            return forward()
        if not weights.follows_steps or weights.closed:
            self.drop_copies()
            return forward()
        if self._fits_cache:
            return self._run_with(self._fetch_one_step(), forward)
        return once_while_held(weights.native, lambda: self._run_with(self._pin([]), forward))

    def drop_copies(self) -> None:
        self._latest = None

    def _fetch_one_step(self) -> Pinned:
        weights = self._weights
        if self._latest is not None and self._latest.position == weights.native.position:
            return self._latest
        self.drop_copies()  # The cache refills only the copies that nothing else refers to.
        pinned = self._pin(self._trained)
        if pinned.position != weights.native.position:
            del pinned  # This too frees its copies for the cache.
            pinned = weights.while_held(lambda: self._pin(self._trained))
        self._latest = pinned
        return pinned

    def _pin(self, indices: list[int]) -> Pinned:
        """The weights are all of one step if the job is still at the result's position."""
        weights = self._weights
        position, outages = weights.native.position, weights.native.outages
        weights.refresh()  # This loads the step's buffers.
        return Pinned(position, outages, {index: weights.fetch(index) for index in indices})

    def _run_with(self, pinned: Pinned, forward: Callable[[], Any]) -> Any:
        self._weights.thread.pinned = pinned
        try:
            return forward()
        finally:
            self._weights.thread.pinned = None

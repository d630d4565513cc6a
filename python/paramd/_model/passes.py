"""Gives each forward pass the weights of one step, in a model that follows others' steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from paramd._model.weights import Pinned, Weights


class Passes:
    """If the trained weights fit the cache, a pass begins by fetching them all, and training goes
    on beside it. Otherwise the job's steps wait until the pass has ended."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._trained = weights.native.trained_tensors
        size = sum(weights.parameters[index].nbytes for index in self._trained)
        self._fits_cache = size <= weights.native.cache_bytes
        self._latest: Pinned | None = None

    @property
    def are_needed(self) -> bool:
        """False for a job that nobody can train, whose weights no step changes."""
        return bool(self._trained)

    def run(self, forward: Callable[[], Any]) -> Any:
        weights = self._weights
        if weights.pinned is not None:
            return forward()
        if not weights.follows_steps or weights.closed:
            self.drop_copies()
            return forward()
        if self._fits_cache:
            with self._using(self._fetch_one_step()):
                return forward()
        results = []

        def run_held() -> None:
            with self._using(self._pin([])):
                results.append(forward())

        weights.native.while_held(run_held)
        return results[0]

    def drop_copies(self) -> None:
        self._latest = None

    def _fetch_one_step(self) -> Pinned:
        weights = self._weights
        if self._latest is not None and self._latest.position == weights.native.position:
            return self._latest
        self.drop_copies()  # The cache refills only the copies that nothing else refers to.
        attempts = [self._pin(self._trained)]
        if attempts[0].position != weights.native.position:
            attempts.clear()
            weights.native.while_held(lambda: attempts.append(self._pin(self._trained)))
        self._latest = attempts[0]
        return attempts[0]

    def _pin(self, indices: list[int]) -> Pinned:
        """The weights are all of one step if the job is still at the result's position."""
        weights = self._weights
        position, outages = weights.native.position, weights.native.outages
        weights.refresh()  # This loads the step's buffers.
        return Pinned(position, outages, {index: weights.fetch(index) for index in indices})

    @contextlib.contextmanager
    def _using(self, pinned: Pinned) -> Iterator[None]:
        self._weights.pinned = pinned
        try:
            yield
        finally:
            self._weights.pinned = None

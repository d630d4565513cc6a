"""Gives each forward pass, and each block of job.pinned(), the weights of one step, in a model that
follows others' steps."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from paramd._model.holding import once_while_held
from paramd._model.spare_memory import spare_tensors
from paramd._model.weights import Pinned, Weights


class Passes:
    """If the trained weights fit the cache, a pass begins by fetching them all, and training goes
    on beside it. Otherwise the job's steps wait until the pass has ended."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._latest: Pinned | None = None
        self._blocks = 0  # How many are open, on all threads. They share one step.
        self._blocks_lock = threading.Lock()
        self._find_trained()

    def _find_trained(self) -> None:
        """Call it after each outage, since the job may have begun to train more parameters."""
        weights = self._weights
        self._outages = weights.native.outages
        self._trained = list(filter(weights.is_trained, range(len(weights.parameters))))
        size = sum(weights.parameters[index].nbytes for index in self._trained)
        self._fits_cache = size <= weights.native.cache_bytes

    def run(self, forward: Callable[[], Any]) -> Any:
        weights = self._weights
        if weights.pinned is not None:
            return forward()
        if not weights.follows_steps or weights.closed:
            self.drop_copies()
            return forward()
        if self._fits_cache:
            return self._run_with(self._fetch_one_step(), forward)
        return once_while_held(weights.native, lambda: self._run_with(self._pin(), forward))

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """A block may last long, so the steps wait only while the weights are being copied."""
        weights = self._weights
        with self._blocks_lock:
            if self._blocks == 0:
                weights.native.rejoin()
                self._find_trained()
                pin = self._fetch_one_step if self._fits_cache else self._copy
                weights.pinned_by_script = pin()
            self._blocks += 1
        try:
            yield
        finally:
            with self._blocks_lock:
                self._blocks -= 1
                if self._blocks == 0:
                    weights.pinned_by_script = None

    def drop_copies(self) -> None:
        self._latest = None

    def _fetch_one_step(self) -> Pinned:
        weights = self._weights
        if self._latest is not None and self._latest.position == weights.native.position:
            return self._latest
        self.drop_copies()  # The cache refills only the copies that nothing else refers to.
        pinned = self._fetch_trained()
        if pinned.position != weights.native.position:
            del pinned  # This too frees its copies for the cache.
            pinned = weights.while_held(self._fetch_trained)
        self._latest = pinned
        return pinned

    def _fetch_trained(self) -> Pinned:
        """The weights are all of one step if the job is still at the result's position."""
        pinned = self._pin()
        pinned.values.update({index: self._weights.fetch(index) for index in self._trained})
        return pinned

    def _copy(self) -> Pinned:
        weights, indices = self._weights, self._trained
        copies = spare_tensors([weights.parameters[index] for index in indices])

        def fill() -> Pinned:
            pinned = self._pin()
            for index, copy in zip(indices, copies, strict=True):
                pinned.values[index] = copy.copy_(weights.fetch(index))
            return pinned

        with torch.no_grad():
            return weights.while_held(fill)

    def _pin(self) -> Pinned:
        native = self._weights.native
        pinned = Pinned(native.position, native.frozen_revision, native.rewrites, {})
        if native.outages != self._outages:
            self._find_trained()
        self._weights.refresh()  # This loads the step's buffers.
        return pinned

    def _run_with(self, pinned: Pinned, forward: Callable[[], Any]) -> Any:
        self._weights.thread.pinned = pinned
        try:
            return forward()
        finally:
            self._weights.thread.pinned = None

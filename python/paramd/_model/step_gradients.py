"""The gradients of a step, as the optimizers that run in the trainers get them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from paramd import _native
from paramd._model.gradients import Gradients
from paramd._model.sums import CLIP_EPSILON


class StepGradients:
    """Unscales, clips and skips as the shards do for their own optimizer."""

    def __init__(
        self, gradients: Gradients, stepped: Collection[int], loss_scale: float, limit: float
    ) -> None:
        self.must_skip = False
        # What the loop's closure has returned, if it has been called before the optimizer asked.
        self.early_losses: list[Any] = []
        self._gradients = gradients
        self._sums = gradients.sums
        self._stepped = stepped
        self._loss_scale = loss_scale
        self._limit = limit
        self._clipping = 1.0

    def close(self) -> _native.Met:
        """Waits until the shards have all ranks' gradients and writes."""
        self._gradients.flush(self._stepped)
        self._gradients.weights.writes.send()
        met = self._sums.close(may_be_alone=False, updates=True)
        norm = math.hypot(*(self._sums.norm(n, 2) * self._unscaling(n) for n in met.tensors))
        self.must_skip = not (math.isfinite(norm) and self._sums.is_finite())
        self._clipping = min(1, self._limit / (norm + CLIP_EPSILON)) if self._limit else 1
        return met

    def with_gradient(self, indices: Iterable[int]) -> list[int]:
        return [index for index in indices if not self._sums.is_known_to_lack(index)]

    def give_gradients(self, plain: Mapping[int, Tensor], as_sparse: bool = False) -> None:
        for parameter in plain.values():
            parameter.grad = None
        indices = self.with_gradient(plain)
        factors = {index: self._unscaling(index) * self._clipping for index in indices}
        for index, values in self._sums.gather(factors).items():
            plain[index].grad = values.to_sparse(1) if as_sparse else values

    def offer(self, indices: Sequence[int]) -> list[int]:
        """Returns those of the tensors whose state this rank is to send. All ranks must call it."""
        self._gradients.weights.writes.send()
        return self._sums.close(may_be_alone=False, updates=True, offers=indices).accepted_offers

    def _unscaling(self, index: int) -> float:
        return self._sums.loss_scale_of(index) / self._loss_scale

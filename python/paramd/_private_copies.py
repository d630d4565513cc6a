"""The copies in this process that give a state dict's entries their addresses.

Each is made when first needed, and shared while any state dict holds it, since tied entries must
have one address. They are in host memory, since a GPU may not hold the whole model.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from paramd._lazy import Source
from paramd._weights import Weight, Weights

PrivateCopy = Callable[[], Tensor]


class _LiveCopy:
    """Follows one weight, as a plain state dict follows its model."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._values: Tensor | None = None
        self._generation = -1

    def __call__(self) -> Tensor:
        if self._values is None or self._generation != self._source.generation:
            self._values = self._source.read(detached=True).to("cpu", copy=True)
            self._generation = self._source.generation
        return self._values


class _StepCopy:
    """All weights as of one step, for a model that others may train while it is being saved."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._values: list[Tensor] = []
        self._position: object = None

    def is_outdated(self) -> bool:
        return bool(self._values) and self._position != self._weights.position()

    def values(self, index: int) -> Tensor:
        if not self._values:
            self._weights.native.while_held(self._read)
        return self._values[index]

    def _read(self) -> None:
        parameters = self._weights.parameters
        values = [torch.empty(each.shape, dtype=each.dtype, device="cpu") for each in parameters]
        self._weights.native.read([(index, "weight", into) for index, into in enumerate(values)])
        self._values, self._position = values, self._weights.position()


# By the id of what they copy, which they keep alive.
_live_copies: weakref.WeakValueDictionary[int, _LiveCopy] = weakref.WeakValueDictionary()
_step_copies: weakref.WeakValueDictionary[int, _StepCopy] = weakref.WeakValueDictionary()


def private_copy_of(source: Source) -> PrivateCopy:
    if not isinstance(source, Weight):
        return _LiveCopy(source)
    weights = source.weights
    if not weights.follows_steps:
        if not weights.closed:
            weights.poll()
            if not weights.in_slots:  # No step may follow to tell of it.
                weights.native.raise_rollback()
        return _live_copies.setdefault(id(source), _LiveCopy(source))
    whole = _step_copies.get(id(weights))
    if whole is None or whole.is_outdated():
        whole = _step_copies[id(weights)] = _StepCopy(weights)
    return lambda: whole.values(source.index)

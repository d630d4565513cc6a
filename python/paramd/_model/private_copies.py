"""The copies in this process that give a state dict's entries their addresses.

Each is made when first needed, and shared while any state dict holds it, since tied entries must
have one address. They are in host memory, since a GPU may not hold the whole model.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch import Tensor

from paramd._model.weights import Pinned, Position, Weight, Weights
from paramd._native import Error
from paramd._tensors.lazy import Source

PrivateCopy = Callable[[], Tensor]


class _LiveCopy:
    """Follows one weight, as a plain state dict follows its model."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._values: Tensor | None = None
        self._copied_at: tuple[int, int] | None = None

    def __call__(self) -> Tensor:
        source = self._source
        if self._values is None or self._copied_at != (source.generation, source.edition):
            self._values = source.read(detached=True).to("cpu", copy=True)
            self._copied_at = (source.generation, source.edition)
        return self._values


class _StepCopy:
    """The weights as of one step, for a model that others may train while it is being saved.

    Weights that may be in training are copied together. The rest, such as an adapter's base, are
    left until they are wanted.
    """

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._values: dict[int, Tensor] = {}
        self._position: Position | None = None
        self._updates: tuple[Position, list[int]] | None = None

    def is_outdated(self) -> bool:
        return self._position not in (None, self._weights.native.position)

    def values(self, index: int) -> Tensor:
        if index not in self._values:
            self._weights.while_held(lambda: self._read(index))
        return self._values[index]

    def _update_counts(self) -> list[int]:
        """Returns each tensor's count of updates. They are costly, and so read once a step."""
        position = self._weights.native.position
        if self._updates is None or self._updates[0] != position:
            self._updates = (position, self._weights.native.read_state().tensor_steps)
        return self._updates[1]

    def _read(self, wanted: int) -> None:
        weights, parameters = self._weights, self._weights.parameters
        indices, position = {wanted}, self._position or weights.native.position
        if self._position is None:
            updates = self._update_counts()
            indices |= {n for n, each in enumerate(parameters) if each.requires_grad or updates[n]}
        elif self.is_outdated() and (
            weights.native.revision != position[0] or self._update_counts()[wanted]
        ):
            raise Error(
                f"parameter '{parameters[wanted]._source.name}' has changed since this state dict "
                "was first read; take a new one, or use job.state_dict()"
            )
        self._values.update(weights.read_whole(dict.fromkeys(indices, "weight")))
        self._position = position


class _PinnedCopy:
    """The weights of a pinned block, which stay as they are when it has ended."""

    def __init__(self, weights: Weights, pinned: Pinned) -> None:
        self._weights = weights
        self._pinned = pinned
        self._values: dict[int, Tensor] = {}

    def values(self, index: int) -> Tensor:
        if index not in self._values:
            values = self._weights.fetch_pinned(self._pinned, index)
            self._values[index] = values.to("cpu", copy=True)
        return self._values[index]


# Each copy is filed under the id of its original, which it keeps alive.
_live_copies: weakref.WeakValueDictionary[int, _LiveCopy] = weakref.WeakValueDictionary()
_step_copies: weakref.WeakValueDictionary[int, _StepCopy] = weakref.WeakValueDictionary()
_pinned_copies: weakref.WeakValueDictionary[int, _PinnedCopy] = weakref.WeakValueDictionary()


def private_copy_of(source: Source) -> PrivateCopy:
    if not isinstance(source, Weight) or source.kept is not None:
        return _LiveCopy(source)
    weights = source.weights
    if not weights.follows_steps or source.index in weights.writes.copies:
        if not weights.closed:
            if source.index in weights.owed:
                weights.finish_step()
            weights.refresh()
            if not weights.in_slots:  # No step may follow to report a rollback.
                weights.native.raise_rollback()
        return _live_copies.setdefault(id(source), _LiveCopy(source))
    if (pinned := weights.pinned_by_script) is not None:
        kept = _pinned_copies.setdefault(id(pinned), _PinnedCopy(weights, pinned))
        return lambda: kept.values(source.index)
    whole = _step_copies.get(id(weights))
    if whole is None or whole.is_outdated():
        whole = _step_copies[id(weights)] = _StepCopy(weights)
    return lambda: whole.values(source.index)

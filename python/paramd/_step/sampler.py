"""Which rows of a dataset a slot trains on."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sized

import numpy as np
from numpy.typing import NDArray

from paramd._step.slots import Slot


class SlotSampler:
    """`sampler[slot]` is a list of row numbers that depends on the slot alone, not on the trainer.

    The slots read one stream, in which each epoch has every row once. No row is dropped: the batch
    at the end of an epoch is filled from the next.

    Args:
        dataset: Anything with a length, or the length itself.
        batch_size: Rows in a slot.
        shuffle: Each epoch has an order of its own, which costs 8 bytes a row.
        seed: Decides those orders. A trainer whose seed differs from the others' is refused.
    """

    def __init__(
        self, dataset: Sized | int, batch_size: int, *, shuffle: bool = True, seed: int = 0
    ) -> None:
        self._rows = len(dataset) if isinstance(dataset, Sized) else operator.index(dataset)
        self._batch_size = operator.index(batch_size)
        if self._rows < 1 or self._batch_size < 1:
            raise ValueError(f"cannot take batches of {batch_size} from {self._rows} rows")
        if operator.index(seed) < 0:
            raise ValueError(f"seed must not be negative, but is {seed}")
        self._shuffle = shuffle
        order = f"seed={seed}" if shuffle else "shuffle=False"
        self._description = f"SlotSampler of {self._rows} rows", f"batch_size={batch_size}, {order}"
        # A step may straddle two epochs.
        self._order = functools.lru_cache(2)(functools.partial(_shuffled, self._rows, seed))

    def __getitem__(self, slot: Slot) -> list[int]:
        slot._note_order(*self._description)
        first = (slot.step * slot.per_step + slot.index) * self._batch_size
        places = (divmod(each, self._rows) for each in range(first, first + self._batch_size))
        return [int(self._order(epoch)[row]) if self._shuffle else row for epoch, row in places]

    def steps_for(self, epochs: float, per_step: int) -> int:
        """Returns the `until_step` by which that many epochs have been seen."""
        return int(-(-epochs * self._rows // (per_step * self._batch_size)))


def _shuffled(rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # NumPy promises that this generator, unlike its newer ones, gives the same in every version.
    return np.random.RandomState([*divmod(seed % 2**64, 2**32), epoch]).permutation(rows)

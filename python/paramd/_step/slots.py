"""Elastic training: the loop behind job.slots(), and the rows that each slot trains on."""

from __future__ import annotations

import functools
import hashlib
import operator
from collections.abc import Iterator, Sized
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from paramd._native import Error, Lag, StepAborted
from paramd._step import randomness
from paramd._step.stepper import Stepper
from paramd._step.unlisted import used_scalers, watch_scalers
from paramd._tensors.profiling import profiled


@dataclass(frozen=True)
class Slot:
    """One micro-batch of one step. Whatever the loop does with it must follow from these alone."""

    step: int  # Counted from 0.
    index: int  # From 0 to per_step - 1.
    per_step: int
    seed: int  # The global random generators start this slot with this seed.
    # How the loop's samplers have been set up, by name. All slots of one loop share it.
    _orders: dict[str, set[str]] = field(default_factory=dict, compare=False, repr=False)

    def _note_order(self, name: str, order: str) -> None:
        self._orders.setdefault(name, set()).add(order)

    def _data_orders(self) -> dict[str, str]:
        """Returns the set-ups that trainers must agree on, but none for an ambiguous name."""
        return {name: min(orders) for name, orders in self._orders.items() if len(orders) == 1}


def _seed_of(seed: int, step: int, index: int) -> int:
    digest = hashlib.blake2b(f"{seed}/{step}/{index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


class SlotLoop:
    """Puts the trainer into the same state for a slot, whoever runs it and whatever ran before."""

    # These say where the job was when the trainer's objects and buffers were last loaded.
    _revision: int | None = None
    _step: int | None = None
    _buffers_step: int | None = None

    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self.native = stepper.native
        self.trainer_state = stepper.trainer_state

    def run(self, per_step: int, until_step: int, seed: int) -> Iterator[Slot]:
        weights = self.stepper.weights
        is_current = weights.is_current() and self.native.lag in (Lag.NONE, Lag.MISSED_STEPS)
        self._revision = self.native.revision if is_current else None
        orders: dict[str, set[str]] = {}
        try:
            while (ticket := self._wait_for_slot(per_step, until_step, seed)) is not None:
                step, index = ticket
                self.stepper.figures.steps_left = until_step - step
                slot = Slot(step, index, per_step, _seed_of(seed, step, index), orders)
                self._begin(slot)
                positions = self.trainer_state.scheduler_positions()
                watch_scalers()
                yield slot
                self.trainer_state.check_scalers_are_listed(used_scalers())
                if positions != self.trainer_state.scheduler_positions():
                    raise Error("job.slots() steps the schedulers in stateful=; do not step them")
                self._finish(slot)
            self._note_outcome()
        finally:
            used_scalers()
            self.stepper.figures.steps_left = 0
            self.native.leave_slots()
            self._clear()

    def _wait_for_slot(self, per_step: int, until_step: int, seed: int) -> tuple[int, int] | None:
        with profiled("wait_for_slot"):
            return self.native.next_slot(per_step, until_step, str(seed))

    def _begin(self, slot: Slot) -> None:
        revision, buffers_step = self.native.revision, self.native.buffers_step
        is_changed, is_new_step = revision != self._revision, slot.step != self._step
        if is_new_step:
            self._note_outcome()
        self._step = slot.step
        must_follow = is_new_step and self.trainer_state.follows_steps
        if is_changed or must_follow or buffers_step != self._buffers_step:
            state = self.native.read_state()
            self.stepper.buffers.mark_committed(state.buffers)
            self.trainer_state.follow(state, self.native.last, everything=is_changed)
            # A restore may have come after the lease, which is then void.
            self._revision, self._step, self._buffers_step = revision, state.step, buffers_step
        self.trainer_state.begin_slot(slot.step)
        self.stepper.buffers.revert()
        self._clear()
        randomness.seed_all(slot.seed)

    def _finish(self, slot: Slot) -> None:
        try:
            report = self.stepper.report_slot(slot.index == 0, slot._data_orders())
        except StepAborted:  # The body wrote to the job after its backward pass.
            return
        with profiled("finish_step"):
            self.native.finish_slot(report)
        self.stepper.log_timing(slot.step + 1)

    def _note_outcome(self) -> None:
        last = self.native.last
        if last is not None and self._step is not None and last.step > self._step:
            self.stepper.count_skips(last)

    def _clear(self) -> None:
        self.stepper.figures.clear()
        self.stepper.gradients.clear()
        self.stepper.weights.writes.drop()
        self.stepper.weights.invalidate()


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

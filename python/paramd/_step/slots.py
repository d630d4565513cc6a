"""Elastic training: the loop behind job.slots()."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from paramd import _native
from paramd._model.buffers import Buffers
from paramd._model.gradients import Gradients
from paramd._model.weights import Weights
from paramd._native import Error, Lag, StepAborted, StepOutcome
from paramd._step import randomness
from paramd._step.trainer_state import TrainerState
from paramd._step.unlisted import used_scalers, watch_scalers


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


@dataclass
class SlotLoop:
    """Puts the trainer into the same state for a slot, whoever runs it and whatever ran before."""

    native: _native.Job
    weights: Weights
    gradients: Gradients
    buffers: Buffers
    trainer_state: TrainerState
    report: Callable[[Slot], _native.SlotReport]  # It also sends the last gradients.
    on_outcome: Callable[[StepOutcome], None]
    # The trainer's objects and buffers were last loaded at these.
    _revision: int | None = None
    _step: int | None = None
    _buffers_step: int | None = None

    def run(self, per_step: int, until_step: int, seed: int) -> Iterator[Slot]:
        is_current = self.weights.is_current() and self.native.lag in (Lag.NONE, Lag.MISSED_STEPS)
        self._revision = self.native.revision if is_current else None
        orders: dict[str, set[str]] = {}
        try:
            while (ticket := self.native.next_slot(per_step, until_step, str(seed))) is not None:
                step, index = ticket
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
            self.native.leave_slots()
            self._clear()

    def _begin(self, slot: Slot) -> None:
        revision, buffers_step = self.native.revision, self.native.buffers_step
        is_changed, is_new_step = revision != self._revision, slot.step != self._step
        if is_new_step:
            self._note_outcome()
        self._step = slot.step
        if (
            is_changed
            or buffers_step != self._buffers_step
            or (is_new_step and self.trainer_state.follows_steps())
        ):
            state = self.native.read_state()
            self.buffers.mark_committed(state.buffers)
            self.trainer_state.follow(state, self.native.last, everything=is_changed)
            # A restore may have come after the lease, which is then void.
            self._revision, self._step, self._buffers_step = revision, state.step, buffers_step
        self.trainer_state.begin_slot(slot.step)
        self.buffers.revert()
        self._clear()
        randomness.seed_all(slot.seed)

    def _finish(self, slot: Slot) -> None:
        try:
            report = self.report(slot)
        except StepAborted:  # The body wrote to the job after its backward pass.
            return
        self.native.finish_slot(report)

    def _note_outcome(self) -> None:
        last = self.native.last
        if last is not None and self._step is not None and last.step > self._step:
            self.on_outcome(last)

    def _clear(self) -> None:
        self.gradients.clear()
        self.weights.invalidate()

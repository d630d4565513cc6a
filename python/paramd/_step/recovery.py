"""Keeps a trainer up with what happens to its job: outages, and others' writes and restores."""

from __future__ import annotations

import logging
import threading

from paramd import _native
from paramd._model.buffers import Buffers
from paramd._model.gradients import Gradients
from paramd._model.weights import Weights
from paramd._step.trainer_state import TrainerState

_logger = logging.getLogger("paramd")


class Follower:
    _weights: Weights
    _gradients: Gradients

    def __init__(
        self,
        native: _native.Job,
        name: str,
        trains: bool,
        trainer_state: TrainerState,
        buffers: Buffers,
    ) -> None:
        self._native = native
        self._name = name
        self._trains = trains
        self._trainer_state = trainer_state
        self._buffers = buffers
        # The step and the encoded state that the trainer's objects stand at; unknown after slots.
        self.committed: tuple[int, bytes] | None = None
        self.is_finishing = False  # The shards alone can say what became of the slot.
        self._step_told: tuple[int, int] | None = None  # With its revision.
        self._outages_seen = 0
        self._lock = threading.RLock()

    def watch(self, weights: Weights, gradients: Gradients) -> None:
        """They are made later, since they call back here."""
        self._weights, self._gradients = weights, gradients

    def tell_step(self) -> int:
        """The job's step, for a loop that may choose its batch by it."""
        _, step = self._step_told = (self._native.revision, self._native.step)
        return step

    def catch_up(self, is_announced: bool = False) -> None:
        """Follows an outage, or another's write or restore. It may run inside any forward or
        backward pass. `is_announced` says that the loop is being told to compute job.step again."""
        with self._lock:
            if self._weights.in_slots:  # The slot is void, and the next starts afresh.
                self._weights.accept(self._weights.position())
                return
            self._native.rejoin()
            position, state = self._weights.position(), self._native.read_state()
            has_only_stepped = self._weights.follows_steps and self._weights.has_accepted_revision(
                position
            )
            if self.committed is None or (self._trains and has_only_stepped):
                self._trainer_state.follow(state, self._native.last, everything=False)
                self.committed = (state.step, state.trainer_state)
            is_rolled_back = self._trains and (state.step, state.trainer_state) != self.committed
            if not self._weights.has_accepted(position):
                self._weights.accept(position)
                self._buffers.load(state.buffers)
                if self.is_finishing and self._native.in_mid_step:
                    return
                cause = self._describe_change(state.step if is_rolled_back else None)
                if self._trains and (self._weights.forward_began or self._gradients.any_sent()):
                    # Backward may run to its end; optimizer.step() then tells the loop.
                    self._gradients.abort_reason = (
                        f"{cause} after this step's forward pass began; compute job.step again"
                    )
                    return
                self._weights.invalidate()
                if is_rolled_back and not is_announced and self._may_have_wrong_batch(state.step):
                    self._gradients.abort_reason = (
                        f"{cause}, perhaps after this batch was chosen; compute job.step again"
                    )
            if is_rolled_back and self._gradients.abort_reason is None:
                self.load_trainer_state(state)
            elif is_announced:
                self._trainer_state.rewind_generators(state)

    def catch_up_on_missed_steps(self) -> None:
        """A rank is refused, once, if the job has stepped since this trainer attached."""
        with self._lock:
            if not self._trains or self._weights.in_slots or self._native.in_mid_step:
                return
            self._gradients.mark_aborted()
            self._weights.invalidate()
            state = self._native.read_state()
            if (state.step, state.trainer_state) != self.committed:
                self._buffers.load(state.buffers)
                self.load_trainer_state(state)

    def _describe_change(self, restored_step: int | None) -> str:
        outages, reason = self._native.outages
        if outages != self._outages_seen:
            self._outages_seen = outages
            return reason
        if restored_step is None:
            return f"job '{self._name}' was written to or restored"
        _logger.warning("job '%s' was restored to step %d", self._name, restored_step)
        return f"job '{self._name}' was restored to step {restored_step}"

    def _may_have_wrong_batch(self, restored_step: int) -> bool:
        """Whether the loop ties its data to steps, and has not yet followed a restore."""
        present = (self._native.revision, restored_step)
        return self._trainer_state.may_choose_data() or self._step_told not in (None, present)

    def load_trainer_state(self, state: _native.JobState) -> None:
        self._trainer_state.load(state, self._native.last)
        self.committed = (state.step, state.trainer_state)

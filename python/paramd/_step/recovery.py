"""Does in Python what the client's Recovery decides; see client/recovery.h.

That state machine knows whether a step committed, and whether the job is still at the step that
this trainer's schedulers, loaders and generators belong to. Only Python can reload those objects.
It does so as the script calls the model, steps, or saves or writes the job, and never as it reads
a weight.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Collection

from torch import Tensor

from paramd import _native
from paramd._model.gradients import Gradients
from paramd._native import Lag, Phase, StepAborted, StepOutcome
from paramd._step.trainer_state import TrainerState
from paramd._tensors.profiling import profiled

_logger = logging.getLogger("paramd")


class Recovery:
    def __init__(
        self, gradients: Gradients, trainer_state: TrainerState, state: _native.JobState
    ) -> None:
        """`trainer_state` has been loaded from `state`."""
        self._gradients = gradients
        self._weights = gradients.weights
        self._native = self._weights.native
        self._buffers = self._weights.buffers
        self._trainer_state = trainer_state
        self._lock = threading.RLock()
        # The revision and the step at which the loop last read job.step.
        self._step_told: tuple[int, int] | None = None
        # If a restore was still to be followed at that read, these were the rates and generators.
        # A change since then shows that the loop has used them to prepare its batch.
        self._when_told: tuple[list[float], bytes] | None = None
        self._commit_is_unreported = False
        self._mark_caught_up(state)

    def tell_step(self) -> int:
        """Returns the job's step to a loop, which may choose its batch by it."""
        _, step = self._step_told = (self._native.revision, self._native.step)
        self._when_told = None
        if self._native.lag is Lag.RESTORED and not self._weights.closed:
            self._weights.refresh()
            self._when_told = self._trainer_state.rates_and_generators()
        return step

    def catch_up(self) -> None:
        """Follows what others have done to the job, as far as the loop need not know of it.

        Otherwise the trainer stays behind, so that its next step is aborted.
        """
        self._weights.refresh()
        if (lag := self._native.lag) is Lag.NONE:
            self._trainer_state.schedulers.undo_repeats()
            return
        with self._lock:
            if lag is Lag.MISSED_STEPS and self._weights.follows_steps:
                state = self._native.read_state()
                self._trainer_state.follow(state, self._native.last, everything=False)
                self._mark_caught_up(state)
            elif self._native.phase is Phase.IDLE:
                state = self._native.read_state()
                if lag is Lag.MISSED_STEPS:
                    self._buffers.load(state.buffers)
                elif not self._may_have_wrong_batch(state.step):
                    self._follow(state)

    def load(self, state: _native.JobState) -> None:
        """Puts the trainer's objects where they were when the job's present step began."""
        self._trainer_state.load(state, self._native.last)
        self._mark_caught_up(state)

    def finish(
        self,
        report: _native.SlotReport,
        trainer_state: bytes,
        buffers: dict[str, Tensor],
        only: Collection[int] | None,
    ) -> StepOutcome:
        """Waits for the step. After any exception but StepAborted, the loop may call it again.

        `trainer_state` and `buffers` are what the report holds. `only` has the tensors whose
        graphs the step makes stale, if some optimizers take no part in it.
        """
        step = self.step
        try:
            with profiled("finish_step"):
                outcome = self._native.finish_step(report)
            self._on_commit(outcome, trainer_state, buffers, only)
        except BaseException as error:
            # Ctrl-C can come after the client has ended the slot, and before Python knows how.
            if not isinstance(error, StepAborted) and not self._native.in_mid_step:
                last = self._native.last
                if last is not None and last.step == step + 1:
                    self._on_commit(last, trainer_state, buffers, only)
                    self._commit_is_unreported = True
                else:
                    self._gradients.mark_lost()
            raise
        return outcome

    def take_unreported_commit(self) -> bool:
        """Returns True if the loop is only repeating a call whose step did commit."""
        is_unreported, self._commit_is_unreported = self._commit_is_unreported, False
        return is_unreported and self._gradients.any_applied() and self._native.phase is Phase.IDLE

    def prepare_to_redo(self, keeps_buffers: bool) -> None:
        """Comes before StepAborted reaches the loop, which then computes job.step again."""
        with self._lock:
            self._gradients.mark_aborted()
            self._weights.writes.undo_step()
            self._trainer_state.mark_aborted()
            if not keeps_buffers:
                self._buffers.revert()
            self._weights.invalidate()
            state = self._native.read_state()
            self._weights.refresh()
            if self._native.lag is Lag.NONE:
                self._trainer_state.rewind_generators(state)
            else:
                self._buffers.load(state.buffers)
                self._follow(state)
            with contextlib.suppress(StepAborted):
                self._native.raise_rollback()  # The loop hears of it by the error under way.

    def _follow(self, state: _native.JobState) -> None:
        if self._native.lag is Lag.RESTORED:
            _logger.warning("job '%s' was restored to step %d", self._native.name, state.step)
        self._weights.writes.drop()
        self.load(state)

    def _on_commit(
        self,
        outcome: StepOutcome,
        trainer_state: bytes,
        buffers: dict[str, Tensor],
        only: Collection[int] | None,
    ) -> None:
        self.step = outcome.step
        self._buffers.mark_committed(buffers)
        self._trainer_state.mark_committed(outcome, trainer_state)
        self._gradients.mark_applied(outcome.skipped)
        self._weights.is_written_since_step = False
        self._weights.writes.drop()
        self._weights.invalidate(only)

    def _mark_caught_up(self, state: _native.JobState) -> None:
        self.step = state.step  # The trainer's objects belong to this step.
        self._when_told = None
        self._native.mark_caught_up(state)

    def _may_have_wrong_batch(self, restored_step: int) -> bool:
        """Returns True if the loop may have prepared its batch for another step, or with the rates
        or the random numbers of another."""
        if self._when_told not in (None, self._trainer_state.rates_and_generators()):
            return True
        present = (self._native.revision, restored_step)
        return self._trainer_state.may_choose_data or self._step_told not in (None, present)

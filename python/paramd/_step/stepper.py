"""Builds the report with which a trainer finishes its slot, and amends a committed step."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from paramd import _native
from paramd._model.buffers import Buffers
from paramd._model.gradients import Gradients
from paramd._model.layout import Layout
from paramd._model.optimizer import OptimizerAdapter
from paramd._model.weights import Weights
from paramd._native import Error, Phase, StepAborted, StepOutcome
from paramd._step.recovery import Recovery
from paramd._step.trainer_state import TrainerState

_logger = logging.getLogger("paramd")


@dataclass(kw_only=True)
class Stepper:
    """`finish_step` is optimizer.step() for a fixed rank. job.slots() uses `report_slot`."""

    native: _native.Job
    rank: int
    layout: Layout
    optimizer: OptimizerAdapter | None
    weights: Weights
    gradients: Gradients
    buffers: Buffers
    trainer_state: TrainerState
    recovery: Recovery
    max_grad_norm: float  # 0 means no clipping.
    max_consecutive_skips: int | None
    has_lost_model: bool = False  # The model has left the job, and the layout holds a twin of it.
    # A framework may set this. It returns True if it has sent an aborted step's gradients again.
    repeat_step: Callable[[StepAborted], bool] | None = None
    _consecutive_skips: int = 0
    # The loop's thread, which is the one that attached or took the last step.
    _thread: int = field(default_factory=threading.get_ident)

    def finish_step(self) -> None:
        assert self.optimizer is not None
        if self.weights.in_slots:
            raise Error(
                "job.slots() takes the steps itself; leave optimizer.step() out of its loop"
            )
        if self.recovery.take_unreported_commit():
            return
        try:
            self.count_skips(self._commit_or_repeat(self.optimizer))
        except BaseException as error:
            # GradScaler removes these only after a step that returns, and would compound them.
            for name in ("grad_scale", "found_inf"):
                vars(self.optimizer.optimizer).pop(name, None)
            if isinstance(error, StepAborted):
                self.recovery.prepare_to_redo(keeps_buffers=self.rank != 0)
            raise

    def report_slot(self, is_first: bool, data_orders: dict[str, str]) -> _native.SlotReport:
        trainer_state = self.trainer_state.save(with_generators=False) if is_first else b""
        buffers = self.buffers.changed() if is_first else {}
        return self._report(trainer_state, buffers, self.trainer_state.loss_scale(), data_orders)

    def amend_schedulers(self, is_final: bool = True) -> None:
        """Tells the job of a scheduler that the loop has stepped since the commit, as at the end of
        an epoch. `is_final` says that the loop has had its chance to step its schedulers."""
        # Another thread could find a scheduler in the middle of its step().
        if self._thread != threading.get_ident() or self.weights.in_slots:
            return
        # If this fails, so has the connection, and a resume goes by the loop's habits instead.
        with contextlib.suppress(Error):
            if amendment := self.trainer_state.take_amendment(is_final, not self._is_managed()):
                self.native.amend(self.recovery.step, amendment, {})

    def amend_buffers(self) -> None:
        """Commits what rank 0 has done to its buffers since the last step, unless it has begun the
        next. It may run on another thread."""
        step = self.recovery.step
        if self.rank != 0 or self._has_begun_step():
            return
        changed = self.buffers.changed()
        if changed and not self._has_begun_step() and self.native.amend(step, b"", changed):
            self.buffers.mark_committed(changed)

    def _is_managed(self) -> bool:
        """A framework keeps its schedulers and rates in step by its own means."""
        return getattr(self.weights.job(), "_manager", None) is not None

    def _has_begun_step(self) -> bool:
        # If the loop itself saves after a forward pass, that pass may well lead to no step.
        if self._thread != threading.get_ident() and self.native.phase is not Phase.IDLE:
            return True
        return self.weights.in_slots or self.gradients.any_sent()

    def count_skips(self, outcome: StepOutcome) -> None:
        if not outcome.skipped:
            self._consecutive_skips = 0
            return
        self._consecutive_skips += 1
        name, limit = self.native.name, self.max_consecutive_skips
        _logger.warning(
            "job '%s' skipped step %d: the gradient norm is %s",
            name,
            outcome.step,
            outcome.grad_norm,
        )
        if limit is not None and self._consecutive_skips >= limit:
            raise Error(
                f"job '{name}' skipped {self._consecutive_skips} steps in a row because "
                "their gradients overflowed or were NaN. Check the data and the learning rate, "
                "prefer bfloat16 to float16, or raise max_consecutive_skips="
            )

    def _commit_or_repeat(self, optimizer: OptimizerAdapter) -> StepOutcome:
        while True:  # The client gives up after too many aborts in a row.
            try:
                return self._commit(optimizer)
            except StepAborted as abort:
                if self.repeat_step is None or not self.repeat_step(abort):
                    raise

    def _commit(self, optimizer: OptimizerAdapter) -> StepOutcome:
        self.recovery.catch_up()
        if self.native.phase is Phase.IDLE:  # The loop has assigned its gradients, or has none.
            self.weights.begin_forward()
        if not self._is_managed():
            self.trainer_state.check_nothing_was_left_behind()
        trainer_state = self.trainer_state.save()
        buffers = self.buffers.changed() if self.rank == 0 else {}
        scale = getattr(optimizer.optimizer, "grad_scale", None)
        loss_scale = (self.gradients.unscale_by or 1) if scale is None else float(scale)
        report = self._report(trainer_state, buffers, loss_scale, {})
        outcome = self.recovery.finish(report, trainer_state, buffers)
        self._thread = threading.get_ident()
        return outcome

    def _report(
        self,
        trainer_state: bytes,
        buffers: dict[str, Tensor],
        loss_scale: float,
        data_orders: dict[str, str],
    ) -> _native.SlotReport:
        """Also sends the gradients that backward has not."""
        assert self.optimizer is not None
        if self.has_lost_model:
            raise Error(
                f"the model left job '{self.native.name}' at merge_and_unload() or unload(), so a "
                "step would not reach it; to train it further, attach it with a new optimizer"
            )
        self.trainer_state.extra.check_none_is_lost()
        self.layout.check_unchanged()
        self.optimizer.check_unchanged()
        groups = self.optimizer.settings()
        self.gradients.flush()
        return _native.SlotReport(
            groups=groups,
            max_grad_norm=self.max_grad_norm,
            loss_scale=loss_scale,
            items=1 if self.gradients.items is None else self.gradients.items,
            trainer_state=trainer_state,
            changed_buffers=buffers,
            data_orders=data_orders,
        )

"""Builds the report with which a trainer finishes its slot, and amends a committed step."""

from __future__ import annotations

import contextlib
import copy
import logging
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from paramd import _native
from paramd._model.buffers import Buffers
from paramd._model.figures import Figures
from paramd._model.gradients import Gradients
from paramd._model.layout import Layout
from paramd._model.optimizer import AttachedOptimizer, Closure
from paramd._model.optimizers import Optimizers
from paramd._model.step_gradients import StepGradients
from paramd._model.trainer_optimizer import TrainerOptimizer
from paramd._model.weights import Weights
from paramd._native import Error, Phase, StepAborted, StepOutcome
from paramd._step.growth import Growth
from paramd._step.recovery import Recovery
from paramd._step.timing import Timing
from paramd._step.trainer_state import TrainerState

_Result = TypeVar("_Result")
_logger = logging.getLogger("paramd")


@dataclass
class _Call:
    """One optimizer's step(), with what the loop may change before the others have stepped."""

    indices: list[int]
    options: list[dict[str, Any]] | None  # Those of its groups, if the step does not come at once.
    loss_scale: float | None
    closure: Closure | None = None  # It is set if the optimizer itself must call it.
    early_losses: list[Any] = field(default_factory=list)
    result: Any = None


@dataclass(kw_only=True)
class Stepper:
    """`step` is optimizer.step() for a fixed rank. job.slots() uses `report_slot`."""

    native: _native.Job
    rank: int
    world_size: int
    layout: Layout
    optimizers: Optimizers | None
    growth: Growth | None
    weights: Weights
    gradients: Gradients
    buffers: Buffers
    trainer_state: TrainerState
    recovery: Recovery
    max_grad_norm: float  # 0 means no clipping.
    max_consecutive_skips: int | None
    logs_timing: bool
    figures: Figures = field(default_factory=Figures)
    has_lost_model: bool = False  # The model has left the job, and the layout holds a twin of it.
    # A framework may set this. It returns True if it has sent an aborted step's gradients again.
    repeat_step: Callable[[StepAborted], bool] | None = None
    on_commit: Callable[[], None] = lambda: None
    _consecutive_skips: int = 0
    # The loop's thread, which is the one that attached or took the last step.
    _thread: int = field(default_factory=threading.get_ident)
    _calls: dict[AttachedOptimizer, _Call] = field(default_factory=dict)
    _takes_turns: bool = False  # The last step was of only some of the optimizers.
    _state_at_first_call: bytes | None = None
    _is_recovering: bool = False  # An abort will be handled further up the stack.

    @property
    def is_loops_thread(self) -> bool:
        return self._thread == threading.get_ident()

    def step(self, member: AttachedOptimizer, closure: Closure | None) -> Any:
        """The job takes its step once every optimizer has come here."""
        assert self.optimizers is not None and self.growth is not None
        if self.weights.in_slots:
            raise Error(
                "job.slots() takes the steps itself; leave optimizer.step() out of its loop"
            )
        if member in self._calls and self.weights.owed:
            self.finish_step()
        is_coupled = isinstance(member, TrainerOptimizer) and not member.is_separable
        # An optimizer that has gradients already may use them before it calls the closure.
        calls_later = is_coupled and self.gradients.any_sent() and not self._is_managed()
        with torch.enable_grad():
            early_losses = [] if closure is None or calls_later else [closure()]
        loss = early_losses[0] if early_losses else None
        if self.recovery.take_unreported_commit():
            self._conclude_step()
            return loss
        self._check_model()
        self.growth.before_step()
        scale = getattr(member.optimizer, "grad_scale", None)
        call = _Call(list(member.entries()), None, None if scale is None else float(scale))
        if is_coupled:
            call.closure, call.early_losses = closure, early_losses
        self._calls[member] = call
        if call.closure is None and self._waits_for_others():
            self._defer(member, call)
        else:
            self.finish_step()
        return loss if call.result is None else call.result

    def _waits_for_others(self) -> bool:
        """Whether another optimizer is likely to step on these gradients too."""
        assert self.optimizers is not None
        others = [x for x in self.optimizers.members.values() if x not in self._calls]
        if not others:
            return False
        # Optimizers that take turns have a backward pass between their steps.
        self._takes_turns &= self.gradients.any_sent()
        if self._takes_turns:
            return False
        indices = [index for each in others for index in each.entries()]
        try:
            return self.gradients.any_rank_has(indices)
        except BaseException:
            self._forget_calls()
            raise

    def _defer(self, member: AttachedOptimizer, call: _Call) -> None:
        try:
            self.despite_aborts(lambda: self.gradients.flush(call.indices))
            self.gradients.report_overflow(call.indices)
        except BaseException:
            self._calls.pop(member, None)
            raise
        self.gradients.take(call.indices)
        self.weights.invalidate(call.indices)  # A graph from now on will see the new values.
        call.options = [_options_of(group) for group in member.optimizer.param_groups]
        # A resume makes up for the schedulers' calls that follow, so they must not be in the state.
        self._state_at_first_call = self._state_at_first_call or self.trainer_state.save()
        self.weights.owed = {index for each in self._calls.values() for index in each.indices}

    def finish_step(self) -> None:
        """Takes the step for the optimizers that have stepped. A loop that uses their weights
        before it steps the others, as a GAN's does, gets here by that."""
        owed, self.weights.owed = self.weights.owed, ()
        try:
            outcome = self.despite_aborts(self._commit)
        except BaseException:
            if self._calls:  # The loop may call again, as after Ctrl-C.
                self._calls = {key: x for key, x in self._calls.items() if x.options is not None}
                self.weights.owed = owed
            self._forget_scale()
            raise
        self._conclude_step()
        self.log_timing(outcome.step)
        self.count_skips(outcome)

    def _conclude_step(self) -> None:
        self._forget_calls()
        self.figures.clear()
        self.on_commit()

    def timing(self) -> Timing | None:
        parts = self.native.timing
        return None if parts is None else Timing(*parts)

    def log_timing(self, step: int) -> None:
        if self.logs_timing and (timing := self.timing()) is not None:
            _logger.warning("step %d, rank %d: %s", step, self.rank, timing)

    def despite_aborts(self, action: Callable[[], _Result]) -> _Result:
        """Has a framework repeat an aborted step, or else prepares the loop to."""
        if self._is_recovering:
            return action()
        self._is_recovering = True
        try:
            while True:  # The client gives up after too many aborts in a row.
                try:
                    return action()
                except StepAborted as abort:
                    if self.repeat_step is None or not self.repeat_step(abort):
                        raise
        except StepAborted:
            self._forget_calls()
            self.figures.clear()
            self.recovery.prepare_to_redo(keeps_buffers=self.rank != 0)
            raise
        finally:
            self._is_recovering = False

    def _forget_calls(self) -> None:
        self._calls, self._state_at_first_call, self.weights.owed = {}, None, ()

    def _forget_scale(self) -> None:
        """GradScaler removes these only after a step that returns, and would compound them."""
        for optimizer in self.optimizers.groups.optimizers if self.optimizers else ():
            for name in ("grad_scale", "found_inf"):
                vars(optimizer).pop(name, None)

    def report_slot(self, is_first: bool, data_orders: dict[str, str]) -> _native.SlotReport:
        """Also sends what backward has not."""
        assert self.optimizers is not None and self.growth is not None
        trainer_state = self.trainer_state.save(with_generators=False) if is_first else b""
        buffers = self.buffers.changed() if is_first else {}
        self._check_model()
        self.growth.before_step()
        groups = self.optimizers.settings()
        self.gradients.flush(self.gradients.trained)
        self.weights.writes.send()
        scale = self.trainer_state.loss_scale()
        return self._report(groups, trainer_state, buffers, scale, data_orders)

    def may_save_writes(self) -> bool:
        """False if the loop has begun its next step, or may be in the middle of its changes."""
        is_writer = self.is_loops_thread or self.weights.writes.thread == threading.get_ident()
        return is_writer and not (self.weights.in_slots or self.gradients.any_sent())

    def amend_schedulers(self, is_final: bool = True) -> None:
        """Tells the job of a scheduler that the loop has stepped since the commit, as at the end of
        an epoch. `is_final` says that the loop has had its chance to step its schedulers."""
        # Another thread could find a scheduler in the middle of its step().
        if not self.is_loops_thread or self.weights.in_slots:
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
        if not self.is_loops_thread and self.native.phase is not Phase.IDLE:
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

    def _check_model(self) -> None:
        assert self.optimizers is not None
        if self.has_lost_model:
            raise Error(
                f"the model left job '{self.native.name}' at merge_and_unload() or unload(), so a "
                "step would not reach it; to train it further, attach it with a new optimizer"
            )
        self.trainer_state.extra.check_none_is_lost()
        self.layout.check_none_has_left()
        for member in self.optimizers.members.values():
            member.check_state_is_remote()

    def _commit(self) -> StepOutcome:
        assert self.optimizers is not None
        self.recovery.catch_up()
        if self.native.phase is Phase.IDLE:  # The loop has assigned its gradients, or has none.
            self.weights.begin_forward()
        if not self._is_managed():
            self.trainer_state.check_nothing_was_left_behind()
        stepped = {index for call in self._calls.values() for index in call.indices}
        is_partial = len(self._calls) < len(self.optimizers.members)
        scales = (call.loss_scale for call in self._calls.values() if call.loss_scale is not None)
        loss_scale = next(scales, self.gradients.sums.loss_scale or 1)
        kept: dict[int, Tensor] = {}
        with self._options_of_calls():
            groups = self.optimizers.settings()
            if self.native.phase not in (Phase.FINISHING, Phase.COMMITTED):
                self.gradients.flush(stepped)
                if is_partial:
                    kept = self.gradients.leave_out_all_but(stepped)
                self._send_updates(
                    StepGradients(self.gradients, stepped, loss_scale, self.max_grad_norm)
                )
        trainer_state = self._state_at_first_call or self.trainer_state.save()
        buffers = self.buffers.changed() if self.rank == 0 else {}
        report = self._report(groups, trainer_state, buffers, loss_scale, {})
        at_once = [n for call in self._calls.values() if call.options is None for n in call.indices]
        outcome = self.recovery.finish(
            report, trainer_state, buffers, at_once if is_partial else None
        )
        self.gradients.give_back(kept)
        self._thread, self._takes_turns = threading.get_ident(), is_partial
        return outcome

    def _send_updates(self, given: StepGradients) -> None:
        try:
            for member, call in self._calls.items():
                if isinstance(member, TrainerOptimizer):
                    given.early_losses = list(call.early_losses)
                    call.result = member.update(self.rank, self.world_size, call.closure, given)
            self.weights.writes.send()
        except StepAborted:
            raise
        except BaseException:
            self.gradients.give_up()  # Some of the drafts may have left.
            raise

    @contextlib.contextmanager
    def _options_of_calls(self) -> Iterator[None]:
        """Undoes for a while what schedulers have done since their optimizers stepped."""
        changed = [
            (group, key, group[key], value)
            for member, call in self._calls.items()
            for group, options in zip(
                member.optimizer.param_groups, call.options or (), strict=False
            )
            for key, value in options.items()
        ]
        for group, key, _, then in changed:
            group[key] = then
        try:
            yield
        finally:
            for group, key, now, _ in changed:
                group[key] = now

    def _report(
        self,
        groups: list[_native.Group],
        trainer_state: bytes,
        buffers: dict[str, Tensor],
        loss_scale: float,
        data_orders: dict[str, str],
    ) -> _native.SlotReport:
        return _native.SlotReport(
            groups=groups,
            max_grad_norm=self.max_grad_norm,
            loss_scale=loss_scale,
            items=1 if self.gradients.items is None else self.gradients.items,
            trainer_state=trainer_state,
            changed_buffers=buffers,
            data_orders=data_orders,
            edits=self.gradients.sums.listed_edits(),
            figures=self.figures.report(self.native.step),
        )


def _options_of(group: dict[str, Any]) -> dict[str, Any]:
    """Copies the options that schedulers set."""
    scheduled = group.keys() & {"lr", "betas", "momentum", "weight_decay"}
    return {key: copy.deepcopy(group[key]) for key in scheduled}

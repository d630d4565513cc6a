"""The optimizer that `prepare` returns to a loop, and the order of its clipping and its step."""

from __future__ import annotations

import copy
import dataclasses
import functools
import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from paramd._frameworks.managed_job import ManagedJob
from paramd._model.weights import weight_of
from paramd._native import Error, StepAborted, StepOutcome
from paramd.accelerate._norm import LateNorm
from paramd.accelerate._repeating import Recorder
from paramd.deepspeed._settings import Settings

_logger = logging.getLogger("paramd")

_READ_EARLY = (
    "clip_grad_norm_'s result was needed before optimizer.step(), and the shards know it only by "
    "taking the step, so they took it then. But the script "
)
_NEVER_STEPS = (
    "DeepSpeed would have stepped in accelerator.backward(), but paramd steps in optimizer.step(); "
    "call that after backward, and accumulate by the config's gradient_accumulation_steps"
)
_WAITS_ALONE = (
    "this rank has used clip_grad_norm_'s result before optimizer.step(), and so waits for all "
    "ranks to step. If another is waiting for it in a collective call, use the norm after the step"
)
_DROPS_BEFORE_A_FIRST_STEP = 2  # A loop may skip a bad batch, but one that only drops is refused.
_SECONDS_BEFORE_HINT = 30.0


@dataclasses.dataclass
class _Clip:
    """A request to clip. It lasts from clip_grad_norm_ until the script's optimizer.step()."""

    limit: float
    guards: list[RemovableHandle]
    norms: list[weakref.ref[LateNorm]] = dataclasses.field(default_factory=list)
    outcome: StepOutcome | None = None  # It is set once the step is taken.
    settings: list[dict[str, Any]] | None = None  # The groups' options, if the step came early.


class LoopOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """Acts as Accelerate's own for as long as none of its parameters is on the shards."""

    managed: ManagedJob | None = None
    recorder: Recorder | None = None

    def __init__(self, optimizer: Optimizer, scaler: Any, plugin: Any) -> None:
        super().__init__(optimizer, device_placement=False, scaler=scaler)
        self._is_accelerate_prepared = True
        self.plugin = plugin  # The DeepSpeedPlugin that was selected, if any.
        self.schedule: Any = None  # The config's scheduler, which this optimizer steps.
        self.models: list[nn.Module] = []  # The prepared models in this optimizer's job.
        self._settings: Settings | None = None
        # Adagrad alone has state before its first step.
        self._came_with_state = any(each.get("step", 1) for each in optimizer.state.values())
        self._clip: _Clip | None = None
        self._whole_batches = 0  # Backward passes with sync_gradients, since the last step.
        self._dropped_batches = 0
        self._is_stepping = False
        self._was_skipped = False
        self._warned: set[str] = set()

    @property
    def is_sharded(self) -> bool:
        """Whether it has a job. That ends when its model is attached to another job."""
        return self.managed is not None and self.managed.is_open

    @property
    def step_was_skipped(self) -> bool:
        return self._was_skipped if self.managed else bool(super().step_was_skipped)

    def parameters(self) -> Iterator[Tensor]:
        return (parameter for group in self.param_groups for parameter in group["params"])

    def group_options(self) -> list[dict[str, Any]]:
        return [
            {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
            for group in self.param_groups
        ]

    def begin_in(
        self, managed: ManagedJob, models: list[nn.Module], settings: Settings | None
    ) -> None:
        self.optimizer.register_step_pre_hook(self._refuse_step_past_wrapper)
        self.models, self._settings = models, settings
        self.go_on_in(managed)
        # A script may also keep the optimizer's state in a checkpoint of its own.
        self.optimizer.register_load_state_dict_post_hook(self.note_checkpoint)
        if self._came_with_state:
            self.note_checkpoint()

    def go_on_in(self, managed: ManagedJob) -> None:
        """Forgets the step under way, and goes on from the step that the job is at."""
        self._end_clip()
        self.managed, self._whole_batches = managed, 0
        managed.expected_step = managed.job.step
        managed.open_step.forget()
        self.recorder = Recorder(self.models, managed.open_step, managed.job._layout.device)

    def note_checkpoint(self, *_: object) -> None:
        assert self.managed is not None
        self.managed.note_checkpoint()

    def note_backward(self) -> None:
        self._whole_batches += self.gradient_state.sync_gradients

    def check_steps_are_taken(self) -> None:
        """Call it before backward. DeepSpeed steps there, so a loop for it may never step."""
        is_due = self._whole_batches >= self.gradient_state.num_steps
        if self._settings is not None and is_due and self._has_gradients():
            raise Error(_NEVER_STEPS)

    def check_no_step_is_owed(self, deed: str) -> None:
        """Call it where the script shows that it will not step for the last clip_grad_norm_."""
        if self._clip is None or (outcome := self._clip.outcome) is None:
            return
        if not outcome.skipped:
            raise Error(
                f"{_READ_EARLY}then {deed} without stepping. Only a step whose norm is not "
                "finite can be left out"
            )
        self._conclude(outcome)

    def clip(self, max_norm: float, device: torch.device) -> Tensor | None:
        assert self.managed is not None
        if self._settings is not None:
            if max_norm != (limit := self._settings.max_grad_norm):
                self._warn_once(
                    f"as under DeepSpeed, the config's gradient_clipping of {limit} counts, and "
                    f"not clip_grad_norm_'s {max_norm}"
                )
            has_just_stepped = not self._whole_batches and not self._has_gradients()
            if has_just_stepped or not self.gradient_state.sync_gradients:
                last = self.managed.job.last
                return None if last is None else torch.tensor(last.grad_norm, device=device)
            max_norm = limit or torch.inf
        elif not self.gradient_state.sync_gradients:
            raise Error(
                "clip_grad_norm_ was called in mid-accumulation, but the shards clip only a step's "
                "whole gradient; put it under `if accelerator.sync_gradients:`"
            )
        earlier_limit = self._clip.limit if self._clip and self._settings is None else torch.inf
        if self._clip is None:
            trained = [each for each in self.parameters() if each.requires_grad]
            self._clip = _Clip(
                max_norm, [each.register_hook(self._on_gradient) for each in trained]
            )
        clip = self._clip
        if clip.outcome is not None and max_norm < min(clip.limit, clip.outcome.grad_norm):
            self.check_no_step_is_owed("clipped again")
        clip.limit = min(clip.limit, max_norm)
        norm = LateNorm.of(functools.partial(self._read_norm, clip, earlier_limit), device)
        clip.norms.append(weakref.ref(norm))
        return norm

    def step_if_norm_is_held(self) -> None:
        """Call it before a collective call, which a rank that has read the norm cannot reach."""
        clip = self._clip
        if clip and clip.outcome is None and any(norm() is not None for norm in clip.norms):
            self._step_early(clip)

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if not self.is_sharded:
            self._step_in_this_process(closure)
            return
        if not self.gradient_state.sync_gradients:
            return
        if closure is not None:
            with torch.enable_grad():
                closure()
        clip = self._clip
        if clip is None or clip.outcome is None:
            self._conclude(self._take_step())
            return
        if not clip.outcome.skipped and clip.settings != self.group_options():
            raise Error(
                f"{_READ_EARLY}then changed the optimizer's rates. Set them before "
                "clip_grad_norm_, or use the norm after optimizer.step()"
            )
        self._conclude(clip.outcome)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self.gradient_state.sync_gradients:
            self.check_no_step_is_owed("called zero_grad")
            self._end_clip()
            if self._settings is not None and not self._whole_batches:
                return  # Under DeepSpeed, zero_grad never drops accumulated gradients.
            self._whole_batches = 0
            if self._settings is not None and self.managed and self.managed.job.last is None:
                self._dropped_batches += 1
                if self._dropped_batches > _DROPS_BEFORE_A_FIRST_STEP:
                    raise Error(_NEVER_STEPS)
        super().zero_grad(set_to_none)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has plain parameters, and no job."""
        dropped = dict.fromkeys(("managed", "recorder", "_settings", "_clip"))
        return dict(super().__getstate__(), models=[], **dropped)

    def _take_step(self) -> StepOutcome:
        managed, clip = self.managed, self._clip
        assert managed is not None
        managed.check("have the script call load_state on a folder that save_state wrote")
        limit = self._settings.max_grad_norm if self._settings else None
        managed.clip_at(clip.limit if clip else limit)
        self._is_stepping = True
        try:
            outcome = managed.commit(self.scaler)
        except StepAborted:
            self._end_clip()
            raise
        finally:
            self._is_stepping = False
        if clip is not None:
            clip.outcome = outcome
        return outcome

    def _conclude(self, outcome: StepOutcome) -> None:
        """Does what the script expects of optimizer.step(), even if the shards stepped earlier."""
        assert self.managed is not None
        self._end_clip()
        self._whole_batches = 0
        self._was_skipped = self.managed.conclude(outcome, self.scaler)
        if self._settings is not None:
            self.optimizer.zero_grad()
        if self.schedule is not None and not outcome.skipped:
            self.schedule.step()

    def _read_norm(self, clip: _Clip, earlier_limit: float) -> float:
        if clip.outcome is None:
            if clip is not self._clip:
                raise Error(
                    "this gradient norm is unknown: the shards compute it in optimizer.step(), "
                    "and its gradients were dropped without one"
                )
            self._step_early(clip)
        assert clip.outcome is not None
        norm = clip.outcome.grad_norm
        return norm if clip.outcome.skipped else min(norm, earlier_limit)

    def _step_early(self, clip: _Clip) -> None:
        clip.settings = self.group_options()
        hint = threading.Timer(_SECONDS_BEFORE_HINT, self._warn_once, [_WAITS_ALONE])
        hint.start()
        try:
            self._take_step()
        finally:
            hint.cancel()
        for model in self.models:
            clip.guards.append(model.register_forward_pre_hook(self._on_forward))
            clip.guards.append(model.register_state_dict_pre_hook(self._on_state_dict))

    def _end_clip(self) -> None:
        clip, self._clip = self._clip, None
        for guard in clip.guards if clip else ():
            guard.remove()

    def _has_gradients(self) -> bool:
        return self.managed is not None and self.managed.has_gradients()

    def _on_forward(self, model: nn.Module, args: Any) -> None:
        self.check_no_step_is_owed("ran the model")

    def _on_state_dict(self, *_: Any) -> None:
        self.check_no_step_is_owed("took the model's state_dict")

    def _on_gradient(self, gradient: Tensor) -> None:
        if self._is_stepping:  # An aborted step is being computed again.
            return
        self.check_no_step_is_owed("called backward again")
        if self._clip is not None and self._has_gradients():
            raise Error(
                "a gradient came after clip_grad_norm_, but the shards clip only a step's whole "
                "gradient; clip once, after the last backward pass"
            )
        self._end_clip()  # The script has dropped those gradients.

    def _refuse_step_past_wrapper(self, *_: Any) -> None:
        if self.is_sharded and not self._is_stepping:
            raise Error("step the optimizer that prepare() returned, not the one that it was given")

    def _step_in_this_process(self, closure: Callable[[], Any] | None) -> None:
        if self.managed is not None:
            refuse_second_optimizer()
        if any(map(weight_of, self.parameters())):
            raise Error(
                "the optimizer has parameters of a prepared model, and others too. Put all that "
                "it trains in modules, and pass those to prepare()"
            )
        self._warn_once("an optimizer has no prepared model, and so trains without paramd")
        super().step(closure)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _logger.warning("%s", message)


def optimizer_to_clip(
    parameters: Sequence[Tensor], optimizers: Sequence[LoopOptimizer]
) -> LoopOptimizer | None:
    """Returns None if the gradients are all in this process."""
    given = set(map(id, parameters))
    owners = [
        optimizer
        for optimizer in optimizers
        if any(id(each) in given and each.requires_grad for each in optimizer.parameters())
    ]
    if len(owners) > 1:
        owners = [
            optimizer
            for optimizer in owners
            if any(each.grad is not None for each in optimizer.parameters())
        ]
    if len(owners) > 1:
        raise Error(
            "paramd does not support clip_grad_norm_ across several optimizers; clip each one's "
            "parameters in a call of their own, or give all to one optimizer"
        )
    return owners[0] if owners else None


def check_clipping(
    optimizer: LoopOptimizer, parameters: Sequence[Tensor], max_norm: float, norm_type: float
) -> None:
    if norm_type != 2:
        raise Error(f"paramd does not support clip_grad_norm_ with norm_type={norm_type}; only 2")
    if not max_norm > 0:
        raise Error(f"clip_grad_norm_ needs a positive max_norm, not {max_norm}")
    given, trained = set(map(id, parameters)), set(map(id, optimizer.parameters()))
    for parameter in optimizer.parameters():
        if id(parameter) not in given and parameter.grad is not None:
            raise Error(
                "paramd does not support clipping a subset of an optimizer's parameters, and "
                f"clip_grad_norm_ was not given {_describe(parameter)}"
            )
    for parameter in parameters:
        if id(parameter) not in trained and parameter.grad is not None:
            raise Error(
                f"clip_grad_norm_ was given {_describe(parameter)}, which has a gradient but is "
                "not in the optimizer; set its requires_grad=False, or leave it out"
            )


def _describe(parameter: Tensor) -> str:
    weight = weight_of(parameter)
    return f"'{weight.name}'" if weight else f"a tensor of shape {tuple(parameter.shape)}"


def unwrapped(optimizer: Any) -> Optimizer:
    """Finds torch's optimizer in one that Accelerate has prepared."""
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer  # type: ignore[no-any-return]


def refuse_second_optimizer() -> NoReturn:
    raise Error(
        "paramd does not support two optimizers for one model at a time; use parameter groups, or "
        "prepare each optimizer's part as a model of its own"
    )

"""The optimizer that `prepare` returns to a loop."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from paramd._frameworks.clipping import clip_norm
from paramd._frameworks.managed_job import ManagedJob
from paramd._frameworks.model_calls import Recorder
from paramd._model.weights import weight_of
from paramd._native import Error
from paramd.deepspeed._settings import Settings

_logger = logging.getLogger("paramd")

_NEVER_STEPS = (
    "DeepSpeed would have stepped in accelerator.backward(), but paramd steps in optimizer.step(); "
    "call that after backward, and accumulate by the config's gradient_accumulation_steps"
)
_DROPS_BEFORE_A_FIRST_STEP = 2  # A loop may skip a bad batch, but one that only drops is refused.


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
        self.managed, self._whole_batches = managed, 0
        managed.expected_step = managed.job.step
        managed.open_step.forget()
        self.recorder = Recorder(self.models, managed.open_step, managed.job._layout.device)

    def wait_again_for(self, models: Iterable[nn.Module]) -> None:
        """Leaves a job without steps that has taken the models' parameters for loose ones."""
        assert self.managed is not None
        job, late = self.managed.job, {id(x) for model in models for x in model.parameters()}
        loose = (id(entry.parameter) for entry in job._layout.entries if entry.is_outside)
        if job.last is None and not late.isdisjoint(loose):
            self.optimizer.state, self.managed = self.optimizer.__getstate__()["state"], None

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

    def norm_under_config(self, max_norm: float) -> Tensor | None:
        """As under DeepSpeed, clip_grad_norm_ only reports the norm, and the step clips."""
        assert self.managed is not None and self._settings is not None
        if max_norm != (limit := self._settings.max_grad_norm):
            self._warn_once(
                f"as under DeepSpeed, the config's gradient_clipping of {limit} counts, and "
                f"not clip_grad_norm_'s {max_norm}"
            )
        has_just_stepped = not self._whole_batches and not self._has_gradients()
        if has_just_stepped or not self.gradient_state.sync_gradients:
            last, device = self.managed.job.last, self.managed.job._layout.device
            return None if last is None else torch.tensor(last.grad_norm, device=device)
        self.managed.unscale(self.scaler)
        return clip_norm(self.parameters(), torch.inf)

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if not self.is_sharded:
            self._step_in_this_process(closure)
            return
        if not self.gradient_state.sync_gradients:
            return
        assert self.managed is not None
        self.managed.check("have the script call load_state on a folder that save_state wrote")
        self.managed.clip_at(self._settings.max_grad_norm if self._settings else None)
        self._is_stepping = True
        try:
            outcome = self.managed.commit(self.scaler, self.optimizer, closure)
        finally:
            self._is_stepping = False
        self._whole_batches = 0
        self._was_skipped = self.managed.conclude(outcome, self.scaler)
        if self._settings is not None:
            self.optimizer.zero_grad()
        if self.schedule is not None and not (outcome and outcome.skipped):
            self.schedule.step()

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self.gradient_state.sync_gradients:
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
        dropped = dict.fromkeys(("managed", "recorder", "_settings"))
        return dict(super().__getstate__(), models=[], **dropped)

    def _has_gradients(self) -> bool:
        return self.managed is not None and self.managed.has_gradients()

    def _refuse_step_past_wrapper(self, *_: Any) -> None:
        if self.is_sharded and not self._is_stepping:
            raise Error("step the optimizer that prepare() returned, not the one that it was given")

    def _step_in_this_process(self, closure: Callable[[], Any] | None) -> None:
        if self.managed is not None or any(map(weight_of, self.parameters())):
            refuse_second_optimizer()
        self._warn_once("an optimizer has no prepared model, and so trains without paramd")
        super().step(closure)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _logger.warning("%s", message)


def unwrapped(optimizer: Any) -> Optimizer:
    """Finds torch's optimizer in one that Accelerate has prepared."""
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer  # type: ignore[no-any-return]


def refuse_second_optimizer() -> NoReturn:
    raise Error(
        "this optimizer's model has gone on with another optimizer; pass all of a model's "
        "optimizers to one call of prepare()"
    )

"""A trainer's handle on its job."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import sys
import weakref
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from paramd import _native
from paramd._io import exports, notes, saves
from paramd._io.merged_export import export_merged
from paramd._io.tokenizer import Given
from paramd._io.writer import Writer
from paramd._model.buffers import Buffers
from paramd._model.gradients import Gradients
from paramd._model.layout import Layout, check_dtype, dtype_name
from paramd._model.modules import link_modules, link_new_modules, loader_of, wrap_passes
from paramd._model.optimizers import Optimizers
from paramd._model.passes import Passes
from paramd._model.twins import take_out
from paramd._model.weights import Weights, weight_of
from paramd._native import Error, StepAborted, StepOutcome
from paramd._step.growth import Growth
from paramd._step.recovery import Recovery
from paramd._step.slots import Slot, SlotLoop
from paramd._step.stepless import commit_writes, lending_writes
from paramd._step.stepper import Stepper
from paramd._step.timing import Timing
from paramd._step.trainer_state import TrainerState
from paramd._tensors.device import Device

FRAMEWORKS_CLIP = (
    "Under a framework, use its own clipping: Trainer's max_grad_norm, "
    "accelerator.clip_grad_norm_, Lightning's gradient_clip_val, or the config's gradient_clipping"
)


class Snapshot(NamedTuple):
    name: str
    step: int
    bytes: int


class Route(NamedTuple):
    """How tensors move to and from one shard."""

    transport: str
    fallback_reason: str  # Why "auto" could not have a faster transport; otherwise empty.


class Job:
    """What `paramd.attach` returns. The model keeps it alive."""

    _manager: object = None  # A framework's ManagedJob, which may use the private names here.

    def __init__(
        self,
        native: _native.Job,
        *,
        rank: int,
        layout: Layout,
        device: Device,
        world_size: int,
        optimizers: Optimizers | None,
        trainer_state: TrainerState,
        max_grad_norm: float,
        max_consecutive_skips: int | None,
        log_timing: bool,
        tokenizer: Given | None,
    ) -> None:
        # The state is read after the revision, so that no change is missed.
        revision, state = native.revision, native.read_state()
        self._native = native
        self._name = native.name
        self._rank = rank
        self._layout = layout
        self._tokenizer = tokenizer  # The script's own, which it may still change.
        self._optimizers = optimizers
        self._trainer_state = trainer_state
        self._buffers = Buffers(layout, keeps_dtypes=optimizers is None)
        self._slots: weakref.ref[Generator[Slot]] | None = None
        trainer_state.join(state, native.last)

        # Nothing below refuses, so a refused attach leaves the model as it was.
        self._buffers.move_to_device()
        self._buffers.load(state.buffers)
        position = (revision, None if optimizers else state.step)
        self._weights = Weights(native, device, layout.entries, self._buffers, position)
        self._weights.job = weakref.ref(self)
        self._gradients = Gradients(self._weights, world_size)
        growth = None
        if optimizers is not None:
            growth = Growth(layout, optimizers, self._gradients, self._take_new_modules)
        self._recovery = Recovery(self._gradients, trainer_state, state)
        self._writer = Writer(layout, self._gradients, self._recovery, trainer_state)
        self._stepper = Stepper(
            native=native,
            rank=rank,
            world_size=world_size,
            layout=layout,
            optimizers=optimizers,
            growth=growth,
            weights=self._weights,
            gradients=self._gradients,
            buffers=self._buffers,
            trainer_state=trainer_state,
            recovery=self._recovery,
            max_grad_norm=max_grad_norm,
            max_consecutive_skips=max_consecutive_skips,
            logs_timing=log_timing,
        )
        catch_up = self._recovery.catch_up if optimizers or state.buffers else None
        count_call = self._stepper.figures.count_call if optimizers else None
        link_modules(layout.model, self._load_into, self._let_model_leave, catch_up, count_call)
        if optimizers is not None and growth is not None:
            for member in optimizers.members.values():
                member.take_over(
                    self._gradients, self._stepper.step, self._writer.write, growth.grow
                )
            self._weights.on_forward = self._stepper.amend_schedulers
            self._weights.finish_step = self._stepper.finish_step
            self._gradients.on_first_gradient = growth.before_gradients
            self._gradients.on_discard = self._stepper.figures.clear
            self._gradients.sums.retry = self._stepper.despite_aborts
        self._passes = Passes(self._weights)
        is_trained = any(group is not None for _, group in native.tensors)
        if optimizers is None and is_trained:  # Otherwise no step changes the weights.
            wrap_passes(layout.model, self._passes.run)
        amend = weakref.WeakMethod(self._stepper.amend_schedulers)
        self._detach = weakref.finalize(self, _close_in, os.getpid(), native, amend)
        saves.watch(self._name, native, layout)

    @property
    def name(self) -> str:
        return self._name

    @property
    def step(self) -> int:
        """How many steps have finished, skipped ones too. It stands still inside `pinned`."""
        if (pinned := self._weights.pinned_by_script) is not None:
            return pinned.position[1] or 0
        return self._recovery.tell_step()

    @property
    def last(self) -> StepOutcome | None:
        """The latest step's `grad_norm` (unclipped), `skipped`, `items`, `seconds` and `loss`."""
        return self._native.last

    @property
    def routes(self) -> list[Route]:
        """How tensors move to and from each shard."""
        return [Route(*route) for route in self._native.routes]

    @property
    def traffic(self) -> dict[str, int]:
        """Counts of the bytes moved and the reads made since attaching."""
        return self._native.traffic

    @property
    def timing(self) -> Timing | None:
        """Where this trainer's latest step went. It is None before the first."""
        return self._stepper.timing()

    @property
    def max_grad_norm(self) -> float:
        """0 means no clipping. All ranks must have the same at each step."""
        return self._stepper.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float | None) -> None:
        if self._manager is not None:
            raise Error(f"this job's max_grad_norm cannot be set. {FRAMEWORKS_CLIP}")
        self._stepper.max_grad_norm = clipping_limit(limit)

    def add_items(self, count: int | Tensor) -> None:
        """Says that this rank's losses for the coming step are sums over `count` more items.

        The step divides all ranks' gradients by all their items. A rank that says nothing counts 1.
        """
        items = operator.index(count)
        if items < 0:
            raise ValueError(f"the item count must not be negative, but is {items}")
        self._gradients.items = (self._gradients.items or 0) + items

    def add_loss(self, loss: Tensor | float) -> None:
        """Tells the job a loss that backward was called on, for paramctl to show.

        The step's loss is the sum of all ranks' losses, divided as their gradients are.
        """
        self._stepper.figures.add_loss(loss)

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """Every read inside sees one step, which `step` then gives, while others train on.

        A reader copies the trained weights first: into its cache if they fit, else into the host's
        memory, else into a temporary file. Steps wait only for that copy.
        """
        weights = self._weights
        weights.check_open("the model's weights")
        if weights.follows_steps:
            with self._passes.pinned():
                yield
        else:  # No step commits without this trainer.
            self._weights.finish_any_owed_step()
            before = self._native.step, self._native.rewrites
            yield
            if before != (self._native.step, self._native.rewrites):
                raise StepAborted(
                    f"job '{self._name}' was stepped, written to or restored inside job.pinned()"
                )

    def fork(self, name: str, snapshot: str | None = None) -> Snapshot:
        """Makes a new job with the weights, moments and step of a snapshot, or of now.

        Attach to it with `resume=True`. Its rates are then those of the optimizer and the
        schedulers that you give. Returns the fork's first snapshot.
        """
        if snapshot == "":
            raise ValueError("the snapshot's name is empty; pass None for the latest step")
        with contextlib.nullcontext() if snapshot else self._ready_for_snapshot(False):
            return Snapshot(**self._native.fork(name, snapshot or ""))

    def slots(self, per_step: int, until_step: int, *, seed: int = 0) -> Iterator[Slot]:
        """Trains elastically: yields slots until the job has finished `until_step` steps.

        Any number of trainers share each step's `per_step` slots, and may come and go. The loop's
        body runs forward and backward only. After a fault, slots come again.

        Args:
            per_step: Slots in a step. All trainers give the same.
            until_step: Counts the job's steps, not this call's.
            seed: From which each slot's is derived. All trainers give the same.
        """
        if self._optimizers is None:
            raise Error(f"job '{self._name}' was attached without an optimizer")
        if self._optimizers.run_in_trainers():
            raise Error(
                "job.slots() needs an optimizer that the shards run, such as AdamW, since its "
                "trainers never meet; train with fixed ranks instead"
            )
        per_step, until_step, seed = map(operator.index, (per_step, until_step, seed))
        if not 0 < per_step < 2**32:
            raise ValueError(f"per_step must be a positive count of slots, not {per_step}")
        if until_step < 0:
            raise ValueError(f"until_step must not be negative, but is {until_step}")
        if self._slots is not None and (earlier := self._slots()) is not None:
            earlier.close()
        if self._gradients.any_sent() and not self._native.is_void:
            raise Error("job.slots() needs optimizer.step() or zero_grad() after backward first")
        self._check_nothing_is_written("job.slots()")
        self._trainer_state.check_slots_can_follow()
        slots = self._run_slots(per_step, min(until_step, 2**64 - 1), seed)
        self._slots = weakref.ref(slots)
        return slots

    def state_dict(self, *, masters: bool = False) -> dict[str, Any]:
        """Plain copies, on the CPU, of everything in `model.state_dict()`, all of one step.

        With `masters`, trained 16-bit parameters come as their exact float32 values.
        """
        self._layout.check_none_has_left()
        self._commit_changes_since_step()
        with self._weights.handles_lock:
            result = self._layout.model.state_dict()
        weights, indices = self._weights, range(len(self._layout.entries))
        parts: dict[int, _native._Part] = dict.fromkeys(indices, "weight")
        if masters:
            parts = weights.exact_parts(indices)

        def read() -> tuple[dict[int, Tensor], dict[str, Tensor]]:
            buffers = {} if weights.pinned_by_script else self._native.read_state().buffers
            return weights.read_whole(parts), self._buffers.in_own_dtypes(buffers)

        copies, buffers = weights.while_held(read)
        saves.expect_save(self._name)
        for key, value in result.items():
            if (weight := weight_of(value)) is not None:
                result[key] = value.view_into(copies[weight.index])
            elif key in buffers:
                result[key] = buffers[key]
            elif isinstance(value, Tensor):
                result[key] = value.to("cpu", copy=True)
        return result

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """`model.load_state_dict` for every trainer at once. Call it between steps.

        The optimizer's state stays. Returns the missing and the unexpected keys.
        """
        return self._load_into(self._layout.model, state_dict, strict)

    def snapshot(self, name: str, wait: bool = True, *, weights_only: bool = False) -> Snapshot:
        """Saves the job as of its last step, while training goes on.

        With `wait`, it is durable when this returns. `weights_only` leaves out the optimizer.
        """
        with self._ready_for_snapshot(weights_only):
            return Snapshot(**self._native.snapshot(name, wait, weights_only))

    def restore(self, name: str, weights_only: bool = False) -> Snapshot:
        """Returns the job, for every trainer, to a snapshot.

        With `weights_only`, the step count, the optimizer's state and `stateful` stay as they are.
        """
        return Snapshot(**self._writer.restore(name, weights_only))

    def snapshots(self) -> list[Snapshot]:
        """The job's durable snapshots, oldest first."""
        return [Snapshot(**fields) for fields in self._native.list_snapshots()]

    def delete_snapshot(self, name: str) -> None:
        """Refuses the job's head: the snapshot that was last taken or restored."""
        self._native.delete_snapshot(name)

    def export(
        self,
        directory: str | os.PathLike[str],
        dtype: torch.dtype | None = None,
        *,
        merge: bool = False,
        raw: bool = False,
        tokenizer: Given | None = None,
    ) -> None:
        """Writes the model as safetensors, with its config and tokenizer if it has them.

        Of a PEFT model it writes the adapter, or with `merge` the base with the active adapters
        merged in. With `raw`, it writes the whole state dict, even of a wrapped or a PEFT model.
        `tokenizer` is as in `attach`, and takes the place of the job's.
        """
        check_dtype(dtype)
        if merge and raw:
            raise ValueError("merge and raw exclude each other")
        self._weights.check_not_pinned("an export")
        self._layout.check_unchanged()
        if self._layout.local_keys:
            remedy = "merge_and_unload()" if merge else "model.save_pretrained()"
            raise Error(
                f"an export would lack '{self._layout.local_keys[0]}', which stays in this process "
                f"and not on the shards; save job.state_dict(), or use {remedy}"
            )
        self._commit_changes_since_step()
        if self._weights.follows_steps and (changed := self._buffers.changed()):
            raise Error(
                f"an export would lack this process's changes to buffer '{min(changed)}'; commit "
                "them with job.load_state_dict(), or save with model.state_dict()"
            )
        step = self._native.step
        chosen = exports.tokenizer_to_export(tokenizer, self._tokenizer), tokenizer is not None
        if merge:
            told = export_merged(self._layout, self._native, Path(directory), dtype, *chosen)
        else:
            target = os.fspath(directory), dtype_name(dtype) if dtype else None
            weights = self._weights
            parts = weights.exact_parts(weights.writes.changed())
            written = weights.while_held(lambda: weights.read_whole(parts)) if parts else {}
            replacements = [(index, part, written[index]) for index, part in parts.items()]
            told = weights.despite_outages(
                lambda: self._native.export(*target, replacements, raw, *chosen)
            )
        exports.tell(told)
        notes.saved(self._name, step)

    def close(self) -> None:
        """Detaches, and deletes nothing. The model has no weights until it is attached again."""
        try:
            # A loop that has failed may have left its weights in any state.
            if not self._weights.closed and self._detach.alive and sys.exception() is None:
                self._weights.finish_any_owed_step()
                is_first = self._rank == 0 and not self._weights.follows_steps
                if is_first and self._stepper.may_save_writes():
                    commit_writes(self._weights)
        finally:
            self._weights.closed = True
            self._weights.pinned_by_script = None
            self._weights.writes.drop()
            self._passes.drop_copies()
            self._detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        status = "closed" if self._weights.closed else f"at step {self._native.step}"
        return f"<paramd.Job '{self._name}', rank {self._rank}, {status}>"

    @contextlib.contextmanager
    def _handing_over(self) -> Iterator[None]:
        """Lets the model be attached to another job, created from this one's weights."""
        self._weights.is_handed_over = True
        try:
            yield
        finally:
            self._weights.is_handed_over = False
        self._weights.writes.drop()
        self.close()

    def _let_model_leave(self) -> None:
        self._weights.check_open("the model's weights")
        self._recovery.catch_up()
        self._weights.finish_any_owed_step()
        take_out(self._layout, self._weights)
        self._stepper.has_lost_model = True

    def _run_slots(self, per_step: int, until_step: int, seed: int) -> Generator[Slot]:
        if self._weights.pinned_by_script is not None:
            raise Error("job.slots() needs each step's weights; leave job.pinned() first")
        wrap_passes(self._layout.model, None)
        self._passes.drop_copies()
        try:
            yield from SlotLoop(self._stepper).run(per_step, until_step, seed)
        finally:
            # Others may go on without this trainer, which now follows their steps.
            wrap_passes(self._layout.model, self._passes.run)
            self._weights.mark_outdated()
        self._recovery.catch_up()

    def _load_into(
        self,
        module: nn.Module,
        state_dict: Mapping[str, Any],
        strict: bool = True,
        assign: bool = False,
    ) -> Any:
        """The model's modules hold this method, and through it the job."""
        if assign:
            raise Error(
                "load_state_dict(assign=True) would replace parameters that live on the paramd "
                "shards; leave out assign"
            )
        return self._writer.load(module, state_dict, strict)

    def _commit_changes_since_step(self) -> None:
        """Gives the job what a save needs of the loop's changes, apart from those to weights."""
        if self._stepper.is_loops_thread:
            self._weights.finish_any_owed_step()
        self._recovery.catch_up()
        if not self._weights.follows_steps:
            self._stepper.amend_schedulers(is_final=False)
            self._stepper.amend_buffers()

    def _ready_for_snapshot(self, weights_only: bool) -> contextlib.AbstractContextManager[None]:
        """The job has all of the loop's changes during the body."""
        self._weights.check_not_pinned("a snapshot or a fork")
        self._commit_changes_since_step()
        if self._weights.follows_steps:
            self._check_nothing_is_written("a snapshot")
        elif self._stepper.may_save_writes():
            # The loop may undo a change that is for the snapshot alone, or other ranks may make it.
            if weights_only or self._gradients.has_other_ranks:
                return lending_writes(self._weights)
            commit_writes(self._weights)
        return contextlib.nullcontext()

    def _check_nothing_is_written(self, what: str) -> None:
        if changed := self._weights.writes.changed():
            raise Error(
                f"{what} would lack this process's changes to parameter "
                f"'{self._layout.entries[changed[0]].name}'; commit them with "
                "job.load_state_dict(model.state_dict())"
            )

    def _take_new_modules(self) -> None:
        link_new_modules(self._layout.model)
        self._passes = Passes(self._weights)


def clipping_limit(limit: float | None) -> float:
    """Returns the limit as the shards take it, where 0 means no clipping."""
    if limit is not None and not limit >= 0:
        raise ValueError(f"max_grad_norm must be zero or more, not {limit}")
    return limit if limit and limit < math.inf else 0


def job_of(model: nn.Module) -> Job | None:
    """Returns the open job that holds the model, or a larger model that it is part of."""
    job = getattr(loader_of(model), "__self__", None)
    return job if isinstance(job, Job) and not job._weights.closed else None


def _close_in(pid: int, native: _native.Job, amend: weakref.WeakMethod[Any]) -> None:
    if os.getpid() != pid:  # A forked child has no connection of its own to close.
        return
    try:
        if (amend_schedulers := amend()) is not None:
            amend_schedulers()
    finally:
        native.close()

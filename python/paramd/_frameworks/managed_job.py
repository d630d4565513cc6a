"""A job that a framework drives. Adapters attach, step, save and resume only through it.

Every rank must make the same calls in the same order, unless a method says that it is for rank 0.
"""

from __future__ import annotations

import contextlib
import functools
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paramd import _native
from paramd._attach import attach
from paramd._frameworks import ledger, names, rates
from paramd._frameworks.background_saves import BackgroundSaves
from paramd._frameworks.loop_restarts import EarlierLaunches
from paramd._frameworks.open_step import OpenStep
from paramd._frameworks.options import Options
from paramd._frameworks.ranks import barrier, on_first_rank
from paramd._frameworks.scaling import ConfigScaler, Scaler, update_scaler
from paramd._frameworks.snapshot_record import SnapshotRecord
from paramd._io import notes, zero
from paramd._io.origin import Origin
from paramd._io.origins import origin_of
from paramd._job import Job, clipping_limit, job_of
from paramd._model.optimizer import is_attached
from paramd._native import Error, StepAborted, StepOutcome

Optimizers = Optimizer | Sequence[Optimizer]


class ManagedJob:
    """Get one from `attach`, `for_reading`, `for_loop` or `resume`. A step is `check`, `commit`
    and `conclude`.

    A model that is attached again brings its weights along, and its previous job is closed.
    """

    def __init__(self, job: Job, options: Options, arguments: Options) -> None:
        self.job = job
        self.groups = job._layout.groups
        self.optimizers = self.groups.optimizers if self.groups else []
        self.optimizer = self.optimizers[0] if self.optimizers else None
        self.base_options = options  # Another job of the model can be attached with these.
        self.options = options | arguments
        self.address: str = options["address"]
        self.saves = BackgroundSaves(job, job._native)
        self.open_step = OpenStep(job)
        self.figures = job._stepper.figures
        self.expected_step = job.step  # The step that the framework believes the job is at.
        is_loop = names.is_loop_name(job.name)
        self._earlier_launches = EarlierLaunches(self.address) if is_loop else None
        # The name and last step of an earlier launch's job, whose checkpoint this one resumed.
        self._predecessor: tuple[str, int] | None = None
        job._manager = self
        job._weights.hides_outages = self.optimizer is not None
        job._stepper.on_commit = self._note_step
        # With several optimizers, no one call of `commit` takes the step, or updates the scaler.
        self._shared_scaler: Scaler | None = None

    @staticmethod
    def of(model: nn.Module) -> ManagedJob | None:
        job = job_of(model)
        return job._manager if job and isinstance(job._manager, ManagedJob) else None

    @property
    def model(self) -> nn.Module:
        return self.job._layout.model

    @property
    def is_open(self) -> bool:
        return not self.job._weights.closed

    def has_gradients(self) -> bool:
        return self.job._gradients.any_sent()

    def has_dtype(self, dtype: torch.dtype | None) -> bool:
        """Whether the job was attached with this dtype. None accepts any."""
        return dtype in (None, self.options["dtype"])

    def still_suits(self, device: torch.device) -> bool:
        """Whether the model still has the attached parameters, and computes on this device."""
        try:
            self.job._layout.check_unchanged()
        except Error:
            return False
        return self.job._layout.device == device

    # Attaching

    @classmethod
    def attach(
        cls,
        model: nn.Module,
        optimizer: Optimizers | None,
        options: Options,
        parts: Sequence[nn.Module] = (),
        **arguments: Any,
    ) -> ManagedJob:
        """`arguments` are more of `paramd.attach`'s. `parts` of the model may have jobs already."""
        previous = cls._all_of(model, *parts)
        ledger.delete_abandoned_jobs(options["address"])
        is_fresh = not arguments.get("resume") and arguments.get("weights") is None
        if is_fresh and optimizer is not None and any(map(is_attached, _listed(optimizer))):
            raise Error(
                "the model has left the job that has its optimizer's state, as it does for an "
                "evaluation in another dtype. Resume from a checkpoint, or start afresh with a new "
                "optimizer; a Trainer makes one after `trainer.optimizer = None`"
            )
        if options["rank"] != 0:  # Rank 0's values count, as under DDP and DeepSpeed.
            arguments |= {"resume": True, "weights": None}
        attach_once = functools.cache(lambda: attach(model, optimizer, **options, **arguments))
        with contextlib.ExitStack() as stack:
            for each in previous:
                stack.enter_context(each.job._handing_over())
            on_first_rank(lambda: attach_once().name)
            job = attach_once()
        ledger.note_attached(job)
        for each in previous:
            if each.optimizer is None:
                each._retire()
        return cls(job, options, arguments)

    @classmethod
    def for_reading(cls, model: nn.Module, options: Options, name: str | None = None) -> ManagedJob:
        """Makes a read-only job, so that all ranks share one copy of a model that is only run."""
        name = ledger.claim_reading_name(options["address"], name)
        return cls.attach(model, None, options, name=name)

    @classmethod
    def for_loop(
        cls,
        model: nn.Module,
        optimizer: Optimizers,
        options: Options,
        parts: Sequence[nn.Module] = (),
        weights: Path | None = None,
    ) -> ManagedJob:
        """Makes a new job for a loop that keeps its own counters, and retires the model's last."""
        previous, name = cls._all_of(model, *parts), ledger.claim_loop_name(options["address"])
        managed = cls.attach(model, optimizer, options, parts, name=name, weights=weights)
        for each in previous:
            if each.optimizer is not None:
                each._retire()
        return managed

    @classmethod
    def _all_of(cls, *models: nn.Module) -> list[ManagedJob]:
        return list(dict.fromkeys(filter(None, map(cls.of, models))))

    def _retire(self) -> None:
        """Deletes the job, unless its snapshots are needed or another process reads it."""
        on_first_rank(self.saves.wait)
        if not on_first_rank(lambda: ledger.has_needed_snapshots(self.address, self.job.name)):
            self.job.close()
            ledger.delete_closed(self.address, self.job.name)

    # Stepping

    def check(self, remedy: str) -> None:
        """Raises if the framework must not take its next step. `remedy` says how to go on."""
        if self._earlier_launches is not None:
            self._earlier_launches.check(remedy)
        if (step := self.job.step) != self.expected_step:
            raise StepAborted(
                f"job '{self.job.name}' is at step {step}, not {self.expected_step}, after a "
                f"rollback or a restore. To go on, {remedy}"
            )
        self.saves.check()

    def clip_at(self, limit: float | None) -> None:
        """Limits the gradient's norm from the coming step on. None and 0 mean no limit."""
        self.job._stepper.max_grad_norm = clipping_limit(limit)

    def unscale(self, scaler: Scaler | None) -> None:
        """Lets the script see the gradients without the loss scale, which the step divides by."""
        gradients = self.job._gradients
        if scaler is not None and gradients.any_sent():
            loss_scale = scaler.get_scale()
            for index in gradients.trained:
                gradients.sums.unscale(index, loss_scale)

    def commit(
        self,
        scaler: Scaler | None,
        optimizer: Optimizer | None = None,
        closure: Callable[[], Any] | None = None,
    ) -> StepOutcome | None:
        """Steps one optimizer, by default the first, and leaves the scaler for `conclude`.

        Returns None if the job waits for its other optimizers.
        """
        optimizer = optimizer or self.optimizers[0]
        self._shared_scaler = scaler if len(self.optimizers) > 1 else None
        vars(optimizer)["grad_scale"] = scaler and scaler.get_scale()
        try:
            optimizer.step(closure)
        finally:
            vars(optimizer).pop("grad_scale", None)
        return None if self.job._weights.owed else self.job.last

    def conclude(self, outcome: StepOutcome | None, scaler: Scaler | None) -> bool:
        """Updates the scaler. Returns whether the framework should treat the step as skipped."""
        if outcome is None:
            return False
        if scaler is not None and self._shared_scaler is None:
            update_scaler(scaler, outcome.skipped)
        # A plain run never learns that a fused optimizer has skipped, so its schedule moves on.
        is_hidden = self.optimizers[0].defaults.get("fused") and isinstance(scaler, GradScaler)
        return outcome.skipped and not is_hidden

    def _note_step(self) -> None:
        self.open_step.forget()
        if (last := self.job.last) is not None:
            self.expected_step = last.step
            if self._shared_scaler is not None:
                update_scaler(self._shared_scaler, last.skipped)
        if self._predecessor is not None and self.expected_step >= self._predecessor[1]:
            ledger.delete_unneeded(self.address, self._predecessor[0])
            self._predecessor = None

    # Saving. All of these are for rank 0, without which no step can commit in the meantime.

    def save(self, folder: Path) -> None:
        """Saves a loop's job. It returns once the contents are fixed; `saves.wait` awaits them."""

        def delete_copied_snapshots() -> None:
            taken = (x.name for x in self.job.snapshots() if x.name.startswith("checkpoint-"))
            self.saves.delete({name for name in taken if not names.is_needed_snapshot(name)})

        self.figures.show_output_dir(None if self.figures.output_dir else folder.parent)
        self.saves.wait()
        folder.mkdir(parents=True, exist_ok=True)
        SnapshotRecord.remove_from(folder)
        record = self.begin_save(folder, f"checkpoint-{self.job.step}-{secrets.token_hex(4)}")
        record.write(folder)
        self.saves.finish(folder, record, delete_copied_snapshots)

    def begin_save(
        self, folder: Path, snapshot: str, global_batch: int | None = None
    ) -> SnapshotRecord:
        """Starts a checkpoint's snapshot. Write the record into the folder, then `saves.finish`."""
        assert self.groups is not None
        record = SnapshotRecord(
            job=self.job.name,
            snapshot=snapshot + names.COPIED,
            snapshot_dir=names.snapshot_dir(),
            world_size=self.options["world_size"],
            global_batch=global_batch,
            groups=rates.group_settings(self.groups),
        )
        # The snapshot is requested twice, and both requests must find the same state.
        with self.job._ready_for_snapshot(weights_only=False):
            self.saves.begin(folder, record)
        return record

    def snapshot(self, name: str, weights_only: bool = False) -> None:
        """Takes a snapshot for the adapter's own use, for which paramd-run keeps no folder."""
        notes.own_snapshot(self.job.name, name)
        self.job.snapshot(name, weights_only=weights_only)

    def has_snapshot(self, name: str) -> bool:
        return name in _native.snapshot_names(self.address, self.job.name)

    # Resuming

    @classmethod
    def resume(
        cls, model: nn.Module, optimizer: Optimizers, options: Options, folder: Path
    ) -> ManagedJob:
        """Goes on from what `save` wrote: in the job that has the snapshot, or in a new one."""
        managed, address = cls.of(model), options["address"]
        own_job = managed.job.name if managed and managed.optimizers == _listed(optimizer) else None
        if managed is not None:
            on_first_rank(managed.saves.wait)
        record = on_first_rank(lambda: SnapshotRecord.read(folder))
        copy = on_first_rank(lambda: record.find_copy(folder, address, own_job))
        if managed is None or copy is not None or record.job != own_job:
            if managed is not None and (copy is not None or managed.job.step == 0):
                managed._retire()  # The shards may not have room for both jobs.
            if copy is None:
                managed = cls.attach(model, optimizer, options, name=record.job, resume=True)
            else:
                managed = cls.for_loop(model, optimizer, options, weights=copy)
                if options["rank"] == 0 and (step := ledger.step_to_catch_up(address, record.job)):
                    managed._predecessor = (record.job, step)
        if copy is None:
            managed.restore(record.snapshot)
        assert managed.groups is not None
        rates.set_group_settings(managed.groups, record.groups)
        managed.note_checkpoint()
        return managed

    def note_checkpoint(self) -> None:
        """Says that the script has loaded a checkpoint, so its loop does not begin again."""
        if self._earlier_launches is not None:
            self._earlier_launches.note_checkpoint()

    def follow_zero_checkpoint(
        self, folder: Path, schedule: Any, scaler: Scaler | None, schedule_state: Any = None
    ) -> None:
        """Sets the schedule, the rates and the loss scale, in a job made from a ZeRO checkpoint.

        Pass `schedule_state` if the framework saved the schedule, and not DeepSpeed.
        """
        assert self.optimizer is not None
        progress = on_first_rank(lambda: zero.progress(folder))
        if hasattr(schedule, "seek"):
            schedule.seek(progress.global_steps - progress.skipped_steps)
        else:
            if schedule is not None:
                state, kind = schedule_state or progress.lr_scheduler, type(schedule).__name__
                if not state or (isinstance(schedule, LRScheduler) and "last_epoch" not in state):
                    raise Error(f"{folder} has no state for a {kind}; use its config")
                schedule.load_state_dict(state)
            rates.set_deepspeed_rates(self.optimizer, progress.rates, folder)
        if isinstance(scaler, ConfigScaler) and progress.loss_scaler is not None:
            scaler.scaler.load_deepspeed_state(progress.loss_scaler)

    def restore(self, snapshot: str, weights_only: bool = False) -> None:
        barrier()
        step = self.job.restore(snapshot, weights_only).step
        barrier()
        if not weights_only:
            self.expected_step = step

    def reload_trainer_state(self) -> None:
        """Loads the `stateful` objects and the generators as the last step committed them."""
        self.job._recovery.load(self.job._native.read_state())

    def expect_write(self) -> None:
        """Comes before rank 0 alone writes the weights, so that no outage can hide the write."""
        self.job._weights.is_written_since_step = True
        barrier()

    def write_weights(self, source: Origin | Path) -> None:
        """Replaces the weights. It is for rank 0, and a path is read as `attach(weights=)` is."""
        if isinstance(source, Path):
            source = origin_of(self.job._layout, None, source)
        self.job._writer.write_from(source)


def _listed(optimizers: Optimizers) -> list[Optimizer]:
    return [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)

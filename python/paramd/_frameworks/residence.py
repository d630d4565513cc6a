"""The job that holds a script's model, and moving the model from one job to the next.

Every rank must call what changes a job here, in the same order.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import itertools
import logging
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paramd import _native
from paramd._attach import attach
from paramd._frameworks.names import (
    cluster_address,
    is_needed_snapshot,
    loop_name,
    reading_name,
)
from paramd._frameworks.ranks import barrier, on_first_rank
from paramd._frameworks.saver import Saver
from paramd._io.origin import Origin
from paramd._io.origins import origin_of
from paramd._job import Job, clipping_limit, job_of
from paramd._model.optimizer import is_attached
from paramd._native import Error, StepAborted

_logger = logging.getLogger("paramd")

_readers = itertools.count()
_loops = itertools.count()
# The jobs that this process has attached. None for one that it needs to do nothing more about.
_jobs: dict[str, weakref.ref[Job] | None] = {}
_trials: set[str] = set()  # Jobs of a hyperparameter search, whose models are meant to be dropped.


@dataclasses.dataclass
class Residence:
    job: Job
    optimizer: Optimizer | None
    dtype: torch.dtype | None
    stateful: Mapping[str, Any]
    saver: Saver
    address: str
    expected_step: int = 0  # Where the framework's own count has the job.
    _predecessor: tuple[str, int] | None = None  # With its step. See `take_over_from`.

    @property
    def model(self) -> nn.Module:
        return self.job._layout.model

    @property
    def is_open(self) -> bool:
        return not self.job._weights.closed

    def has_gradients(self) -> bool:
        return self.job._gradients.any_sent()

    def still_suits(self, device: torch.device) -> bool:
        """Whether the model has the parameters that moved in, and computes on that device."""
        try:
            self.job._layout.check_unchanged()
        except Error:
            return False
        return self.job._layout.device == device

    def check_step(self, remedy: str) -> None:
        if (step := self.job.step) != self.expected_step:
            raise StepAborted(
                f"job '{self.job.name}' is at step {step}, not {self.expected_step}, after a "
                f"rollback or a restore; {remedy}"
            )

    def take_over_from(self, name: str) -> None:
        """Says that this job was made from a checkpoint of that one.

        If that is an earlier attempt's, `delete_predecessor` deletes it once it is not ahead.
        """
        if self.job._rank == 0 and name.startswith(loop_name("")) and _jobs.get(name) is None:
            step = step_reached(name)
            if step and not _has_needed_snapshots(name):
                self._predecessor = (name, step)

    def delete_predecessor(self) -> None:
        """Call it between steps."""
        if self._predecessor is not None and self.expected_step >= self._predecessor[1]:
            _delete_unneeded(self.address, self._predecessor[0])
            self._predecessor = None

    def reload_trainer_state(self) -> None:
        self.job._reload_trainer_state()

    def write(self, origin: Origin) -> None:
        self.job._write_from(origin)

    def write_weights_of(self, path: Path) -> None:
        """Those that `attach(weights=path)` would give a new job."""
        self.write(origin_of(self.job._layout, None, path))

    def handing_over(self) -> contextlib.AbstractContextManager[None]:
        """Within it the model may move into another job. This one is then closed."""
        return self.job._handing_over()

    def clip_at(self, limit: float | None) -> None:
        """The script may not set the job's limit, since its framework would overwrite that."""
        self.job._stepper.max_grad_norm = clipping_limit(limit)

    def restore(self, snapshot: str, weights_only: bool = False) -> None:
        barrier()
        self.job.restore(snapshot, weights_only)
        barrier()

    def retire(self) -> None:
        """Deletes the job, unless its snapshots are needed or another process reads it."""
        name = self.job.name

        def is_needed() -> bool:
            self.saver.wait()
            return _has_needed_snapshots(name)

        if on_first_rank(is_needed):
            return
        self.job.close()
        _jobs[name] = None
        barrier()
        on_first_rank(lambda: _delete_unneeded(self.address, name))


def residence_of(model: nn.Module) -> Residence | None:
    residence = getattr(job_of(model), "_manager", None)
    return residence if isinstance(residence, Residence) else None


def move_in(model: nn.Module, optimizer: Optimizer | None, **options: Any) -> Residence:
    """Takes `attach`'s options. A model that has moved in before brings its weights along."""
    previous = residence_of(model)
    _delete_abandoned_jobs()
    is_fresh = not options.get("resume") and options.get("weights") is None
    if is_fresh and optimizer is not None and is_attached(optimizer):
        raise Error(
            "the model has left the job that has its optimizer's state, as it does for an "
            "evaluation in another dtype. Resume from a checkpoint, or start afresh with a new "
            "optimizer; a Trainer makes one after `trainer.optimizer = None`"
        )
    if options["rank"] != 0:  # Rank 0's values count, as under DDP and DeepSpeed.
        options |= {"resume": True, "weights": None}
    attach_once = functools.cache(lambda: attach(model, optimizer, **options))
    with previous.handing_over() if previous else contextlib.nullcontext():
        on_first_rank(lambda: attach_once().name)
        job = attach_once()
    _jobs[job.name] = weakref.ref(job)
    if previous is not None and previous.optimizer is None:
        previous.retire()
    stateful = options.get("stateful") or {}
    residence = Residence(
        job, optimizer, options.get("dtype"), stateful, Saver(job), cluster_address()
    )
    job._manager = residence
    return residence


def move_in_to_read(model: nn.Module, name: str | None = None, **options: Any) -> Residence:
    """Into a read-only job: one copy of a reference, reward or evaluated model for all ranks."""
    own_name = name or reading_name(next(_readers))
    agreed = on_first_rank(lambda: own_name)

    def delete_what_an_earlier_attempt_left() -> None:
        if agreed in _native.job_names(cluster_address()):
            _native.delete_job(cluster_address(), agreed)

    on_first_rank(delete_what_an_earlier_attempt_left)
    return move_in(model, None, name=agreed, **options)


def move_in_to_loop(model: nn.Module, optimizer: Optimizer, **options: Any) -> Residence:
    """Into a new job. Those that an earlier attempt has trained stay; see loop_restarts.py."""
    own_name = loop_name(next(_loops))

    def free_name() -> str:
        name = own_name
        while not make_name_free(name):
            name = loop_name(next(_loops))
        return name

    return move_in(model, optimizer, name=on_first_rank(free_name), **options)


def make_name_free(name: str) -> bool:
    """Deletes the job of that name if it holds no work. False if it stays. For rank 0 alone."""
    if name not in _native.job_names(cluster_address()):
        return True
    if step_reached(name) != 0 or _has_needed_snapshots(name):
        return False
    _native.delete_job(cluster_address(), name)
    return True


def step_reached(job: str) -> int | None:
    """0 if it has taken no step of its own. None if it is offline, and so cannot tell."""
    try:
        state = _native.read_job_state(cluster_address(), job)
    except Error:
        return None
    return state.step if state is not None and state.step > state.first_step else 0


def is_accounted_for(job: str) -> bool:
    """False for an earlier attempt's job that this process has done nothing about."""
    return job in _jobs


def account_for(job: str) -> None:
    _jobs.setdefault(job, None)


def mark_as_trial(job: str) -> None:
    _trials.add(job)


def _has_needed_snapshots(job: str) -> bool:
    names = _native.snapshot_names(cluster_address(), job, with_automatic=False)
    return any(map(is_needed_snapshot, names))


def _is_worth_keeping(job: str) -> bool:
    """For a dropped model's job. Its steps may be all that there is of the model."""
    return (job not in _trials and step_reached(job) != 0) or _has_needed_snapshots(job)


def _delete_unneeded(address: str, job: str) -> None:
    try:
        _native.delete_job(address, job)
    except Error as error:
        _logger.warning("a job that this script no longer needs stays: %s", error)


def _delete_abandoned_jobs() -> None:
    """Those of models that the script has dropped, unless they hold work."""
    if _jobs:
        gc.collect()
    barrier()

    def delete() -> None:
        for name, job in list(_jobs.items()):
            if job is None or job() is not None:
                continue
            with contextlib.suppress(Error):  # Another rank still has the model, or it is gone.
                if not _is_worth_keeping(name):
                    _native.delete_job(cluster_address(), name)
                _jobs[name] = None

    on_first_rank(delete)

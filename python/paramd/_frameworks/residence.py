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
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paramd import _native
from paramd._attach import attach
from paramd._frameworks.names import cluster_address, loop_name, reading_name, snapshot_dir
from paramd._frameworks.ranks import barrier, on_first_rank
from paramd._frameworks.saver import Saver
from paramd._job import Job, clipping_limit, job_of
from paramd._native import Error
from paramd._optimizer import is_attached

_logger = logging.getLogger("paramd")

_readers = itertools.count()
_loops = itertools.count()
# Those that this process has attached, and whether each trains.
_jobs: dict[str, tuple[weakref.ref[Job], bool]] = {}


@dataclasses.dataclass
class Residence:
    job: Job
    optimizer: Optimizer | None
    dtype: torch.dtype | None
    stateful: Mapping[str, Any]
    saver: Saver

    def clip_at(self, limit: float | None) -> None:
        """The script may not set the job's limit, since its framework would overwrite that."""
        self.job._stepper.max_grad_norm = clipping_limit(limit)

    def restore(self, snapshot: str, weights_only: bool = False) -> None:
        barrier()
        self.job.restore(snapshot, weights_only)
        barrier()

    def holds_checkpoints(self) -> bool:
        return _holds_checkpoints(self.optimizer is not None)

    def delete(self) -> None:
        self.saver.wait()
        self.job.close()
        _jobs.pop(self.job.name, None)
        barrier()
        on_first_rank(lambda: _native.delete_job(cluster_address(), self.job.name))


def residence_of(model: nn.Module) -> Residence | None:
    job = job_of(model)
    return None if job is None else job._residence


def move_in(model: nn.Module, optimizer: Optimizer | None, **options: Any) -> Residence:
    """Takes `attach`'s options. A model that has moved in before brings its weights along."""
    previous = residence_of(model)
    _delete_abandoned_jobs()
    is_fresh = not options.get("resume") and options.get("weights") is None
    if is_fresh and optimizer is not None and is_attached(optimizer):
        _logger.warning("the model has left its optimizer's job, so the optimizer starts afresh")
    if options["rank"] != 0:  # Rank 0's values count, as under DDP and DeepSpeed.
        options |= {"resume": True, "weights": None}
    attach_once = functools.cache(lambda: attach(model, optimizer, **options))
    with previous.job._handing_over() if previous else contextlib.nullcontext():
        on_first_rank(lambda: attach_once().name)
        job = attach_once()
    _jobs[job.name] = (weakref.ref(job), optimizer is not None)
    if previous is not None and previous.optimizer is None:
        previous.delete()
    stateful = options.get("stateful") or {}
    job._residence = Residence(job, optimizer, options.get("dtype"), stateful, Saver(job))
    return job._residence


def move_in_to_read(model: nn.Module, **options: Any) -> Residence:
    """Into a read-only job: one copy of a reference, reward or evaluated model for all ranks."""
    own_name = reading_name(next(_readers))
    name = on_first_rank(lambda: own_name)

    def delete_what_an_earlier_attempt_left() -> None:
        if _native.read_job_state(cluster_address(), name) is not None:
            _native.delete_job(cluster_address(), name)

    on_first_rank(delete_what_an_earlier_attempt_left)
    return move_in(model, None, name=name, **options)


def move_in_to_loop(model: nn.Module, optimizer: Optimizer, **options: Any) -> Residence:
    """Into a new job, for a loop that after a restart begins again or loads its own checkpoint."""
    own_name = loop_name(next(_loops))

    def free_name() -> str:
        name = own_name
        while (state := _native.read_job_state(cluster_address(), name)) is not None:
            has_steps = state.step > state.first_step
            if has_steps:
                _logger.warning(
                    "an earlier attempt took job '%s' to step %d, but this loop can only go on "
                    "from a checkpoint that the script loads",
                    name,
                    state.step,
                )
            if _holds_checkpoints(has_steps):
                name = loop_name(next(_loops))
            else:
                _native.delete_job(cluster_address(), name)
        return name

    return move_in(model, optimizer, name=on_first_rank(free_name), **options)


def _holds_checkpoints(trains: bool) -> bool:
    """Whether a job must be kept: checkpoints that could not copy its snapshots only name them."""
    return trains and snapshot_dir() is None


def _delete_abandoned_jobs() -> None:
    """Those of models that the script has dropped, or a loop over models would fill the shards."""
    if _jobs:
        gc.collect()
    barrier()

    def delete() -> None:
        for name, (job, trains) in list(_jobs.items()):
            if job() is not None:
                continue
            with contextlib.suppress(Error):  # Another rank still has the model, or it is gone.
                if not _holds_checkpoints(trains):
                    _native.delete_job(cluster_address(), name)
                del _jobs[name]

    on_first_rank(delete)

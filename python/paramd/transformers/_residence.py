"""The job that holds a Trainer's model, and moving the model from one job to the next."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import itertools
import logging
import os
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paramd import _native
from paramd._attach import attach
from paramd._job import Job, job_of
from paramd._native import Error
from paramd._optimizer import is_attached
from paramd.transformers._accelerator import unwrapped
from paramd.transformers._progress import KEY, Progress
from paramd.transformers._ranks import barrier, on_first_rank
from paramd.transformers._saver import Saver
from paramd.transformers._start import cluster_address, series_name

_logger = logging.getLogger("paramd")

_evaluations = itertools.count()
_jobs: dict[str, weakref.ref[Job]] = {}  # Those that this process has attached.


@dataclasses.dataclass
class Residence:
    job: Job
    optimizer: Optimizer | None
    dtype: torch.dtype | None
    progress: Progress
    saver: Saver

    def trains_with(self, optimizer: Optimizer | None) -> bool:
        return optimizer is not None and unwrapped(optimizer) is self.optimizer

    def delete(self) -> None:
        """Every rank must call this."""
        self.job.close()
        _jobs.pop(self.job.name, None)
        barrier()
        on_first_rank(lambda: _native.delete_job(cluster_address(), self.job.name))


def residence_of(model: nn.Module) -> Residence | None:
    job = job_of(model)
    return None if job is None else vars(job).get("_residence")


def move_in(model: nn.Module, optimizer: Optimizer | None, **options: Any) -> Residence:
    """A model that a Trainer has attached before brings its weights along."""
    previous, progress = residence_of(model), Progress()
    _delete_abandoned_jobs()
    is_fresh = not options.get("resume") and options.get("weights") is None
    if is_fresh and optimizer is not None and is_attached(optimizer):
        _logger.warning("the model has left its optimizer's job, so the optimizer starts afresh")
    if options["rank"] != 0:  # Rank 0's values count, as under DDP and DeepSpeed.
        options |= {"resume": True, "weights": None}
    attach_once = functools.cache(
        lambda: attach(model, optimizer, stateful={KEY: progress}, **options)
    )
    with previous.job._handing_over() if previous else contextlib.nullcontext():
        on_first_rank(lambda: attach_once().name)
        job = attach_once()
    _jobs[job.name] = weakref.ref(job)
    if previous is not None and previous.optimizer is None:
        previous.delete()
    residence = Residence(job, optimizer, options.get("dtype"), progress, Saver(job))
    vars(job)["_residence"] = residence
    return residence


def _delete_abandoned_jobs() -> None:
    """Those of models that the script has dropped, or a loop over models would fill the shards."""
    if _jobs:
        gc.collect()
    barrier()

    def delete() -> None:
        # Without the variable, a job's snapshots are all that its checkpoints have.
        for name in [name for name, job in _jobs.items() if job() is None]:
            with contextlib.suppress(Error):  # Another rank still has the model, or it is gone.
                if "PARAMD_SNAPSHOT_DIR" in os.environ:
                    _native.delete_job(cluster_address(), name)
                del _jobs[name]

    on_first_rank(delete)


def move_in_to_evaluate(model: nn.Module, output_dir: Path, **options: Any) -> Residence:
    own_name = f"{series_name(output_dir)}-evaluation-{next(_evaluations)}"
    name = on_first_rank(lambda: own_name)

    def delete_what_an_earlier_attempt_left() -> None:
        if _native.read_job_state(cluster_address(), name) is not None:
            _native.delete_job(cluster_address(), name)

    on_first_rank(delete_what_an_earlier_attempt_left)
    return move_in(model, None, name=name, **options)

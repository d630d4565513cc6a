"""The job that holds a Trainer's model, and moving the model from one job to the next."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paramd import _native
from paramd._attach import attach
from paramd._job import Job, job_of
from paramd.transformers._accelerator import unwrapped
from paramd.transformers._progress import KEY, Progress
from paramd.transformers._ranks import barrier, on_first_rank
from paramd.transformers._saver import Saver
from paramd.transformers._start import cluster_address, run_name

_evaluations = itertools.count()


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
        barrier()
        on_first_rank(lambda: _native.delete_job(cluster_address(), self.job.name))


def residence_of(model: nn.Module) -> Residence | None:
    job = job_of(model)
    return None if job is None else vars(job).get("_residence")


def move_in(model: nn.Module, optimizer: Optimizer | None, **options: Any) -> Residence:
    """A model that a Trainer has attached before brings its weights along."""
    previous, progress = residence_of(model), Progress()
    attach_once = functools.cache(
        lambda: attach(model, optimizer, stateful={KEY: progress}, **options)
    )
    with previous.job._handing_over() if previous else contextlib.nullcontext():
        # Rank 0's values count, as under DDP and DeepSpeed.
        on_first_rank(lambda: attach_once().name)
        job = attach_once()
    if previous is not None and previous.optimizer is None:
        previous.delete()
    residence = Residence(job, optimizer, options.get("dtype"), progress, Saver(job))
    vars(job)["_residence"] = residence
    return residence


def move_in_to_evaluate(model: nn.Module, **options: Any) -> Residence:
    name = f"{run_name()}-evaluation-{next(_evaluations)}"

    def delete_what_an_earlier_attempt_left() -> None:
        if _native.read_job_state(cluster_address(), name) is not None:
            _native.delete_job(cluster_address(), name)

    on_first_rank(delete_what_an_earlier_attempt_left)
    return move_in(model, None, name=name, **options)

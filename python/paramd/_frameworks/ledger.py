"""Keeps track of the jobs that this process has used, and deletes those that hold no work."""

from __future__ import annotations

import contextlib
import gc
import itertools
import logging
import weakref

from paramd import _native
from paramd._frameworks.names import is_needed_snapshot, loop_name, reading_name
from paramd._frameworks.ranks import barrier, on_first_rank
from paramd._job import Job
from paramd._native import Error

_logger = logging.getLogger("paramd")

_readers = itertools.count()
_loops = itertools.count()
# The jobs that this process has attached. None marks a job that needs no further attention.
_jobs: dict[str, weakref.ref[Job] | None] = {}
_trials: set[str] = set()  # A hyperparameter search drops these jobs' models on purpose.


def note_attached(job: Job) -> None:
    _jobs[job.name] = weakref.ref(job)


def account_for(job: str) -> None:
    _jobs.setdefault(job, None)


def is_accounted_for(job: str) -> bool:
    """Returns False for an earlier launch's job that this process has done nothing about."""
    return job in _jobs


def mark_as_trial(job: str) -> None:
    _trials.add(job)


def claim_reading_name(address: str, name: str | None) -> str:
    """Agrees on a read-only job's name, and deletes what an earlier launch left under it."""
    own_name = name or reading_name(next(_readers))

    def claim() -> str:
        if own_name in _native.job_names(address):
            _native.delete_job(address, own_name)
        return own_name

    return on_first_rank(claim)


def claim_loop_name(address: str) -> str:
    """Agrees on a name for a loop's job, passing over jobs that an earlier launch has trained."""
    candidates = itertools.chain([loop_name(next(_loops))], map(loop_name, _loops))
    return on_first_rank(lambda: next(x for x in candidates if make_name_free(address, x)))


def make_name_free(address: str, name: str) -> bool:
    """Deletes the job of that name unless it holds work, and says whether the name is free."""
    if name not in _native.job_names(address):
        return True
    if step_reached(address, name) != 0 or has_needed_snapshots(address, name):
        return False
    _native.delete_job(address, name)
    return True


def step_reached(address: str, job: str) -> int | None:
    """Returns 0 if the job has taken no step of its own, and None if it is offline."""
    try:
        state = _native.read_job_state(address, job)
    except Error:
        return None
    return state.step if state is not None and state.step > state.first_step else 0


def step_to_catch_up(address: str, job: str) -> int | None:
    """Returns the step at which a job resumed from this job's checkpoint makes it redundant.

    Only a loop of an earlier launch becomes redundant. For other jobs, the result is None.
    """
    if not job.startswith(loop_name("")) or _jobs.get(job) is not None:
        return None
    step = step_reached(address, job)
    return step if step and not has_needed_snapshots(address, job) else None


def has_needed_snapshots(address: str, job: str) -> bool:
    return any(map(is_needed_snapshot, _native.snapshot_names(address, job, with_automatic=False)))


def delete_closed(address: str, job: str) -> None:
    """Every rank must call this, after it has closed the job."""
    _jobs[job] = None
    barrier()
    on_first_rank(lambda: delete_unneeded(address, job))


def delete_unneeded(address: str, job: str) -> None:
    try:
        _native.delete_job(address, job)
    except Error as error:
        _logger.warning("a job that this script no longer needs stays: %s", error)


def delete_abandoned_jobs(address: str) -> None:
    """Deletes dropped models' jobs, unless they hold work. Every rank must call this."""
    if _jobs:
        gc.collect()
    barrier()

    def delete() -> None:
        for name in [name for name, job in _jobs.items() if job is not None and job() is None]:
            with contextlib.suppress(Error):  # Another rank still has the model, or it is gone.
                has_steps = name not in _trials and step_reached(address, name) != 0
                if not has_steps and not has_needed_snapshots(address, name):
                    _native.delete_job(address, name)
                _jobs[name] = None

    on_first_rank(delete)

"""Ends a run that cannot go on from its job, in a way that keeps the job."""

from __future__ import annotations

from typing import NoReturn

from paramd import _notes
from paramd._native import Error

START_AFRESH = "To start afresh, choose another --job-name or $PARAMD_JOB_NAME"


def stop(reason: str) -> NoReturn:
    """`reason` says how to go on. paramd-run repeats it, and does not restart the workers."""
    _notes.forbid_restart(reason)
    raise Error(reason)

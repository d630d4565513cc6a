"""Ends a run that cannot go on from its job, in a way that keeps the job."""

from __future__ import annotations

import os
from typing import NoReturn

from paramd._io import notes
from paramd._native import Error

START_AFRESH = "To start afresh, choose another --job-name or $PARAMD_JOB_NAME"
RESUME_ELSEWHERE = "The job is kept. To go on, resume from a checkpoint under another --job-name"


def is_restart() -> bool:
    """Whether the launcher restarted the script. A user who runs it again may have changed it."""
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


def stop(reason: str) -> NoReturn:
    """Raises, and keeps paramd-run from restarting the workers. `reason` says how to go on."""
    notes.forbid_restart(reason)
    raise Error(reason)

"""Notes from a worker to the paramd-run that started it. Without a launcher, none is sent.

A note is one line of JSON in a file that all workers of a node append to. _run/inbox.py reads it.
"""

from __future__ import annotations

import contextlib
import json
import os

VARIABLE = "PARAMD_RUN_NOTES"


def has_launcher() -> bool:
    return VARIABLE in os.environ


def attached(job: str, step: int) -> None:
    _send("attached", job=job, step=step)


def saved(job: str, step: int) -> None:
    """The job's weights of that step are in the user's files, so the run need not keep the job."""
    _send("saved", job=job, step=step)


def own_snapshot(job: str, name: str) -> None:
    """An adapter took this snapshot, not the user, so the run need not keep its folder for it."""
    _send("own_snapshot", job=job, name=name)


def forbid_restart(reason: str | None) -> None:
    """If the workers fail from now on, the run stops and keeps its jobs. None lifts this.

    The launcher prints `reason`, which should say how to go on.
    """
    _send("forbid_restart", reason=reason)


def wrapped_in_ddp() -> None:
    _send("wrapped_in_ddp")


def _send(kind: str, **fields: object) -> None:
    if not has_launcher():
        return
    # A full disk must not end the training. Without a note, the launcher keeps the job.
    with contextlib.suppress(OSError), open(os.environ[VARIABLE], "ab", buffering=0) as file:
        file.write(json.dumps({"kind": kind, **fields}).encode() + b"\n")

"""Notes from a worker to the paramd-run that started it. Without a launcher, none is sent.

A note is one line of JSON in a file that all workers of a node append to. An Inbox reads it.
"""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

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


class Inbox:
    """The launcher's end. The attributes hold what the notes said at the last `read`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()
        self._offset = 0
        self.ever_attached: set[str] = set()
        self.saved: set[tuple[str, int]] = set()  # Each is a job and a step.
        self.own_snapshots: set[tuple[str, str]] = set()  # Adapters took these (job, name).
        # These three describe only the present launch.
        self.attached: dict[str, int] = {}  # The step at which each job was first seen.
        self.obstacle: str | None = None  # Why a restart would not go on where the run was.
        self.uses_ddp = False

    def begin_launch(self) -> None:
        self.read()
        self.attached, self.obstacle, self.uses_ddp = {}, None, False

    def read(self) -> None:
        with self.path.open("rb") as file:
            file.seek(self._offset)
            text = file.read()
        whole = text[: text.rfind(b"\n") + 1]
        self._offset += len(whole)
        for line in whole.splitlines():
            try:
                note = json.loads(line)
            except ValueError:
                continue  # A full disk has cut it short.
            match note["kind"]:
                case "attached":
                    self.ever_attached.add(note["job"])
                    self.attached.setdefault(note["job"], note["step"])
                case "saved":
                    self.saved.add((note["job"], note["step"]))
                case "own_snapshot":
                    self.own_snapshots.add((note["job"], note["name"]))
                case "forbid_restart":
                    self.obstacle = note["reason"]
                case "wrapped_in_ddp":
                    self.uses_ddp = True

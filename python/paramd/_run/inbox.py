"""The launcher's end of the notes that its workers leave through paramd._io.notes."""

from __future__ import annotations

import json
from pathlib import Path


class Inbox:
    """The attributes hold what the notes said at the last `read`."""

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

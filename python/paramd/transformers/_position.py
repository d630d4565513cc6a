"""Which call of train() a job's last step belongs to, and where in that call it is."""

from __future__ import annotations

import dataclasses
import json
from typing import Any, NamedTuple

from paramd import _native
from paramd._step.trainer_state import saved_objects

KEY = "trainer"  # Of the job's `stateful` object.


class Call(NamedTuple):
    """How a call of train() began, and ended."""

    settings: str  # A digest.
    checkpoint: str | None = None
    digest: str | None = None  # Of the checkpoint.
    result: str | None = None  # The snapshot of the weights that it left to the next call.


@dataclasses.dataclass
class Position:
    """Of the step that is being taken. Snapshots store it, so a new field needs a default."""

    series: str  # Names the calls of train() that a run makes for one output folder.
    call: int
    token: str  # Random. It sets apart what one attempt at the call commits and saves.
    global_batch: int
    epoch: int = 0
    update: int = 0  # In the epoch.
    global_step: int = 0  # Steps before this one.
    max_steps: int = 0
    folder: str = ""
    series_number: int = -1  # How many other folders the script had trained for.
    timeless_series: str = ""  # The series, if the folder's name had no time in it.
    settings: dict[str, str] = dataclasses.field(default_factory=dict)  # See _settings.py.
    calls: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)  # In this job.

    @classmethod
    def of(cls, saved: dict[str, Any]) -> Position:
        """The settings are stored as JSON, which is quicker to commit than a dict."""
        return cls(**saved | {"settings": json.loads(saved.get("settings", "{}"))})

    @property
    def is_last_step(self) -> bool:
        return self.global_step + 1 == self.max_steps

    def call_numbered(self, number: int) -> Call | None:
        return Call(**self.calls[number]) if number in self.calls else None


def position_in(state: _native.JobState) -> Position | None:
    saved = saved_objects(state).get(KEY)
    return Position.of(saved["position"]) if saved else None

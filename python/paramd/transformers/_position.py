"""Which call of train() a job's last step belongs to, and where in that call it is."""

from __future__ import annotations

import dataclasses
import json
from typing import Any, NamedTuple

from paramd import _native
from paramd._step.trainer_state import saved_objects

KEY = "trainer"  # The key of the Trainer's object in the job's `stateful`.


class Call(NamedTuple):
    """How a call of train() began, and ended."""

    settings: str  # A digest of the call's settings.
    checkpoint: str | None = None
    digest: str | None = None  # A digest of the checkpoint's trainer state.
    result: str | None = None  # The snapshot of the weights that it left to the next call.


@dataclasses.dataclass
class Position:
    """Where the step under way lies. Snapshots store this, so a new field needs a default."""

    series: str  # Names the calls of train() that a run makes for one output folder.
    call: int
    token: str  # This random text marks what one launch commits and saves for the call.
    global_batch: int
    epoch: int = 0
    update: int = 0  # How many steps of the epoch came before this step.
    global_step: int = 0  # How many steps of the call came before this step.
    max_steps: int = 0
    folder: str = ""
    series_number: int = -1  # How many other folders the script had trained for.
    timeless_series: str = ""  # The series, if the folder's name had no time in it.
    settings: dict[str, str] = dataclasses.field(default_factory=dict)  # See _settings.py.
    # Each call that has trained in this job has a `Call` here, as a dict.
    calls: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)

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

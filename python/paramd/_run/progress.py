"""How far a cluster's jobs have come."""

from __future__ import annotations

import json
import time
from dataclasses import dataclass

from paramd._attach import reconnect_timeout_from_environment
from paramd._cluster import ask
from paramd._frameworks.names import is_loop_name
from paramd._run.messages import RunError, say

_ANSWER_SECONDS = 10
_PATIENCE_SECONDS = 60  # As long as a trainer waits for a coordinator by default.


@dataclass(frozen=True)
class Progress:
    epoch: int
    ready: bool
    steps: dict[str, int]  # By job. 0 for one that is still at the step that it was created at.

    def has_steps_beyond(self, earlier: Progress) -> bool:
        return any(step > earlier.steps.get(job, 0) for job, step in self.steps.items())

    def resumable(self) -> Progress:
        """Without the jobs whose steps a restart would only take again."""
        steps = {job: step for job, step in self.steps.items() if not is_loop_name(job)}
        return Progress(self.epoch, self.ready, steps)

    def lost_a_shard_since(self, earlier: Progress) -> bool:
        return earlier.ready and (not self.ready or self.epoch != earlier.epoch)


def read(address: str) -> Progress | None:
    """None if the cluster does not answer."""
    try:
        return _read(address)
    except RunError:
        return None


def wait_for_answer(address: str) -> Progress:
    try:
        deadline = time.monotonic() + (reconnect_timeout_from_environment() or _PATIENCE_SECONDS)
    except ValueError as error:
        raise RunError(str(error)) from None
    if (progress := read(address)) is not None:
        return progress
    say(f"waiting for the cluster at {address}")
    while True:
        try:
            return _read(address)
        except RunError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.5)


def _read(address: str) -> Progress:
    result = ask(address, _ANSWER_SECONDS, "status")
    if result.returncode != 0:
        raise RunError(result.stderr)
    status = json.loads(result.stdout)
    steps = {job["name"]: job["step"] if job["last"] else 0 for job in status["jobs"]}
    return Progress(status["epoch"], status["ready"], steps)

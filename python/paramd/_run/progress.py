"""How far a cluster's jobs have come."""

from __future__ import annotations

import json
import time
from dataclasses import dataclass
from typing import NamedTuple

from paramd._attach import reconnect_timeout_from_environment
from paramd._cluster import ask
from paramd._run.messages import RunError, say

ANSWER_SECONDS = 10
_NOT_IN_MEMORY = ("damaged", "loading", "offline", "unloaded")  # These are phases of a job.
_WAIT_SECONDS = 60  # A trainer waits as long for a coordinator by default.


class Stall(NamedTuple):
    """A trainer that the cluster has expelled as frozen or hung."""

    job: str
    label: str
    rank: int | None
    reason: str


@dataclass(frozen=True)
class Progress:
    epoch: int
    ready: bool
    steps: dict[str, int]  # A job that has taken no step since its creation counts as 0.
    shards: int
    stalls: frozenset[Stall] = frozenset()
    unknown: frozenset[str] = frozenset()  # These jobs are not loaded, so their steps are unknown.

    def has_steps_beyond(self, earlier: Progress) -> bool:
        return any(step > earlier.steps.get(job, 0) for job, step in self.steps.items())

    def lost_a_shard_since(self, earlier: Progress) -> bool:
        return earlier.ready and (not self.ready or self.epoch != earlier.epoch)


def read(address: str, seconds: float = ANSWER_SECONDS) -> Progress | None:
    """Returns None if the cluster does not answer."""
    try:
        return _read(address, seconds)
    except RunError:
        return None


def wait_for_answer(address: str) -> Progress:
    try:
        deadline = time.monotonic() + (reconnect_timeout_from_environment() or _WAIT_SECONDS)
    except ValueError as error:
        raise RunError(str(error)) from None
    if (progress := read(address)) is not None:
        return progress
    say(f"waiting for the cluster at {address}")
    while True:
        try:
            return _read(address, ANSWER_SECONDS)
        except RunError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.5)


def _read(address: str, seconds: float) -> Progress:
    result = ask(address, seconds, "status")
    if result.returncode != 0:
        raise RunError(result.stderr)
    status = json.loads(result.stdout)
    steps = {job["name"]: job["step"] if job["last"] else 0 for job in status["jobs"]}
    shards = sum(not shard["spare"] for shard in status["shards"])
    stalls = frozenset(
        Stall(job["name"], each["label"], each["rank"], each["reason"])
        for job in status["jobs"]
        for each in job["stalled"]
    )
    unknown = frozenset(
        job["name"]
        for job in status["jobs"]
        if not job["last"]
        and (job["phase"] in _NOT_IN_MEMORY or (not job["tensors"] and job["phase"] != "creating"))
    )
    return Progress(status["epoch"], status["ready"], steps, shards, stalls, unknown)

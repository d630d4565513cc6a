"""Reads the output of `paramctl --json status`."""

from __future__ import annotations

import time
from typing import Any

Status = dict[str, Any]


def member_count(status: Status) -> int:
    """How many shards the cluster has, without its spares."""
    return sum(not shard["spare"] for shard in status["shards"])


def all_joined(status: Status, shards: int) -> bool:
    return {shard["index"] for shard in status["shards"] if shard["up"]} >= set(range(shards))


def shards_needed_to_save(status: Status) -> list[int]:
    """The shards that are away, if some job has steps that no snapshot holds."""
    if all(job["step"] <= (job["head_info"] or {"step": 0})["step"] for job in status["jobs"]):
        return []
    return [each["index"] for each in status["shards"] if not each["up"] and not each["spare"]]


def new_snapshot_error(before: Status, after: Status) -> str | None:
    failures = {job["name"]: job["totals"]["failed_snapshots"] for job in before["jobs"]}
    for job in after["jobs"]:
        has_failed = job["totals"]["failed_snapshots"] > failures.get(job["name"], 0)
        if has_failed and job["snapshot_error"]:
            return f"job {job['name']!r} could not be saved: {job['snapshot_error']}"
    return None


class StallTimer:
    """Tells a cluster that is loading or saving from one that is stuck."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._latest: list[object] = []

    def has_stalled(self, status: Status | None) -> bool:
        if status is not None:
            latest: list[object] = [
                (job["name"], each) for job in status["jobs"] for each in job["progress"]
            ]
            if latest and latest != self._latest:
                self._latest = latest
                self._deadline = time.monotonic() + self._timeout
        return time.monotonic() > self._deadline

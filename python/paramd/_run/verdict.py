"""Whether a failed attempt is worth another."""

from __future__ import annotations

import signal
from typing import NamedTuple

from paramd._run.progress import Progress

_SIGNAL_STATUS = 128  # Plus the signal's number, as shells have it.


class Fault(NamedTuple):
    description: str
    status: int
    is_accident: bool  # As opposed to the script's own doing.
    time: float = 0

    @staticmethod
    def of_worker(rank: int, code: int, time: float, log: str = "") -> Fault:
        """`code` is negative for a signal. A wrapper script passes one on as 128 and more."""
        where = f" (see {log})" if log else ""
        if code < 0:
            text = f"rank {rank} was killed by {signal_name(-code)}{where}"
            return Fault(text, status_of_signal(-code), True, time)
        is_signal = _SIGNAL_STATUS < code < _SIGNAL_STATUS + 32
        return Fault(f"rank {rank} exited with status {code}{where}", code, is_signal, time)

    @staticmethod
    def of_node(node: int, event: str) -> Fault:
        return Fault(f"node {node} {event}", 1, True)


class Verdict(NamedTuple):
    restart: bool
    message: str
    status: int


def judge(
    faults: list[Fault], before: Progress, after: Progress | None, restarts: int, max_restarts: int
) -> Verdict:
    # One rank's end makes the others raise and exit with 1, so that is the least likely cause.
    cause = min(faults, key=lambda fault: (not fault.is_accident, fault.status == 1, fault.time))
    text = cause.description
    lost_a_shard = after is None or after.lost_a_shard_since(before)
    if lost_a_shard:
        text += " after the cluster lost a shard"
    if restarts >= max_restarts:
        spent = f", and --max-restarts {max_restarts} allows no more" if restarts else ""
        return Verdict(False, text + spent, cause.status)
    if cause.is_accident or lost_a_shard or (after and after.resumable().has_steps_beyond(before)):
        text += f"; restarting the workers ({restarts + 1} of {max_restarts})"
        return Verdict(True, text, cause.status)
    if after and after.has_steps_beyond(before):
        text += ", and is not restarted, since its loop could not go on from the last step"
        return Verdict(False, text, cause.status)
    return Verdict(False, f"{text} without a new step, so it is not restarted", cause.status)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def status_of_signal(number: int) -> int:
    return _SIGNAL_STATUS + number

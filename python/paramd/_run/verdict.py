"""Whether a failed launch is worth another."""

from __future__ import annotations

import signal
from typing import NamedTuple

from paramd._run.progress import Progress

_SIGNAL_STATUS = 128  # Shells add the signal's number to this.


class Fault(NamedTuple):
    description: str
    status: int
    is_accident: bool  # It is false if the script failed by itself.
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
    spent: int = 0  # How much of the budget is spent, this restart included.
    is_forbidden: bool = False  # The same command would not go on where the run was.


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.spent = 0
        self._records: dict[str, int] = {}  # The highest step of each job at any launch's start.
        self._last_exit: tuple[int, int] | None = None

    def begin_launch(self, before: Progress) -> None:
        for job, step in before.steps.items():
            self._records[job] = max(step, self._records.get(job, 0))

    def refill_for(self, before: Progress, after: Progress, own_status: int | None) -> None:
        """Refills the budget if the launch took the run further than it had ever been.

        `own_status` is the script's exit status if it failed by itself. One that fails alike after
        equally many steps, wherever it starts, would otherwise be restarted for ever.
        """
        taken = sum(max(0, step - before.steps.get(job, 0)) for job, step in after.steps.items())
        this_exit = None if own_status is None else (own_status, taken)
        repeats_itself = this_exit is not None and this_exit == self._last_exit
        self._last_exit = this_exit
        # A job that is new may only be repeating the steps of the one that it replaces.
        highest = max(self._records.values(), default=0)
        is_further = any(
            step > self._records.get(job, highest) for job, step in after.steps.items()
        )
        if is_further and not repeats_itself:
            self.spent = 0


def judge(
    faults: list[Fault],
    obstacle: str | None,
    before: Progress,
    after: Progress | None,
    budget: Budget,
) -> Verdict:
    """`obstacle` says why a restart would not go on where the run was, if it would not."""
    # One rank's end makes the others raise and exit with 1, so that is the least likely cause.
    cause = min(faults, key=lambda fault: (not fault.is_accident, fault.status == 1, fault.time))
    text, status = cause.description, cause.status
    if obstacle is not None:
        return Verdict(False, f"{text}, and is not restarted: {obstacle}", status, 0, True)
    if after is not None:
        budget.refill_for(before, after, None if cause.is_accident else status)
        if after.shards != before.shards and not cause.is_accident:
            text += " after the cluster was resized; restarting the workers"
            return Verdict(True, text, status, budget.spent)
    lost_a_shard = after is None or after.lost_a_shard_since(before)
    if lost_a_shard:
        text += " after the cluster lost a shard"
    if budget.spent >= budget.limit:
        spent = f", and --max-restarts {budget.limit} allows no more" if budget.spent else ""
        return Verdict(False, text + spent, status)
    if cause.is_accident or lost_a_shard or (after and after.has_steps_beyond(before)):
        text += f"; restarting the workers ({budget.spent + 1} of {budget.limit})"
        return Verdict(True, text, status, budget.spent + 1)
    return Verdict(False, f"{text} without a new step, so it is not restarted", status)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def status_of_signal(number: int) -> int:
    return _SIGNAL_STATUS + number

"""How much of --max-restarts a run has spent since it last made progress."""

from __future__ import annotations

from paramd._run.progress import Progress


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

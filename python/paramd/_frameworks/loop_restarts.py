"""Keeps a restarted loop from beginning again at step 0.

A loop's counters and its place in the data are the script's own, so only the script can bring them
back, from a checkpoint. One that loads none would silently throw away the earlier launch's steps.
"""

from __future__ import annotations

import shlex

from paramd import _native
from paramd._frameworks.ledger import account_for, is_accounted_for, step_reached
from paramd._frameworks.names import loop_name
from paramd._frameworks.ranks import on_first_rank
from paramd._frameworks.stopping import START_AFRESH, stop


class EarlierLaunches:
    """The loop jobs that earlier launches of this run have trained. Every rank must create it."""

    def __init__(self, address: str) -> None:
        prefix = loop_name("")

        def find() -> dict[str, int | None]:
            names = (x for x in _native.job_names(address) if x.startswith(prefix))
            steps = {x: step_reached(address, x) for x in names if not is_accounted_for(x)}
            return {name: step for name, step in steps.items() if step != 0}

        self._steps = on_first_rank(find)

    def note_checkpoint(self) -> None:
        """Says that the script has loaded a checkpoint, and so knows where to go on."""
        for name in self._steps:
            account_for(name)

    def check(self, remedy: str) -> None:
        """Stops the run if a step would begin again. `remedy` says how to load a checkpoint."""
        if passed_over := [name for name in self._steps if not is_accounted_for(name)]:
            name = max(passed_over, key=lambda each: self._steps[each] or 0)
            step = f"step {self._steps[name]}" if self._steps[name] else "an unknown step"
            stop(
                f"an earlier launch took job '{name}' to {step}, but the script "
                f"has loaded no checkpoint, and would begin again at step 0. To go on, {remedy}. "
                f"The job is kept, and `paramctl export {shlex.quote(name)} DIR` saves its "
                f"weights. {START_AFRESH}"
            )

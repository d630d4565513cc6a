"""Where a trainer's step went, as the client has measured it."""

from __future__ import annotations

from typing import NamedTuple


class Timing(NamedTuple):
    """The seconds of one step, or of an elastic trainer's slot. They add up to all of it."""

    computing: float  # All that is not listed below, including loading data and evaluating.
    waiting_for_weights: float
    sending_gradients: float
    waiting_for_others: float
    updating: float
    advice: str  # What to change if the latest steps have spent much time waiting, or else empty.

    def __str__(self) -> str:
        parts = (
            f"{name.replace('_', ' ')} {1000 * seconds:.1f} ms"
            for name, seconds in self._asdict().items()
            if name != "advice"
        )
        return ", ".join(parts) + (f"; {self.advice}" if self.advice else "")

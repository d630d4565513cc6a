"""The parameter groups of all of a job's optimizers, as the job numbers them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer


class Groups:
    """A group that an optimizer gains comes after all those from before, of any optimizer."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = list(optimizers)
        self._places: list[tuple[Optimizer, int]] = []

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [optimizer.param_groups[place] for optimizer, place in self.places()]

    def places(self) -> list[tuple[Optimizer, int]]:
        """Returns each group's optimizer, and its number there."""
        for optimizer in self.optimizers:
            known = sum(owner is optimizer for owner, _ in self._places)
            self._places += [(optimizer, n) for n in range(known, len(optimizer.param_groups))]
        return [(owner, n) for owner, n in self._places if n < len(owner.param_groups)]

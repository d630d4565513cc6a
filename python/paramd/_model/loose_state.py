"""What an optimizer's step changes outside the state of any one parameter.

Prodigy keeps its step size in its groups, for instance, and others count steps in an attribute.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_Values = dict[tuple[str, str], Any]  # By the name of a dict, and the key in it.
_ABSENT = object()


class LooseState:
    """Only numbers and small tensors count, and only once a step has changed them."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._initial: _Values = {}  # What each value that has changed was at first.
        self._latest: _Values = {}  # What the last step here left, or the last load brought.
        self._entries: list[dict[Any, Any]] = [{} for _ in optimizers]

    def keep_entries(self) -> None:
        """Keeps the entries of each `state` that belong to no parameter, for `give_entries`."""
        self._entries = [
            {key: value for key, value in each.state.items() if isinstance(key, str)}
            for each in self._optimizers
        ]

    def give_entries(self) -> None:
        for optimizer, entries in zip(self._optimizers, self._entries, strict=True):
            state: dict[Any, Any] = optimizer.state
            state.update(entries)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before = self._read()
        try:
            yield
        finally:
            after = self._read()
            for place, value in after.items():
                if not _same(before.get(place, _ABSENT), value):
                    self._initial.setdefault(place, before.get(place, _ABSENT))
            self._latest = {place: after[place] for place in self._initial if place in after}

    def save(self) -> _Values:
        return self._latest

    def follow(self, committed: _Values) -> None:
        """Takes the job's values if they are not this process's, as after a restart or an abort."""
        dicts = self._dicts()
        for place in committed.keys() | self._latest.keys():
            name, key = place
            wanted = committed.get(place, self._initial.get(place, _ABSENT))
            if name not in dicts or _same(self._latest.get(place, _ABSENT), wanted):
                continue
            self._initial.setdefault(place, dicts[name].get(key, _ABSENT))
            if wanted is _ABSENT:
                dicts[name].pop(key, None)
            else:
                dicts[name][key] = copy.deepcopy(wanted)
        self._latest = dict(committed)

    def _dicts(self) -> dict[str, dict[Any, Any]]:
        dicts: dict[str, dict[Any, Any]] = {}
        for number, each in enumerate(self._optimizers):
            dicts |= {f"{number}": vars(each), f"{number}.state": each.state}
            dicts |= {f"{number}.{n}": group for n, group in enumerate(each.param_groups)}
        return dicts

    def _read(self) -> _Values:
        return {
            (name, key): copy.deepcopy(value)
            for name, values in self._dicts().items()
            for key, value in values.items()
            if isinstance(key, str) and _is_small(value)
        }


def _is_small(value: object) -> bool:
    if type(value) is Tensor:
        return value.numel() <= 1 << 16
    return isinstance(value, int | float)


def _same(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first.cpu(), second.cpu())
    return type(first) is type(second) and first == second

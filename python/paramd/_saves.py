"""Notices when a script under paramd-run saves a model, so that its job may go with the run.

A job counts as saved at a step once torch.save or safetensors has written, during that step, a
tensor like each one that it trains: of that size, and with a word of the model's names at the end
of its own. Whole names cannot be compared, since libraries change them on the way to a file.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paramd import _native, _notes
from paramd._layout import Entry, Layout


class _Contents:
    """What a save of those parameters has in it."""

    def __init__(self, entries: list[Entry]) -> None:
        self.elements = sum(entry.parameter.numel() for entry in entries)
        self._by_size: Counter[int] = Counter()  # How many elements may come in tensors of a size.
        for entry in entries:
            shape, size = entry.parameter.shape, entry.parameter.numel()
            # Transformers saves stacked experts one by one, and their two fused matrices apart.
            parts = (1, shape[0], 2 * shape[0]) if len(shape) == 3 and size else (1,)
            self._by_size.update({size // count: size for count in parts})

    def are_among(self, written: Counter[int]) -> bool:
        return 0 < self.elements <= (written & self._by_size).total()


class _Tally:
    """How much of one job's model has been written since its last step."""

    def __init__(self, job: str, native: _native.Job, layout: Layout) -> None:
        self._job = job
        self._native: _native.Job | None = native
        self._words = {word for entry in layout.entries for word in entry.name.split(".")}
        self._trained = _Contents([entry for entry in layout.entries if entry.group is not None])
        # Once PEFT has merged an adapter, it is in the layers that it had wrapped.
        self._merged = _Contents([each for each in layout.entries if ".base_layer." in each.name])
        self._step = native.step
        self._written: Counter[int] = Counter()  # Elements, by the size of their tensor.
        # A script may drop its model, and save a copy of the weights afterwards.
        weakref.finalize(layout, self._let_go).atexit = False

    def add(self, tensors: list[tuple[str, int]]) -> None:
        self._follow_step()
        for word, size in tensors:
            if word in self._words:
                self._written[size] += size
        if self._trained.are_among(self._written) or self._merged.are_among(self._written):
            _notes.saved(self._job, self._step)
            self._written.clear()
            if self._native is None:
                _tallies.pop(self._job, None)

    def _follow_step(self) -> None:
        if self._native is not None and (step := self._native.step) != self._step:
            self._step, self._written = step, Counter()

    def _let_go(self) -> None:
        self._follow_step()
        self._native = None


_tallies: dict[str, _Tally] = {}  # By job.


def watch(job: str, native: _native.Job, layout: Layout) -> None:
    """Call it for every job that this process attaches."""
    if _notes.has_launcher():
        _notes.attached(job, native.step)
        if any(entry.group is not None for entry in layout.entries):
            _tallies[job] = _Tally(job, native, layout)


def install_in_torch() -> None:
    torch.save = torch.serialization.save = _counting(torch.save, "obj")


def install_in_safetensors() -> None:
    module: Any = sys.modules["safetensors.torch"]
    module.save_file = _counting(module.save_file, "tensors")


def _counting(save: Callable[..., Any], first_parameter: str) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_and_count(*args: Any, **kwargs: Any) -> Any:
        result = save(*args, **kwargs)
        if _tallies:
            tensors = list(_tensors_in(args[0] if args else kwargs[first_parameter], set()))
            for tally in list(_tallies.values()):
                tally.add(tensors)
        return result

    return save_and_count


def _tensors_in(value: object, seen: set[int]) -> Iterator[tuple[str, int]]:
    """The last word of each named tensor's name, and its size."""
    if not isinstance(value, nn.Module | Mapping | list | tuple) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, nn.Module):
        value = dict(value.named_parameters())
    for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        if isinstance(item, Tensor) and isinstance(name, str):
            yield name.rpartition(".")[2], item.numel()
        else:
            yield from _tensors_in(item, seen)

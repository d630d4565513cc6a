"""Notices when a script under paramd-run saves a model, so that its job may go with the run.

A job counts as saved at a step once torch.save or safetensors has written, during that step, as
many elements as the job trains, under names like those of its parameters. Whole names and shapes
cannot be compared, since libraries rename, split and merge tensors on their way to a file.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paramd import _native, _notes
from paramd._layout import Layout


class _Tally:
    """How much of one job's model has been written since its last step."""

    def __init__(self, job: str, native: _native.Job, layout: Layout) -> None:
        self._job = job
        self._native: _native.Job | None = native
        self._words = {word for entry in layout.entries for word in entry.name.split(".")}
        trained = (entry.parameter for entry in layout.entries if entry.group is not None)
        self.trained_elements = sum(parameter.numel() for parameter in trained)
        self._step = native.step
        self._written = 0
        # A script may drop its model, and save a copy of the weights afterwards.
        weakref.finalize(layout, self._let_go).atexit = False

    def add(self, tensors: list[tuple[str, int]]) -> None:
        self._follow_step()
        self._written += sum(size for word, size in tensors if word in self._words)
        if self._written >= self.trained_elements:
            _notes.saved(self._job, self._step)
            self._written = 0
            if self._native is None:
                _tallies.pop(self._job, None)

    def _follow_step(self) -> None:
        if self._native is not None and (step := self._native.step) != self._step:
            self._step, self._written = step, 0

    def _let_go(self) -> None:
        self._follow_step()
        self._native = None


_tallies: dict[str, _Tally] = {}  # By job.


def watch(job: str, native: _native.Job, layout: Layout) -> None:
    """Call it for every job that this process attaches."""
    if _notes.has_launcher():
        _notes.attached(job, native.step)
        if (tally := _Tally(job, native, layout)).trained_elements:
            _tallies[job] = tally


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

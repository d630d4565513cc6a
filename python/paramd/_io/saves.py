"""Notices when a script under paramd-run saves a model, so that its job may go with the run.

A job counts as saved at a step once files written during that step have a tensor of the size of
each one that it trains, and the very values of one of them, the probe. The probe tells the model
from a twin, a teacher or an average. Names are of little use, since libraries change them.
"""

from __future__ import annotations

import os
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paramd import _native
from paramd._io import notes
from paramd._model.layout import Entry, Layout
from paramd._model.weights import weight_of
from paramd._native import Error, StepAborted


class _Contents:
    """The sizes of the tensors that a save of some parameters must contain."""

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
        self.job = job
        self.model = weakref.ref(layout.model)
        # The jobs that the model was in before, with their last steps. They are saved with it.
        self.earlier: list[tuple[str, int]] = []
        self._native: _native.Job | None = native
        self._layout = weakref.ref(layout)
        self._words = {word for entry in layout.entries for word in entry.name.split(".")}
        trained = {n: each for n, each in enumerate(layout.entries) if each.group is not None}
        self._trained = _Contents(list(trained.values()))
        # Once PEFT has merged an adapter, it is in the layers that it had wrapped.
        self._merged = _Contents([each for each in layout.entries if ".base_layer." in each.name])
        # Other libraries add an adapter to the frozen weights in place, and save those.
        self._frozen = _Contents([each for each in layout.entries if each.group is None])
        # The probe is the smallest matrix, since vectors often start alike in all models.
        shapes = {index: entry.parameter.shape for index, entry in trained.items()}
        self._probe_index = min(shapes, key=lambda n: (len(shapes[n]) != 2, shapes[n].numel()))
        self._probe_size = shapes[self._probe_index].numel()
        self._step = native.step
        self._begin_step()
        # A script may drop its model, and save a copy of the weights afterwards.
        weakref.finalize(layout, self._let_go).atexit = False

    def _begin_step(self) -> None:
        self._written: Counter[int] = Counter()  # Counts elements by their tensor's size.
        self._probe: Tensor | None = None
        self._has_written_probe = self._has_written_merge = False
        self._is_saved = False

    def step(self) -> int:
        if self._native is not None and (step := self._native.step) != self._step:
            self._step = step
            self._begin_step()
        return self._step

    def awaits_merged_save(self) -> bool:
        layout = self._layout()
        return layout is not None and layout.model is not self.model() and not self._is_saved

    def read_probe(self) -> None:
        """Reads the probe from the shards. If that fails, a reading from this step stands."""
        self.step()
        native, layout = self._native, self._layout()
        if native is None or layout is None:
            return
        index = self._probe_index
        weight = weight_of(layout.entries[index].parameter)
        if weight is None or (weights := weight.weights).native is not native or weights.closed:
            return  # The job is closed, or the model has moved to another.
        try:
            self._probe = weights.while_held(lambda: weights.read_whole({index: "weight"}))[index]
        except StepAborted:
            raise  # A rollback is reported only once, so the script must see it.
        except Error:
            return

    def _merged_in_place(self) -> Tensor | None:
        """Returns one of the frozen weights that the script has changed since the last step."""
        layout = self._layout()
        if layout is None or not (weight := weight_of(layout.entries[self._probe_index].parameter)):
            return None
        copies = weight.weights.writes.copies
        return next((x.cpu() for n, x in copies.items() if layout.entries[n].group is None), None)

    def add(self, tensors: list[tuple[str, Tensor]], may_be_merged: bool) -> None:
        step = self.step()
        alike = [tensor for word, tensor in tensors if word in self._words]
        for tensor in alike:
            self._written[tensor.numel()] += tensor.numel()
        if candidates := [each for each in alike if each.numel() == self._probe_size]:
            self.read_probe()
            if (probe := self._probe) is not None:
                self._has_written_probe |= any(_equals_probe(each, probe) for each in candidates)
        if (merge := self._merged_in_place()) is not None:
            candidates = [each for each in alike if each.numel() == merge.numel()]
            self._has_written_merge |= any(_equals_probe(each, merge) for each in candidates)
        is_whole = self._has_written_probe and self._trained.are_among(self._written)
        is_whole |= self._has_written_merge and self._frozen.are_among(self._written)
        if is_whole or (may_be_merged and self._merged.are_among(self._written)):
            for job, its_step in [*self.earlier, (self.job, step)]:
                notes.saved(job, its_step)
            self._begin_step()
            self.earlier, self._is_saved = [], True

    def is_over(self) -> bool:
        """Whether no later save could count."""
        return self._native is None and self._probe is None

    def _let_go(self) -> None:
        self.step()
        self._native = None


def _equals_probe(saved: Tensor, probe: Tensor) -> bool:
    """Compares in both dtypes, since a save may hold the masters or rounded weights."""
    if saved.is_meta or saved.layout is not torch.strided or not saved.is_floating_point():
        return False
    saved = saved.detach().cpu().reshape(probe.shape)
    return saved.to(probe.dtype).equal(probe) or probe.to(saved.dtype).equal(saved)


_tallies: dict[str, _Tally] = {}  # By job.


def watch(job: str, native: _native.Job, layout: Layout) -> None:
    """Call it for every job that this process attaches."""
    if not notes.has_launcher():
        return
    notes.attached(job, native.step)
    if any(entry.group is not None for entry in layout.entries):
        tally = _Tally(job, native, layout)
        for other in list(_tallies.values()):
            if other.model() is layout.model:
                tally.earlier += [*other.earlier, (other.job, other.step())]
                del _tallies[other.job]
        _tallies[job] = tally


def expect_save(job: str) -> None:
    """Call it when the script takes a copy of the weights, which it may save after closing."""
    if job in _tallies:
        _tallies[job].read_probe()


def count(contents: object, target: object) -> None:
    """Call it after the script has written `contents` to `target`, a path or a stream."""
    if not _tallies or not _is_file(target):
        return
    tensors = list(_tensors_in(contents, set()))
    tallies = list(_tallies.values())
    # A merged model has no probe, so it counts only if no other could be meant.
    merged = [tally for tally in tallies if tally.awaits_merged_save()]
    for tally in tallies:
        tally.add(tensors, may_be_merged=merged == [tally])
        if tally.is_over():
            _tallies.pop(tally.job, None)


def _is_file(target: Any) -> bool:
    try:
        return isinstance(target, str | os.PathLike) or os.path.isfile(target.fileno())
    except (AttributeError, OSError):
        return False


def _tensors_in(value: object, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    """Yields each named tensor with the last word of its name."""
    if not isinstance(value, nn.Module | Mapping | list | tuple) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, nn.Module):
        value = dict(value.named_parameters())
    for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        if isinstance(item, Tensor) and isinstance(name, str):
            yield name.rpartition(".")[2], item
        else:
            yield from _tensors_in(item, seen)

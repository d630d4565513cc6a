"""Checkpoints of DeepSpeed's ZeRO, stages 1 to 3.

Each rank saves one flat vector for each group of parameters (in stage 3, each sub-group), and its
moments in the same layout. Stage 3 gives every rank an equal slice of each parameter. The lower
stages lay a group's parameters end to end, and cut the whole into one slice for each rank.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from paramd._io.checkpoint import Checkpoint, SavedTensor
from paramd._io.origin import Origin
from paramd._io.zero_archive import StandIn, StoredTensor
from paramd._io.zero_files import File, Files, blaming, is_checkpoint
from paramd._model.layout import Layout
from paramd._model.optimizers import Optimizers
from paramd._model.shard_optimizer import MOMENTS
from paramd._native import Error

if TYPE_CHECKING:
    from paramd._native import _Optimizer, _Part

__all__ = ["Progress", "fill", "is_checkpoint", "progress", "read"]

_Shape = tuple[int, ...]
# These optimizers' states have the same keys as Adam's, so only a setting tells them apart.
_LOOKALIKES = {"max_coeff": "LAMB", "use_muon": "Muon"}


@dataclasses.dataclass(frozen=True)
class Progress:
    global_steps: int  # This counts skipped steps too.
    skipped_steps: int
    lr_scheduler: dict[str, Any] | None  # Its state_dict(), or None if DeepSpeed did not step it.
    rates: list[float]  # The learning rate of each parameter group.
    loss_scaler: dict[str, Any] | None  # Its attributes, such as "cur_scale" and "dynamic".


def progress(path: Path) -> Progress:
    """Reads how far the run had come, without reading weights or moments."""
    files = Files(path)
    with blaming(files.optimizer.path):
        groups = _base_state(files.optimizer)["param_groups"]
        rates = [float(_number(group["lr"])) for group in groups]
        scaler = files.optimizer.content.get("loss_scaler")
        attributes = None if scaler is None else _plain(scaler.state)
    model = files.model.content
    with blaming(files.model.path):
        steps, skipped = int(model["global_steps"]), int(model["skipped_steps"])
        return Progress(steps, skipped, _plain(model.get("lr_scheduler")), rates, attributes)


def fill(origin: Origin, path: Path, layout: Layout, optimizer: Optimizers | None) -> None:
    own = dict(layout.model.named_parameters())
    read(path, optimizer.kind if optimizer else None, own).fill(origin, layout, optimizer)


def read(path: Path, kind: _Optimizer | None, parameters: Container[str] = ()) -> Checkpoint:
    """Checks every file's structure, but reads no weight or moment yet. `parameters` has the names
    of the model's, if there is a model."""
    files = Files(path)
    with blaming(files.folder):
        model = files.model.content
        tensors = list(_trained(files, kind))
        frozen = list(_frozen_slices(files) if files.is_stage_3 else _frozen_whole(files, tensors))
        _add_aliases(tensors + frozen, dict(model.get("shared_params") or {}))
        buffers = {
            key: stored.read
            for key, stored in model["module"].items()
            if isinstance(stored, StoredTensor)
        }
        # Stage 1 never lists frozen parameters, so there an omission shows only by their absence.
        has_frozen = any(name in parameters for saved in frozen for name in saved.names)
        omits_frozen = model.get("frozen_param_shapes") is None and not has_frozen
        step = int(model["global_steps"])
    if step < 0:
        raise Error(f"{files.model.path} is damaged: its step is {step}")
    return Checkpoint(files.folder, step, tensors + frozen, buffers, omits_frozen)


class _Vector:
    """The ranks' slices of one flat vector, which holds `size` elements before its last padding.

    In stage 3, `size` and offsets count within one rank's slice.
    """

    def __init__(
        self, files: Sequence[File], slices: Sequence[Any], what: str, size: int, is_stage_3: bool
    ) -> None:
        for file, stored in zip(files, slices, strict=True):
            if not (isinstance(stored, StoredTensor) and stored.is_flat):
                raise Error(f"{file.path} has no flat tensor for {what}")
            if stored.dtype != slices[0].dtype or (is_stage_3 and stored.count != size):
                raise Error(
                    f"{file.path} has {stored.count} elements of {stored.dtype} for {what}, not "
                    f"{size} of {slices[0].dtype}"
                )
        self.dtype: torch.dtype = slices[0].dtype
        self._slices: Sequence[StoredTensor] = slices
        self._is_stage_3 = is_stage_3
        self._starts = [0, *itertools.accumulate(stored.count for stored in slices)]
        if not is_stage_3:
            # Slices are of equal and even length, and may have lost the padding at the end.
            length = 2 * math.ceil(size / (2 * len(slices)))
            for rank, (file, stored) in enumerate(zip(files, slices, strict=True)):
                needed = min(length, max(0, size - rank * length))
                if not needed <= stored.count <= length:
                    raise Error(f"{file.path} has {stored.count} elements for {what}, not {needed}")

    def read(self, offset: int, shape: _Shape) -> Tensor:
        values = torch.empty(math.prod(shape), dtype=self.dtype, device="cpu")
        done = 0
        for stored, start, count in self._runs(offset, len(values)):
            stored.read_run(start, values[done : done + count])
            done += count
        return values.view(shape)

    def _runs(self, offset: int, count: int) -> Iterator[tuple[StoredTensor, int, int]]:
        if self._is_stage_3:
            share = _share_per_rank(count, len(self._slices))
            for rank, stored in enumerate(self._slices):
                yield stored, offset, max(0, min(share, count - rank * share))
            return
        end = offset + count
        while offset < end:
            rank = bisect.bisect_right(self._starts, offset) - 1
            stop = min(end, self._starts[rank + 1])
            yield self._slices[rank], offset - self._starts[rank], stop - offset
            offset = stop


def _trained(files: Files, kind: _Optimizer | None) -> Iterator[SavedTensor]:
    ranks, model = files.optimizers(), files.model.content
    masters_key = "fp32_flat_groups" if files.is_stage_3 else "single_partition_of_fp32_groups"
    for file in ranks:
        if len(file.content.get(masters_key, ())) != len(model["param_shapes"]):
            raise Error(f"{file.path} does not have the groups that {files.model.path.name} lists")
    updates = int(model["global_steps"]) - int(model["skipped_steps"])
    states = [_States(file, len(model["param_shapes"]), updates) for file in ranks] if kind else []
    paddings = files.optimizer.content.get("param_alignment_paddings")

    for group, shapes in enumerate(model["param_shapes"]):
        sizes = [math.prod(shape) for shape in shapes.values()]
        if files.is_stage_3:
            sizes = [_share_per_rank(size, len(ranks)) for size in sizes]
        elif paddings is not None:
            sizes = [size + padding for size, padding in zip(sizes, paddings[group], strict=True)]
        slices: dict[_Part, list[Any]] = {
            "weight": [file.content[masters_key][group] for file in ranks]
        }
        steps = 0
        if kind is not None:
            moments, steps = _moments(states, group, kind)
            slices |= moments
        where = f"the group of '{next(iter(shapes), '')}'"
        vectors = {
            part: _Vector(ranks, each, f"the {part}s of {where}", sum(sizes), files.is_stage_3)
            for part, each in slices.items()
        }
        offset = 0
        for (name, shape), size in zip(shapes.items(), sizes, strict=True):
            parts: dict[_Part, Callable[[], Tensor]] = {
                part: functools.partial(vector.read, offset, tuple(shape))
                for part, vector in vectors.items()
            }
            yield SavedTensor([name], tuple(shape), vectors["weight"].dtype, True, parts, steps)
            offset += size


class _States:
    """One rank's optimizer state. The optimizer saw each flat vector as one parameter."""

    def __init__(self, file: File, group_count: int, updates: int) -> None:
        self.path = file.path
        self._updates = updates
        with blaming(file.path):
            saved = _base_state(file)
            self._states = [
                (saved["state"].get(key, {}), settings)
                for settings in saved["param_groups"]
                for key in settings["params"]
            ]
        if len(self._states) != group_count:
            raise Error(f"{self.path} has state for {len(self._states)} of {group_count} groups")

    def take(self, group: int, kind: _Optimizer) -> tuple[dict[_Part, Any], int]:
        """Returns the group's moments, if it has any yet, and how many updates they have had."""
        state, settings = self._states[group]
        held = {key: value for key, value in state.items() if key != "step" and value is not None}
        if kind == "adagrad" and held.keys() == {"exp_avg_sq"}:  # DeepSpeed's own Adagrad.
            held = {"sum": held["exp_avg_sq"]}
        for setting, name in _LOOKALIKES.items():
            if settings.get(setting):
                raise Error(f"{self.path} has the state of {name}, but the optimizer is {kind}")
        needs_none = self._updates == 0 or (kind == "sgd_momentum" and not settings.get("momentum"))
        if held.keys() != MOMENTS[kind].keys() and (held or not needs_none):
            raise Error(
                f"{self.path} has another optimizer's state: {sorted(held)}, where {kind} needs "
                f"{sorted(MOMENTS[kind])}"
            )
        steps = int(_number(state.get("step", settings.get("step", self._updates))))
        if steps < 0:
            raise Error(f"{self.path} is damaged: a step count is {steps}")
        return {MOMENTS[kind][key]: value for key, value in held.items()}, steps


def _moments(
    states: Sequence[_States], group: int, kind: _Optimizer
) -> tuple[dict[_Part, list[Any]], int]:
    """Returns each moment's slices by rank, and the step count on which the ranks agree."""
    taken = [rank.take(group, kind) for rank in states]
    first, steps = taken[0]
    for rank, (moments, own_steps) in zip(states, taken, strict=True):
        if own_steps != steps or moments.keys() != first.keys():
            raise Error(f"{rank.path} and {states[0].path.name} are of different steps")
    return {part: [moments[part] for moments, _ in taken] for part in first}, steps


def _frozen_slices(files: Files) -> Iterator[SavedTensor]:
    ranks = files.models()
    for name, shape in (files.model.content.get("frozen_param_shapes") or {}).items():
        slices = [(file.content.get("frozen_param_fragments") or {}).get(name) for file in ranks]
        size = _share_per_rank(math.prod(shape), len(ranks))
        vector = _Vector(ranks, slices, f"'{name}'", size, is_stage_3=True)
        read = functools.partial(vector.read, 0, tuple(shape))
        yield SavedTensor([name], tuple(shape), vector.dtype, False, {"weight": read})


def _frozen_whole(files: Files, trained: Sequence[SavedTensor]) -> Iterator[SavedTensor]:
    """Below stage 3 the module's state dict is complete, and tied tensors share memory in it."""
    names: dict[tuple[StoredTensor, str], list[str]] = {}
    for name, stored in files.model.content["module"].items():
        if isinstance(stored, StoredTensor):
            names.setdefault((stored, "" if stored.count else name), []).append(name)
    others = {*files.model.content["buffer_names"], *(saved.names[0] for saved in trained)}
    for (stored, _), tied in names.items():
        if others.isdisjoint(tied):
            yield SavedTensor(tied, stored.shape, stored.dtype, False, {"weight": stored.read})


def _add_aliases(tensors: Sequence[SavedTensor], owners: dict[str, str]) -> None:
    by_name = {name: saved for saved in tensors for name in saved.names}
    for alias, owner in owners.items():
        if alias not in by_name and owner in by_name:
            by_name[owner].names.append(alias)


def _base_state(file: File) -> dict[str, Any]:
    saved = file.content.get("optimizer_state_dict", file.content.get("base_optimizer_state"))
    if not isinstance(saved, dict):
        raise Error(
            f"{file.path} has no optimizer state, or has it in the form of elastic_checkpoint, "
            "which paramd does not read; attach without an optimizer to use its weights"
        )
    return saved


def _share_per_rank(count: int, ranks: int) -> int:
    return -(-count // ranks)


def _number(value: Any) -> Any:
    return value.read().item() if isinstance(value, StoredTensor) else value


def _plain(value: Any) -> Any:
    """Reads the tensors in `value`, and puts None for each object that only code could rebuild."""
    if isinstance(value, StoredTensor):
        return value.read()
    if isinstance(value, dict):
        return type(value)({key: _plain(each) for key, each in value.items()})
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    return None if isinstance(value, StandIn) or callable(value) else value

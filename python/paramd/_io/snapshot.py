"""Imports portable copies of snapshots. core/snapshot/portable.h has the format."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from paramd._io.checkpoint import Checkpoint, SavedTensor
from paramd._io.origin import Origin
from paramd._model.layout import Layout
from paramd._model.optimizers import Optimizers
from paramd._model.shard_optimizer import MOMENTS
from paramd._native import Error, PortableSnapshot

if TYPE_CHECKING:
    from paramd._native import _Part

SUBFOLDER = "paramd"  # Where a framework's checkpoint keeps its copy.


def is_checkpoint(path: Path) -> bool:
    """Whether `path` or its SUBFOLDER is a portable snapshot, even a damaged one."""
    return PortableSnapshot.is_at(path) or PortableSnapshot.is_at(path / SUBFOLDER)


def fill(origin: Origin, path: Path, layout: Layout, optimizer: Optimizers | None) -> None:
    """Points `origin` at the snapshot. Reading the first value verifies all the checksums."""
    path = _folder_of(path)
    snapshot = PortableSnapshot(path)
    if optimizer is not None and snapshot.optimizer is not None:
        if snapshot.weights_only:
            raise Error(
                f"{path} is a weights-only snapshot, so training cannot go on from it; attach "
                "without an optimizer to use its weights"
            )
        if snapshot.optimizer != optimizer.kind:
            raise Error(
                f"{path} has the state of {_describe(snapshot.optimizer)}, but the optimizer is "
                f"{_describe(optimizer.kind)}"
            )
        if snapshot.has_grown:
            _train_what_was_thawed(layout, snapshot)
    _contents(path, snapshot).fill(origin, layout, optimizer)
    origin.read_tokenizer = functools.partial(PortableSnapshot.read_tokenizer, path)


def read(path: Path) -> Checkpoint:
    return _contents(_folder_of(path), PortableSnapshot(_folder_of(path)))


def _folder_of(path: Path) -> Path:
    return path / SUBFOLDER if PortableSnapshot.is_at(path / SUBFOLDER) else path


def _contents(path: Path, snapshot: PortableSnapshot) -> Checkpoint:
    def read(index: int, part: _Part, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        values = torch.empty(shape, dtype=dtype, device="cpu")
        snapshot.read((index, part, values))
        return values

    state = snapshot.state
    tensors, sizes = [], state.state_bytes
    for index, (spec, steps) in enumerate(zip(snapshot.tensors, state.tensor_steps, strict=False)):
        shape, is_trained = tuple(spec["shape"]), spec["trainable"]
        dtype = torch.float32 if is_trained else getattr(torch, spec["dtype"])
        saved = SavedTensor(spec["names"], shape, dtype, is_trained, {}, steps)
        saved.parts["weight"] = functools.partial(read, index, "master", shape, dtype)
        saved.updated_by_trainers = spec["updated_by_trainers"]
        if size := sizes[index]:
            saved.parts["state"] = functools.partial(read, index, "state", (size,), torch.uint8)
        if is_trained and snapshot.optimizer and not saved.updated_by_trainers:
            for part in MOMENTS[snapshot.optimizer].values():
                saved.parts[part] = functools.partial(read, index, part, shape, dtype)
        tensors.append(saved)
    buffers = {key: values.detach for key, values in state.buffers.items()}
    return Checkpoint(path, state.step, tensors, buffers, buffers_may_resize=True)


def _train_what_was_thawed(layout: Layout, snapshot: PortableSnapshot) -> None:
    """The script has yet to thaw these parameters again, and their state must not be lost."""
    trained = {name for spec in snapshot.tensors if spec["trainable"] for name in spec["names"]}
    members = layout.members()
    layout.has_grown = True
    for entry in layout.entries:
        if entry.name in trained and entry.group is None:
            entry.group = members.get(id(entry.parameter))
            if entry.group is None:
                raise Error(
                    f"the checkpoint has come to train '{entry.name}', which the optimizer lacks; "
                    "call add_param_group before resuming from it"
                )


def _describe(kind: str) -> str:
    return "one that runs in the trainers" if kind == "by_trainers" else kind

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
from paramd._model.optimizer import MOMENTS, OptimizerAdapter
from paramd._native import Error, PortableSnapshot

if TYPE_CHECKING:
    from paramd._native import _Part

SUBFOLDER = "paramd"  # Where a framework's checkpoint keeps its copy.


def is_checkpoint(path: Path) -> bool:
    """Whether `path` or its SUBFOLDER is a portable snapshot, even a damaged one."""
    return PortableSnapshot.is_at(path) or PortableSnapshot.is_at(path / SUBFOLDER)


def fill(origin: Origin, path: Path, layout: Layout, optimizer: OptimizerAdapter | None) -> None:
    """Points `origin` at the snapshot. Reading the first value verifies all the checksums."""
    if PortableSnapshot.is_at(path / SUBFOLDER):
        path /= SUBFOLDER
    snapshot = PortableSnapshot(path)
    moments: dict[_Part, _Part] = {}
    if optimizer is not None and snapshot.optimizer is not None:
        if snapshot.weights_only:
            raise Error(
                f"{path} is a weights-only snapshot, so training cannot go on from it; attach "
                "without an optimizer to use its weights"
            )
        if snapshot.optimizer != optimizer.kind:
            raise Error(
                f"{path} has the state of {snapshot.optimizer}, but the optimizer is "
                f"{optimizer.kind}"
            )
        moments = {part: part for part in MOMENTS[optimizer.kind].values()}

    def read(index: int, part: _Part, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        values = torch.empty(shape, dtype=dtype, device="cpu")
        snapshot.read((index, part, values))
        return values

    state = snapshot.state
    tensors = []
    for index, (spec, steps) in enumerate(zip(snapshot.tensors, state.tensor_steps, strict=True)):
        shape, is_trained = tuple(spec["shape"]), spec["trainable"]
        dtype = torch.float32 if is_trained else getattr(torch, spec["dtype"])
        stored: dict[_Part, _Part] = {"weight": "master", **(moments if is_trained else {})}
        saved = SavedTensor(spec["names"], shape, dtype, is_trained, {}, steps)
        for part, source in stored.items():
            saved.parts[part] = functools.partial(read, index, source, shape, dtype)
        tensors.append(saved)
    buffers = {key: values.detach for key, values in state.buffers.items()}
    checkpoint = Checkpoint(path, state.step, tensors, buffers, buffers_may_resize=True)
    checkpoint.fill(origin, layout, with_optimizer=optimizer is not None)

"""Chooses where a job's first values come from: the model, weight files or a checkpoint."""

from __future__ import annotations

from pathlib import Path

from torch import Tensor

from paramd._io import snapshot, weight_files, zero
from paramd._io.origin import Origin, has_values, of_model
from paramd._io.zero_files import tagged_folder
from paramd._model.buffers import Buffers
from paramd._model.layout import Layout
from paramd._model.optimizers import Optimizers
from paramd._native import Error


def origin_of(layout: Layout, optimizer: Optimizers | None, weights: Path | None) -> Origin:
    to_be_filled = [entry.parameter for entry in layout.entries]
    if weights is not None or not all(map(has_values, to_be_filled)):
        to_be_filled += [buffer for _, buffer in Buffers(layout).items()]
    _check_nothing_stays_on_meta(layout, to_be_filled)
    origin = of_model(layout, optimizer)
    if weights is None:
        return origin
    if weights.parts[:1] == ("s3:",) and not snapshot.is_checkpoint(weights):
        where = "/".join(weights.parts[1:])
        raise Error(f"s3://{where} is no portable snapshot, and nothing else is read from S3")
    folder = weights if snapshot.is_checkpoint(weights) else tagged_folder(weights)
    if snapshot.is_checkpoint(folder):
        snapshot.fill(origin, folder, layout, optimizer)
    elif zero.is_checkpoint(weights):
        zero.fill(origin, weights, layout, optimizer)
    else:
        weight_files.fill(origin, weights, layout)
    return origin


def _check_nothing_stays_on_meta(layout: Layout, to_be_filled: list[Tensor]) -> None:
    filled = set(map(id, to_be_filled))
    for name, tensor in (*layout.model.named_parameters(), *layout.model.named_buffers()):
        if tensor.is_meta and id(tensor) not in filled:
            raise Error(
                f"'{name}' is on the meta device, and nothing would give it values. "
                "Put only the parameters on meta, as accelerate.init_empty_weights() does"
            )

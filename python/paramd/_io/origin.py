"""The origin of a job: the weights, moments, buffers and step that it is created with."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from paramd._model.buffers import Buffers
from paramd._model.layout import Layout, for_upload
from paramd._model.optimizers import Optimizers
from paramd._model.weights import weight_of
from paramd._tensors.lazy import LazyTensor

if TYPE_CHECKING:
    from paramd._native import _Part, _TensorData

_BATCH_BYTES = 8 << 20
_DTYPES = {"first_moment": torch.float32, "second_moment": torch.float32, "state": torch.uint8}


@dataclasses.dataclass
class Origin:
    """Every trainer makes one, but only the job's creator reads its values, a few at a time."""

    # The key is a tensor's index in the layout and its part: "weight", a moment or "state".
    values: dict[tuple[int, _Part], Callable[[], Tensor]]
    buffers: dict[str, Tensor]
    tensor_steps: list[int]  # How many updates each tensor has had. Empty if none has had any.
    step: int = 0
    read_tokenizer: Callable[[], tuple[dict[str, bytes], bool, str]] | None = None

    def batches(self, layout: Layout) -> Iterator[list[_TensorData]]:
        batch: list[_TensorData] = []
        size = 0
        for (index, part), read in self.values.items():
            dtype = layout.entries[index].dtype if part == "weight" else _DTYPES[part]
            batch.append((index, part, for_upload(read(), dtype)))
            size += batch[-1][2].nbytes
            if size >= _BATCH_BYTES:
                yield batch
                batch.clear()  # The caller still refers to it while the next is read.
                size = 0
        yield batch


def of_model(layout: Layout, optimizer: Optimizers | None) -> Origin:
    """Takes the values that the model and optimizer hold. A trainer that joins needs none."""
    origin = Origin({}, {}, [])
    for index, entry in enumerate(layout.entries):
        if has_values(entry.parameter):
            origin.values[index, "weight"] = _given(entry.parameter)
    for key, buffer in Buffers(layout).items():
        if not buffer.is_meta:
            origin.buffers[key] = buffer.detach().cpu().contiguous()
    if optimizer is not None:
        moments, origin.tensor_steps = optimizer.uploads(len(layout.entries))
        origin.values.update({(index, part): _given(values) for index, part, values in moments})
    return origin


def has_values(parameter: Tensor) -> bool:
    if (weight := weight_of(parameter)) is not None:
        return weight.weights.is_handed_over
    return not parameter.is_meta and not isinstance(parameter, LazyTensor)


def _given(values: Tensor) -> Callable[[], Tensor]:
    return lambda: values

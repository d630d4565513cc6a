"""What a job is created from."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from paramd._model.layout import Layout, for_upload

if TYPE_CHECKING:
    from paramd._native import _Part, _TensorData

_BATCH_BYTES = 8 << 20


@dataclasses.dataclass
class Origin:
    """Every trainer makes one, but only the job's creator reads its values, a few at a time."""

    # By a tensor's index in the layout, and its part: "weight" or a moment.
    values: dict[tuple[int, _Part], Callable[[], Tensor]]
    buffers: dict[str, Tensor]
    tensor_steps: list[int]  # Empty, or how many updates each tensor has had.
    step: int = 0

    def batches(self, layout: Layout) -> Iterator[list[_TensorData]]:
        batch: list[_TensorData] = []
        size = 0
        for (index, part), read in self.values.items():
            dtype = layout.entries[index].dtype if part == "weight" else torch.float32
            batch.append((index, part, for_upload(read(), dtype)))
            size += batch[-1][2].nbytes
            if size >= _BATCH_BYTES:
                yield batch
                batch.clear()  # The caller still refers to it while the next is read.
                size = 0
        yield batch

"""Persistent buffers: each trainer computes with its own, and the job keeps rank 0's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from paramd._model.layout import Layout, host_copy


class Buffers:
    def __init__(self, layout: Layout, keeps_dtypes: bool = False) -> None:
        """`keeps_dtypes` is for a reader, which may compute in another dtype than the job."""
        self._layout = layout
        own = self.items() if keeps_dtypes else ()
        self._dtypes = {key: buffer.dtype for key, buffer in own if buffer.is_floating_point()}
        self._committed: dict[str, Tensor] = {}

    def items(self) -> Iterator[tuple[str, Tensor]]:
        for key, (module, attribute) in self._layout.buffers().items():
            if (buffer := module._buffers[attribute]) is not None:
                yield key, buffer

    def changed(self) -> dict[str, Tensor]:
        """Copies the buffers that differ from the job's. Version counters would miss writes."""
        return {
            key: host_copy(buffer)
            for key, buffer in self.items()
            if not same_bits(buffer, self._committed.get(key))
        }

    def in_own_dtypes(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {key: x.to(self._dtypes.get(key, x.dtype)) for key, x in values.items()}

    def mark_committed(self, values: Mapping[str, Tensor]) -> None:
        self._committed.update(self.in_own_dtypes(values))

    def revert(self) -> None:
        """Undoes this trainer's changes to the buffers since the last commit."""
        if self._committed:
            self.assign(self._committed)

    def move_to_device(self) -> None:
        """Moves non-persistent buffers too. A buffer that modules share stays shared."""
        moved: dict[Tensor, Tensor] = {}
        for module in self._layout.model.modules():
            for attribute, buffer in module._buffers.items():
                if buffer is not None and not buffer.is_meta:
                    if buffer not in moved:
                        moved[buffer] = buffer.to(self._layout.device)
                    module._buffers[attribute] = moved[buffer]

    def load(self, values: Mapping[str, Tensor]) -> None:
        """Gives the model the job's `values`."""
        self._committed = self.in_own_dtypes(values)
        self.assign(self._committed)

    def assign(self, values: Mapping[str, Tensor]) -> None:
        with torch.inference_mode(False):
            for key, (module, attribute) in self._layout.buffers().items():
                if key not in values:
                    continue
                old, new = module._buffers[attribute], values[key]
                if old is None or old.is_meta or old.is_inference() or not _same_type(old, new):
                    module._buffers[attribute] = new.to(self._layout.device, copy=True)
                elif not same_bits(old, new):
                    # Writing through .data lets a backward pass under way finish.
                    old.data.copy_(new)


def same_bits(first: Tensor, second: Tensor | None) -> bool:
    if second is None or not _same_type(first, second):
        return False
    return torch.equal(_as_bytes(first), _as_bytes(second))


def _same_type(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.dtype == second.dtype


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)

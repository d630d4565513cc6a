"""Tensors whose memory is a file's pages, which the kernel can drop and read again."""

from __future__ import annotations

import os
import tempfile
import weakref
from typing import Any

import torch
from torch import Tensor

from paramd._native import Error

_SMALLEST_BYTES = 64 << 10  # A process may hold only some 65,000 mappings.
_mapped: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def mark_mapped(values: Tensor) -> Tensor:
    _mapped.add(values.untyped_storage())
    return values


def is_mapped(values: Tensor) -> bool:
    return values.untyped_storage() in _mapped


def scratch_directory() -> str:
    """Where files that stand in for memory go. /tmp would not do, since it is often memory."""
    return os.environ.get("TMPDIR") or "/var/tmp"


def scratch_copy(values: Tensor, name: str) -> Tensor:
    """Copies into an unnamed file that lasts as long as the tensor. Writes stay in memory."""
    if values.nbytes < _SMALLEST_BYTES:
        return values.clone()
    strides = torch.empty_like(values, device="meta").stride()
    dense = values if values.stride() == strides else values.clone()
    directory = scratch_directory()
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            file.write(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data)
            file.flush()
            path = f"/proc/self/fd/{file.fileno()}"
            storage: Any = torch.UntypedStorage.from_file(path, False, dense.nbytes)
    except OSError as error:
        raise Error(
            f"cannot write the converted values of '{name}' ({dense.nbytes} bytes) to {directory}: "
            f"{error.strerror}. Set TMPDIR to a folder on a disk with room for the model"
        ) from None
    return mark_mapped(dense.new_empty(0).set_(storage, 0, dense.shape, strides))

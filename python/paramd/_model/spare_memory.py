"""Room for a copy of a model that may not fit this process's memory."""

from __future__ import annotations

import itertools
import mmap
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from paramd import _native
from paramd._tensors.mappings import scratch_directory

_ALIGNMENT = 64


def spare_tensors(like: Sequence[Tensor]) -> list[Tensor]:
    """Returns unfilled tensors on the CPU, each at the start of a storage of its own. Without
    plenty of memory they lie in a nameless temporary file, whose pages the kernel can give up."""
    sizes = [(each.nbytes // _ALIGNMENT + 1) * _ALIGNMENT for each in like]
    with torch.inference_mode(False):
        if sum(sizes) <= _spare_bytes():
            return [torch.empty(each.shape, dtype=each.dtype, device="cpu") for each in like]
        file, tensors = memoryview(_map_temporary_file(sum(sizes))), []
        for each, size, end in zip(like, sizes, itertools.accumulate(sizes), strict=True):
            padded = torch.frombuffer(file[end - size : end], dtype=each.dtype)
            tensors.append(padded[: each.numel()].view(each.shape))
        return tensors


def _spare_bytes() -> int:
    available = re.findall(r"MemAvailable: +(\d+) kB", Path("/proc/meminfo").read_text())
    return min(int(available[0]) * 1024 // 2, _native.usable_memory_bytes() // 4)


def _map_temporary_file(size: int) -> mmap.mmap:
    directory = scratch_directory()
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            os.posix_fallocate(file.fileno(), 0, size)  # A full disk would otherwise be a SIGBUS.
            return mmap.mmap(file.fileno(), size)
    except OSError as error:
        raise _native.Error(
            f"a copy of the weights needs {size:,} bytes, which neither the memory nor "
            f"{directory} can spare ({error.strerror}); set $TMPDIR elsewhere"
        ) from None

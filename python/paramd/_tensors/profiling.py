"""Named ranges for torch.profiler."""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch


def profiled(name: str) -> AbstractContextManager[None]:
    """Unlike record_function, this is no operator, and costs almost nothing without a profiler."""
    return torch._C._profiler._RecordFunctionFast(f"paramd::{name}")

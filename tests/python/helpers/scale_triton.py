"""A Triton kernel. It runs on the CPU if $TRITON_INTERPRET is set while this is imported."""

import torch
import triton
import triton.language as tl


@triton.jit
def _kernel(rows, weight, out, width: tl.constexpr):
    columns = tl.arange(0, width)
    places = tl.program_id(0) * width + columns
    tl.store(out + places, tl.load(rows + places) * tl.load(weight + columns))


def scale(rows, weight):
    out = torch.empty_like(rows)
    _kernel[(len(rows),)](rows.contiguous(), weight, out, len(weight))
    return out

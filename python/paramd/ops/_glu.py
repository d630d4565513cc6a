"""Gated linear units."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from paramd._kernels import Activation
from paramd.ops._tensors import arrays, check, first_order, launcher, new, rows


@_disable_dynamo
def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """silu(gate) * up. Without `up`, the two are the halves of `gate`'s last dimension."""
    return _glu("swiglu", Activation.SILU, gate, up)


@_disable_dynamo
def geglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """gelu(gate, approximate="tanh") * up. Without `up`, it splits `gate` as `swiglu` does."""
    return _glu("geglu", Activation.GELU_TANH, gate, up)


def _glu(operation: str, activation: Activation, gate: Tensor, up: Tensor | None) -> Tensor:
    check(operation, gate=gate, up=up)
    if up is None:
        if gate.ndim == 0 or gate.shape[-1] % 2:
            raise ValueError(f"{operation}: the shape {list(gate.shape)} has no two halves")
    elif gate.shape != up.shape:
        raise ValueError(
            f"{operation}: gate has the shape {list(gate.shape)}, but up {list(up.shape)}"
        )
    elif gate.ndim == 0:
        return _glu(operation, activation, gate[None], up[None])[0]
    y: Tensor = _Glu.apply(gate, up, activation)
    return y


def _operands(gate: Tensor, up: Tensor | None) -> tuple[Tensor, ...]:
    if up is not None:
        return rows(gate), rows(up)
    width = gate.shape[-1] // 2
    return rows(gate).view(math.prod(gate.shape[:-1]), 2, width).unbind(1)


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
        if up is None:
            y = new(gate, (*gate.shape[:-1], gate.shape[-1] // 2), gate.dtype)
        else:
            y = new(gate, gate.shape, torch.promote_types(gate.dtype, up.dtype))
        launcher(y).glu_forward(activation, *arrays(*_operands(gate, up), y))
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        dgate = new(gate, gate.shape, gate.dtype)
        dup = None if up is None else new(up, up.shape, up.dtype)
        launcher(dy).glu_backward(
            ctx.activation, *arrays(*_operands(gate, up), rows(dy), *_operands(dgate, dup))
        )
        return dgate, dup, None

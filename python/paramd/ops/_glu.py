"""Gated linear units."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from paramd._kernels import Activation
from paramd.ops._operators import operator
from paramd.ops._tensors import arrays, check, first_order, launcher, new, rows


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """silu(gate) * up. Without `up`, the two are the halves of `gate`'s last dimension."""
    return _glu("swiglu", "SILU", gate, up)


def geglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """gelu(gate, approximate="tanh") * up. Without `up`, it splits `gate` as `swiglu` does."""
    return _glu("geglu", "GELU_TANH", gate, up)


def _glu(operation: str, activation: str, gate: Tensor, up: Tensor | None) -> Tensor:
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


def _result(gate: Tensor, up: Tensor | None) -> tuple[tuple[int, ...], torch.dtype]:
    if up is None:
        return (*gate.shape[:-1], gate.shape[-1] // 2), gate.dtype
    return gate.shape, torch.promote_types(gate.dtype, up.dtype)


def _forward_results(gate: Tensor, up: Tensor | None, _: str) -> Tensor:
    shape, dtype = _result(gate, up)
    return gate.new_empty(shape, dtype=dtype)


@operator("glu", _forward_results)
def _forward(gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
    y = new(gate, *_result(gate, up))
    launcher(y).glu_forward(Activation[activation], *arrays(*_operands(gate, up), y))
    return y


def _backward_results(gate: Tensor, up: Tensor | None, *_: object) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in (gate, up) if each is not None]


@operator("glu_backward", _backward_results)
def _backward(gate: Tensor, up: Tensor | None, dy: Tensor, activation: str) -> list[Tensor]:
    dgate = new(gate, gate.shape, gate.dtype)
    dup = None if up is None else new(up, up.shape, up.dtype)
    launcher(dy).glu_backward(
        Activation[activation], *arrays(*_operands(gate, up), rows(dy), *_operands(dgate, dup))
    )
    return [dgate] if dup is None else [dgate, dup]


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return _forward(gate, up, activation)

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        gradients = _backward(gate, up, dy, ctx.activation)
        return gradients[0], None if up is None else gradients[1], None

"""Rotary position embedding."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from paramd.ops._tensors import arrays, check, first_order, launcher, new, values


@_disable_dynamo
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotary position embedding, as Transformers' apply_rotary_pos_emb.

    `q` and `k` are [batch, heads, tokens, width], and may differ in their heads. `cos` and `sin`
    are [batch or 1, tokens, rotated] or [tokens, rotated], and get no gradient. Elements j and
    j + rotated / 2 of a head are a pair, and those past `rotated` stay as they are.
    """
    check("rope", q=q, k=k, cos=cos, sin=sin)
    if objection := shape_objection(q, k, cos, sin):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (q, k, cos, sin))
        raise ValueError(f"rope: {objection}; q, k, cos and sin have the shapes {shapes}")
    if (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled():
        raise ValueError("rope: cos and sin get no gradient, but require one")
    rotated: tuple[Tensor, Tensor] = _Rope.apply(q, k, cos, sin)
    return rotated


def shape_objection(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    if q.ndim != 4 or k.ndim != 4:
        return "q and k must be [batch, heads, tokens, width]"
    batch, _, tokens, width = q.shape
    if k.shape != (batch, k.shape[1], tokens, width):
        return "q and k may differ only in their heads"
    if cos.shape != sin.shape or cos.shape[:-1] not in ((batch, tokens), (1, tokens), (tokens,)):
        return "cos and sin must both be [batch or 1, tokens, rotated]"
    if cos.shape[-1] % 2 or cos.shape[-1] > width:
        return "the rotated width must be even, and at most a head's"
    return None


def _heads(tensor: Tensor) -> Tensor:
    tensor = values(tensor)
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _new_heads(like: Tensor, dtype: torch.dtype, token_major: bool) -> Tensor:
    """A projection lays its heads out token by token. Keeping that saves its backward a copy."""
    if not token_major:
        return new(like, like.shape, dtype)
    _, heads, tokens, width = like.shape
    return new(like, like.shape, dtype, (tokens * heads * width, width, heads * width, 1))


def _rotate(ctx: Any, backward: bool, cos: Tensor, sin: Tensor, *operands: Tensor) -> Any:
    tables = [_heads(table).unsqueeze(-3) for table in (cos, sin)]
    if cos.ndim == 2:
        tables = [table.unsqueeze(0) for table in tables]
    results = []
    for operand, (dtype, token_major) in zip(operands, ctx.layouts, strict=True):
        if not backward and not (dtype is cos.dtype is sin.dtype):
            dtype = torch.float32  # Any two different dtypes promote to this.
        results.append(_new_heads(operand, dtype, token_major))
    launcher(cos).rope(backward, *arrays(*tables, *map(_heads, operands), *results))
    return tuple(results)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        ctx.save_for_backward(cos, sin)
        ctx.layouts = [(each.dtype, each.stride(1) < each.stride(2)) for each in (q, k)]
        return _rotate(ctx, False, cos, sin, q, k)

    @staticmethod
    @first_order
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        return *_rotate(ctx, True, cos, sin, dq, dk), None, None

"""Rotary position embedding."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from paramd.ops._operators import operator
from paramd.ops._tensors import arrays, check, first_order, launcher, new, values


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


def _strides(like: Tensor, token_major: bool) -> tuple[int, ...]:
    """A projection lays its heads out token by token. Keeping that saves its backward a copy."""
    _, heads, tokens, width = like.shape
    between = (width, heads * width) if token_major else (tokens * width, width)
    return tokens * heads * width, *between, 1


def _rotate_results(
    q: Tensor,
    k: Tensor,
    q_dtype: torch.dtype,
    k_dtype: torch.dtype,
    token_major: list[bool],
    *_: Any,
) -> tuple[Tensor, ...]:
    return tuple(
        each.new_empty_strided(each.shape, _strides(each, order), dtype=dtype)
        for each, dtype, order in zip((q, k), (q_dtype, k_dtype), token_major, strict=True)
    )


@operator("rope", _rotate_results)
def _rotate(
    q: Tensor,
    k: Tensor,
    q_dtype: torch.dtype,
    k_dtype: torch.dtype,
    token_major: list[bool],
    cos: Tensor,
    sin: Tensor,
    backward: bool,
) -> tuple[Tensor, Tensor]:
    """The dtypes and `token_major` are those of the two results."""
    tables = [_heads(table).unsqueeze(-3) for table in (cos, sin)]
    if cos.ndim == 2:
        tables = [table.unsqueeze(0) for table in tables]
    new_q = new(q, q.shape, q_dtype, _strides(q, token_major[0]))
    new_k = new(k, k.shape, k_dtype, _strides(k, token_major[1]))
    launcher(cos).rope(backward, *arrays(*tables, _heads(q), _heads(k), new_q, new_k))
    return new_q, new_k


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        ctx.save_for_backward(cos, sin)
        token_major = [bool(each.stride(1) < each.stride(2)) for each in (q, k)]
        ctx.layouts = q.dtype, k.dtype, token_major
        # Any two different dtypes promote to float32.
        q_dtype = q.dtype if q.dtype is cos.dtype is sin.dtype else torch.float32
        k_dtype = k.dtype if k.dtype is cos.dtype is sin.dtype else torch.float32
        return _rotate(q, k, q_dtype, k_dtype, token_major, cos, sin, False)

    @staticmethod
    @first_order
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        q_dtype, k_dtype, token_major = ctx.layouts
        return *_rotate(dq, dk, q_dtype, k_dtype, token_major, cos, sin, True), None, None

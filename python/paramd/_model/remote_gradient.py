"""The tensor that `.grad` shows while a gradient is on the shards."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._ops import OpOverload

from paramd._native import Error
from paramd._tensors.lazy import LazyTensor, own_values
from paramd._tensors.schemas import by_name
from paramd._upstream.patching import wrap

_aten = torch.ops.aten


class Owner(Protocol):
    """One parameter's gradient. A method that returns False or None has left the work undone."""

    name: str

    def read(self) -> Tensor: ...
    def writable(self) -> Tensor: ...
    def assign(self, values: Tensor | None) -> None: ...
    def zero(self) -> None: ...
    def scale(self, factor: float) -> bool: ...
    def clamp(self, low: float, high: float) -> bool: ...
    def norm(self, order: float, may_be_alone: bool = True) -> float | None: ...
    def unscale(self, loss_scale: float, overflow_flag: Tensor) -> None: ...


class GradientSource:
    """Follows a parameter's gradient until `.grad` is assigned, and then keeps what it had."""

    pin = None
    generation = 0

    def __init__(self, owner: Owner) -> None:
        self.name = f"{owner.name}.grad"
        self.owner: Owner | None = owner
        self.kept: Tensor | None = None
        self.edition = 0

    def read(self, detached: bool) -> Tensor:
        if self.owner is not None:
            return self.owner.read()
        if self.kept is None:
            raise Error(
                f"this is what '{self.name}' was in an earlier step, and the paramd shards no "
                "longer have it; clone() a gradient before optimizer.step() to keep it"
            )
        return self.kept

    def writable(self) -> Tensor:
        self.edition += 1
        return self.read(detached=True) if self.owner is None else self.owner.writable()

    @_disable_dynamo
    def replace(self, handle: LazyTensor, values: Tensor) -> None:
        values = own_values(values)
        if self.owner is not None:
            self.owner.assign(values)
        self.kept = values

    def take_loaded(self, values: Tensor) -> bool:
        return False


class RemoteGradient(LazyTensor):
    """Gathers the gradient for any operation but the few that the shards can do."""

    _source: GradientSource

    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op is _aten._amp_foreach_non_finite_check_and_unscale_.default:
            return _unscale(*args)
        if (single := _FOR_EACH.get(op.overloadpacket)) is not None:
            return _for_each(single, args, kwargs)
        shortcut = _SHORTCUTS.get(op)
        if shortcut is not None and (owner := owner_of(args[0])) is not None:
            given = by_name(op, args, kwargs)
            if (result := shortcut(owner, given.pop("self"), **given)) is not None:
                return result
        return super().__torch_dispatch__(op, types, args, kwargs)


def owner_of(tensor: object) -> Owner | None:
    """Returns None unless the tensor has each element of a present gradient once."""
    if not isinstance(tensor, RemoteGradient):
        return None
    has_all = tensor._is_whole or (
        tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    )
    return tensor._source.owner if has_all else None


@functools.cache
def expect_all_ranks_to_clip() -> None:
    """A norm that is only logged may be rank 0's alone, but clip_grad_norm_ runs on every rank. So
    it can wait for a slow one, however long that has been idle."""

    @wrap("torch.nn.utils.clip_grad", "_get_total_norm")
    def total_norm(plain: Any, tensors: Any, norm_type: float, *args: Any, **kwargs: Any) -> Any:
        _measure_first(tensors, float(norm_type))
        return plain(tensors, norm_type, *args, **kwargs)


@_disable_dynamo
def _measure_first(gradients: list[Tensor], order: float) -> None:
    if owner := next(filter(None, map(owner_of, gradients)), None):
        owner.norm(order, may_be_alone=False)


def _number(value: object) -> float | None:
    if isinstance(value, Tensor):
        return float(value) if value.numel() == 1 and not value.is_complex() else None
    return float(value) if isinstance(value, int | float) else None


def _multiply(owner: Owner, handle: Tensor, other: object) -> Tensor | None:
    factor = _number(other)
    return handle if factor is not None and owner.scale(factor) else None


def _divide(owner: Owner, handle: Tensor, other: object) -> Tensor | None:
    divisor = _number(other)
    return _multiply(owner, handle, 1 / divisor) if divisor else None


def _clamp(
    owner: Owner, handle: Tensor, min: float | None = None, max: float | None = None
) -> Tensor | None:
    is_done = owner.clamp(-math.inf if min is None else min, math.inf if max is None else max)
    return handle if is_done else None


def _zero(owner: Owner, handle: Tensor) -> Tensor:
    owner.zero()
    return handle


def _norm(
    owner: Owner,
    handle: Tensor,
    ord: float = 2,
    dim: list[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor | None:
    norm = None if dim or keepdim or not handle.numel() else owner.norm(ord)
    if norm is None:
        return None
    return torch.tensor(norm, dtype=torch.float64).to(handle.device, dtype or handle.dtype)


def _for_each(single: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    tensors, *others = args
    results = [
        single(tensor, *(x[place] if isinstance(x, list) else x for x in others), **kwargs)
        for place, tensor in enumerate(tensors)
    ]
    return results if single is _vector_norm else None


def _vector_norm(tensor: Tensor, order: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    return torch.linalg.vector_norm(tensor, order, dtype=dtype)  # type: ignore[no-any-return]


def _unscale(tensors: list[Tensor], overflow_flag: Tensor, inverse_scale: Tensor) -> None:
    """GradScaler reads its flag only in update(), so the step can usually set it."""
    owners, loss_scale = list(map(owner_of, tensors)), 1 / inverse_scale.item()
    if loss_scale != 1 and None in owners:
        raise Error(
            "GradScaler.unscale_() cannot mix gradients assigned to .grad with those on the paramd "
            "shards; leave the unscaling to GradScaler.step()"
        )
    for owner in filter(None, owners):
        owner.unscale(loss_scale, overflow_flag)


_SHORTCUTS: dict[OpOverload, Callable[..., Tensor | None]] = {
    _aten.mul_.Tensor: _multiply,
    _aten.mul_.Scalar: _multiply,
    _aten.div_.Tensor: _divide,
    _aten.div_.Scalar: _divide,
    _aten.clamp_.default: _clamp,
    _aten.clamp_min_.default: _clamp,
    _aten.clamp_max_.default: _clamp,
    _aten.zero_.default: _zero,
    _aten.linalg_vector_norm.default: _norm,
}
_FOR_EACH: dict[object, Callable[..., Any]] = {
    _aten._foreach_mul_: Tensor.mul_,
    _aten._foreach_div_: Tensor.div_,
    _aten._foreach_clamp_min_: Tensor.clamp_min_,
    _aten._foreach_clamp_max_: Tensor.clamp_max_,
    _aten._foreach_zero_: Tensor.zero_,
    _aten._foreach_norm: _vector_norm,
}

"""Logits that cost nothing unless they are read, and that gradients flow through if they are."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from paramd._fuse.head import logits_of
from paramd._native import Error
from paramd.ops._tensors import Computed, first_order

_SWITCH = "paramd.fuse(model, logits=True) computes them in every forward pass"


class _Recipe:
    def __init__(self, operands: list[Any], softcap: float | None) -> None:
        self._operands: list[Any] | None = [x if x is None else x.detach() for x in operands]
        self._versions = _versions(operands)
        self._softcap = softcap
        self._device = operands[1].device.type
        self._autocast = torch.is_autocast_enabled(self._device)
        self._autocast_dtype = torch.get_autocast_dtype(self._device)
        # Accelerate widens every 16-bit output of a pass under autocast, which would read them.
        self.dtype: torch.dtype = torch.float32 if self._autocast else operands[1].dtype
        self._values: Tensor | None = None

    def compute(self, operands: list[Any]) -> Tensor:
        if self._autocast:
            # Not by autocast itself, which is off inside the dispatch that asks for the values.
            operands = [x if x is None else x.to(self._autocast_dtype) for x in operands]
        with torch.autocast(self._device, enabled=False):
            return logits_of(operands, self._softcap).to(self.dtype)

    def values(self) -> Tensor:
        if self._values is None:
            if self._operands is None or _versions(self._operands) != self._versions:
                raise Error(
                    "the fused loss left these logits out, and after the backward pass the weights "
                    f"may no longer be theirs. Read them before it; or {_SWITCH}"
                )
            self._values = self.compute(self._operands)
        return self._values

    def expire(self, _: Tensor) -> None:
        self._operands = None


def _versions(operands: list[Any]) -> list[int]:
    return [operand._version for operand in operands if operand is not None]


class DeferredLogits(Computed):
    _recipe: _Recipe

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def computed(self) -> Tensor:
        return self._recipe.values()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.computed, (args, kwargs or {}))
        return op(*args, **kwargs)

    def tolist(self) -> Any:
        return self.computed().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.computed().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<logits of shape {list(self.shape)}, which are computed when they are read>"


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: _Recipe, *operands: Any) -> Tensor:
        _, hidden, weight, *_ = operands
        shape = (*hidden.shape[:-1], weight.shape[0])
        logits: DeferredLogits = Tensor._make_wrapper_subclass(
            DeferredLogits, shape, dtype=recipe.dtype, device=hidden.device
        )
        logits._recipe = ctx.recipe = recipe
        torch._C._set_storage_data_ptr_access_error_msg(
            logits.untyped_storage()._cdata,
            f"these logits have no address; use their .clone(), or {_SWITCH}",
        )
        ctx.save_for_backward(*operands)
        return logits

    @staticmethod
    @first_order
    def backward(ctx: Any, dlogits: Tensor) -> Any:
        wanted = ctx.needs_input_grad[1:]
        operands = [
            each.detach().requires_grad_() if is_wanted else each
            for each, is_wanted in zip(ctx.saved_tensors, wanted, strict=True)
        ]
        with torch.enable_grad():
            logits = ctx.recipe.compute(operands)
        leaves = [each for each, is_wanted in zip(operands, wanted, strict=True) if is_wanted]
        gradients = iter(torch.autograd.grad(logits, leaves, dlogits))
        return None, *(next(gradients) if is_wanted else None for is_wanted in wanted)


def defer_logits(operands: list[Any], softcap: float | None, loss: Tensor) -> Tensor:
    """They can be read until the backward pass of `loss`, after which an optimizer may step."""
    recipe = _Recipe(operands, softcap)
    if loss.requires_grad:
        loss.register_hook(recipe.expire)
    logits: Tensor = _Defer.apply(recipe, *operands)
    return logits

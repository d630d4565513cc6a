"""Logits that cost nothing unless they are read, and that gradients flow through if they are."""

from __future__ import annotations

import functools
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_map_only

from paramd._fuse.head import logits_of
from paramd._native import Error
from paramd.ops._tensors import Computed, first_order

_SWITCH = "paramd.fuse(model, logits=True) computes them in every forward pass"


class _StepCount:
    """Counts all optimizers' steps, since a fused step does not change a weight's version."""

    def __init__(self) -> None:
        self.steps = 0
        register_optimizer_step_post_hook(self._count)

    def _count(self, *_: object) -> None:
        self.steps += 1


_step_count = functools.cache(_StepCount)


class _Recipe:
    def __init__(self, operands: list[Any], softcap: float | None) -> None:
        _, hidden, weight, *_ = operands
        self._operands: list[Any] | None = [x if x is None else x.detach() for x in operands]
        self._versions = _versions(operands)
        self._softcap = softcap
        self.shape = (*hidden.shape[:-1], weight.shape[0])
        self.device: torch.device = hidden.device
        self._autocast = torch.is_autocast_enabled(self.device.type)
        self._autocast_dtype = torch.get_autocast_dtype(self.device.type)
        # Accelerate widens every 16-bit output of a pass under autocast, which would read them.
        self.dtype: torch.dtype = torch.float32 if self._autocast else hidden.dtype

    def compute(self, operands: list[Any]) -> Tensor:
        if self._autocast:
            # Autocast cannot do this, since it is off in the dispatch that asks for the values.
            operands = [x if x is None else x.to(self._autocast_dtype) for x in operands]
        with torch.autocast(self.device.type, enabled=False):
            return logits_of(operands, self._softcap).to(self.dtype)

    def values(self) -> Tensor:
        if self._operands is None or _versions(self._operands) != self._versions:
            raise Error(
                "the fused loss left these logits out, and after a backward pass or a step the "
                f"weights may no longer be theirs. Read them before it; or {_SWITCH}"
            )
        with torch.inference_mode(False):
            return self.compute(self._operands)

    def expire(self, _: Tensor) -> None:
        self._operands = None


def _versions(operands: list[Any]) -> list[int]:
    return [_step_count().steps, *(each._version for each in operands if each is not None)]


def _refusal(what: str) -> Error:
    return Error(f"the fused loss left these logits out, so they cannot {what}; {_SWITCH}")


def _is_in_autograd_function() -> bool:
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


class DeferredLogits(Computed):
    _recipe: _Recipe
    _values_if_read: Tensor | None = None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def create(cls, recipe: _Recipe) -> Self:
        logits: Self = Tensor._make_wrapper_subclass(
            cls, recipe.shape, dtype=recipe.dtype, device=recipe.device
        )
        logits._recipe = recipe
        torch._C._set_storage_data_ptr_access_error_msg(
            logits.untyped_storage()._cdata,
            f"these logits have no address; use their .clone(), or {_SWITCH}",
        )
        return logits

    def computed(self) -> Tensor:
        if self._values_if_read is None:
            self._values_if_read = self._recipe.values()
        return self._values_if_read

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # DDP, when it looks for unused parameters, passes each output through such a clone.
        is_clone = op is torch.ops.aten.clone.default and not kwargs
        if is_clone and args[0]._values_if_read is None and _is_in_autograd_function():
            return cls.create(args[0]._recipe)
        if torch.Tag.inplace_view in op.tags and isinstance(args[0], cls):
            raise _refusal(f"take {op.overloadpacket.__name__}")
        args, kwargs = tree_map_only(cls, cls.computed, (args, kwargs or {}))
        return op(*args, **kwargs)

    def register_hook(self, hook: Any) -> Any:
        # FSDP hooks every output, only to learn that the backward pass has begun.
        if not str(getattr(hook, "func", hook).__module__).startswith("torch.distributed."):
            raise _refusal("show a hook that loss's gradient")
        return super().register_hook(hook)  # type: ignore[no-untyped-call]

    def retain_grad(self) -> None:
        raise _refusal("retain that loss's gradient")

    @property
    def data(self) -> Tensor:
        return self.computed().data

    @data.setter
    def data(self, _: Tensor) -> None:
        raise _refusal("take other data")

    def is_shared(self) -> bool:
        return self.is_cuda  # As torch answers. Asking the storage would abort the process.

    def numpy(self, *, force: bool = False) -> Any:
        return self.computed().numpy(force=force)

    def tolist(self) -> Any:
        return self.computed().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.computed().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<logits of shape {list(self.shape)}, which are computed when they are read>"


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: _Recipe, *operands: Any) -> Tensor:
        ctx.recipe = recipe
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        return DeferredLogits.create(recipe)

    @staticmethod
    @first_order
    def backward(ctx: Any, dlogits: Tensor | None) -> Any:
        if dlogits is None:
            return (None,) * len(ctx.needs_input_grad)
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
    """The logits can be read until the backward pass of `loss`. After it, weights may change."""
    recipe = _Recipe(operands, softcap)
    if loss.requires_grad:
        loss.register_hook(recipe.expire)
    logits: Tensor = _Defer.apply(recipe, *operands)
    return logits

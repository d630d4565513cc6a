"""Runs a compiled piece on fetched weights, and keeps none of them once it has returned."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from paramd._tensors.device import unobserved
from paramd._tensors.lazy import LazyTensor, borrow

_Handles = dict[int | None, LazyTensor]  # By the storage of their fetched values.


def storage_of(tensor: Tensor) -> int | None:
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else None


class FetchingCall:
    def __init__(self, compiled: Callable[..., Any], weights: Sequence[int]) -> None:
        """`weights` are the places of the lazy tensors among the arguments."""
        self._compiled = compiled
        self._weights = weights

    def __call__(self, args: Sequence[Any]) -> Any:
        if not self._weights:
            return self._compiled(*args)
        handles = [args[place] for place in self._weights]
        with unobserved():
            values = [borrow(handle).detach() for handle in handles]
            with torch.enable_grad():  # The piece may switch gradients on for itself.
                fetched = _Fetched.apply(values, *handles)
        given = list(args)
        for place, each in zip(self._weights, fetched, strict=True):
            given[place] = each
        by_storage = dict(zip(map(storage_of, values), handles, strict=True))
        with _saving_handles(by_storage):
            results = self._compiled(*given)
        return [_lazy_again(each, by_storage) for each in results]


class _Fetched(torch.autograd.Function):
    """Passes the values' gradients to the handles, as soon as the piece's backward has run."""

    @staticmethod
    def forward(ctx: Any, values: list[Tensor], *handles: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        pairs = zip(values, handles, strict=True)
        ctx.mark_non_differentiable(*(each for each, handle in pairs if not handle.requires_grad))
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        return None, *gradients


def _handle_behind(value: object, handles: _Handles) -> LazyTensor | None:
    return handles.get(storage_of(value)) if type(value) is Tensor else None


def _layout(view: Tensor) -> tuple[Any, Any, Any]:
    return view.shape, view.stride(), view.storage_offset()


def _lazy_again(result: Any, handles: _Handles) -> Any:
    """Turns a view of fetched values into the same view of their handle."""
    if (handle := _handle_behind(result, handles)) is None:
        return result
    with torch.set_grad_enabled(result.requires_grad):
        base = handle if result.requires_grad else handle.detach()
        base = base if base.dtype is result.dtype else base.view(result.dtype)
        return base.as_strided(*_layout(result))


def _saving_handles(handles: _Handles) -> contextlib.AbstractContextManager[None]:
    """Has autograd save a weight as its handle. Other tensors go to any hooks that are in force."""
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return contextlib.nullcontext()
    outer = torch._C._autograd._top_saved_tensors_default_hooks(False)

    # Autograd keeps this function until backward, so it must not refer to fetched values.
    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if (handle := _handle_behind(tensor, handles)) is not None:
            return _SavedWeight(handle, tensor)
        if outer is None:
            return _Saved(tensor.detach())
        packed = outer[0](tensor)
        return lambda: outer[1](packed)

    return torch.autograd.graph.saved_tensors_hooks(pack, _unpack)


@_disable_dynamo
def _unpack(saved: Callable[[], Tensor]) -> Tensor:
    return saved()


class _Saved:
    """Checks the tensor's version, as autograd does only when there are no hooks."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._saved_version = tensor._version

    def __call__(self) -> Tensor:
        tensor = self._tensor
        if tensor._version != self._saved_version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {list(tensor.shape)} is at version "
                f"{tensor._version}; expected version {self._saved_version} instead"
            )
        return tensor


class _SavedWeight(_Saved):
    def __init__(self, handle: LazyTensor, view: Tensor) -> None:
        super().__init__(handle)
        self._dtype = view.dtype
        self._layout = _layout(view)

    def __call__(self) -> Tensor:
        shape, strides, offset = self._layout
        with unobserved():
            values = borrow(super().__call__())
            view = values.new_empty(0, dtype=self._dtype)
            return view.set_(values.untyped_storage(), offset, shape, strides)

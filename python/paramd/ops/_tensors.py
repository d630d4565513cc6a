"""Checks torch's tensors, and hands their memory to the kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from paramd import _kernels
from paramd._tensors.deferred import DeferredParameter, load
from paramd._tensors.lazy import LazyTensor, borrow

_Function = TypeVar("_Function", bound=Callable[..., Any])

_DTYPES = {
    torch.float32: _kernels.FloatType.F32,
    torch.bfloat16: _kernels.FloatType.BF16,
    torch.float16: _kernels.FloatType.F16,
}
_ORDINARY = (Tensor, nn.Parameter)
_LARGE_BYTES = 1 << 20


class Computed(Tensor):
    """A subclass without memory of its own, which can give a kernel its values."""

    def computed(self) -> Tensor:
        raise NotImplementedError


_READABLE = (LazyTensor, Computed, DeferredParameter)


def _objection(tensor: object) -> str | None:
    if not isinstance(tensor, Tensor):
        return f"is a {type(tensor).__name__}, not a tensor"
    if tensor.dtype not in _DTYPES:
        return f"is {tensor.dtype}, not float32, bfloat16 or float16"
    if not (tensor.is_cuda or tensor.is_cpu):
        return f"is on {tensor.device}, not on the CPU or a CUDA GPU"
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "is sparse or nested"
    if type(tensor) not in _ORDINARY and not isinstance(tensor, _READABLE):
        return f"is a {type(tensor).__name__}, whose memory the kernels cannot read"
    return None


def supports(*tensors: object) -> bool:
    return not any(map(_objection, tensors))


def check(operation: str, **tensors: Tensor | None) -> None:
    """Raises unless the tensors suit the kernels and share a device. Only the first is required."""
    first = ""
    for name, tensor in tensors.items():
        if tensor is None and first:
            continue
        if objection := _objection(tensor):
            raise TypeError(f"{operation}: {name} {objection}")
        assert tensor is not None
        if not first:
            first, device = name, tensor.device
        elif tensor.device != device:
            raise ValueError(f"{operation}: {name} is on {tensor.device}, but {first} on {device}")


def values(tensor: Tensor) -> Tensor:
    """Returns an ordinary tensor to read. For a parameter on the shards, use it for one call."""
    if torch.compiler.is_dynamo_compiling():  # A graph has only ordinary tensors.
        return tensor
    if type(tensor) not in _ORDINARY:
        tensor = tensor.computed() if isinstance(tensor, Computed) else borrow(load(tensor))
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def rows(tensor: Tensor) -> Tensor:
    """Returns the values as evenly spaced, contiguous rows. It copies only if it must."""
    tensor = values(tensor)
    if tensor.is_contiguous():
        return tensor
    matrix = tensor.reshape(-1, tensor.shape[-1])
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def new(
    like: Tensor, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] = ()
) -> Tensor:
    """Allocates an uninitialised tensor on the device of `like`. `strides` must leave no gaps."""
    if like.is_cpu and dtype in _DTYPES and math.prod(shape) * dtype.itemsize >= _LARGE_BYTES:
        return _kernels.new_output(_DTYPES[dtype], shape, strides)
    if strides:
        return torch.empty_strided(shape, strides, dtype=dtype, device=like.device)
    return torch.empty(shape, dtype=dtype, device=like.device)


def arrays(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else to_dlpack(tensor) for tensor in tensors]


def launcher(tensor: Tensor) -> _kernels.Launcher:
    if tensor.is_cpu:
        return _kernels.Launcher.on_cpu(torch.get_num_threads())
    gpu = tensor.get_device()
    return _kernels.Launcher.on_gpu(gpu, torch._C._cuda_getCurrentRawStream(gpu))


def first_order(backward: _Function) -> _Function:
    """Refuses a backward pass that should itself be differentiable.

    torch's once_differentiable lets one through if the upstream gradient is a constant, and the
    second derivative then lacks a term.
    """

    def checked(ctx: Any, *gradients: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("paramd.ops has no second derivatives, which create_graph asks for")
        return backward(ctx, *map(_with_memory, gradients))

    return checked  # type: ignore[return-value]


def _with_memory(gradient: Tensor | None) -> Tensor | None:
    """Some of torch's derivatives, such as that of sgn, are zeros that have no memory."""
    if gradient is None or torch.compiler.is_compiling() or not gradient._is_zerotensor():
        return gradient
    return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)

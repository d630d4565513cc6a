"""RMSNorm and LayerNorm."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from paramd._kernels import STATISTICS_PER_ROW, NormForm
from paramd.ops._tensors import arrays, check, first_order, launcher, new, rows


@_disable_dynamo
def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float | None = None, *, gemma: bool = False
) -> Tensor:
    """RMSNorm over the last dimension. `eps` defaults to float32's epsilon, as in torch.

    Llama's form rounds to x's dtype and then multiplies by `weight`, which may widen the result.
    Gemma's multiplies by 1 + `weight`, and then rounds to x's dtype.
    """
    _check("rms_norm", x, weight=weight)
    dtype = x.dtype if gemma or weight is None else torch.promote_types(x.dtype, weight.dtype)
    form = NormForm.GEMMA if gemma else NormForm.LLAMA
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    y: Tensor = _Norm.apply(x, weight, None, form, float(eps), dtype)
    return y


@_disable_dynamo
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """LayerNorm over the last dimension. It gives x's dtype, or float32 under CUDA's autocast."""
    _check("layer_norm", x, weight=weight, bias=bias)
    dtype = torch.float32 if x.is_cuda and torch.is_autocast_enabled("cuda") else x.dtype
    y: Tensor = _Norm.apply(x, weight, bias, NormForm.LAYER, float(eps), dtype)
    return y


def _check(operation: str, x: Tensor, **parameters: Tensor | None) -> None:
    check(operation, x=x, **parameters)
    if x.ndim == 0:
        raise ValueError(f"{operation}: x has no dimension to normalise")
    for name, parameter in parameters.items():
        if parameter is not None and parameter.shape != x.shape[-1:]:
            raise ValueError(
                f"{operation}: {name} has the shape {list(parameter.shape)}, but x's rows have "
                f"{x.shape[-1]} elements"
            )


def _vector(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else rows(parameter)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        form: NormForm,
        eps: float,
        dtype: torch.dtype,
    ) -> Tensor:
        y = new(x, x.shape, dtype)
        statistics = new(x, (math.prod(x.shape[:-1]), STATISTICS_PER_ROW), torch.float32)
        launcher(x).norm_forward(
            form, eps, *arrays(rows(x), _vector(weight), _vector(bias), y, statistics)
        )
        ctx.save_for_backward(x, weight, statistics)
        ctx.form, ctx.bias_dtype = form, None if bias is None else bias.dtype
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, statistics = ctx.saved_tensors
        _, wants_weight, wants_bias, *_ = ctx.needs_input_grad
        width = x.shape[-1]
        dx = new(x, x.shape, x.dtype)
        dweight = new(x, (width,), weight.dtype) if wants_weight else None
        dbias = new(x, (width,), ctx.bias_dtype) if wants_bias else None
        launch = launcher(x)
        floats = (wants_weight + wants_bias) * launch.norm_workspace(statistics.shape[0], width)
        workspace = new(x, (floats,), torch.float32)
        inputs = (rows(x), _vector(weight), statistics, rows(dy))
        launch.norm_backward(ctx.form, *arrays(*inputs, dx, dweight, dbias, workspace))
        return dx, dweight, dbias, None, None, None

"""RMSNorm and LayerNorm."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from paramd._kernels import STATISTICS_PER_ROW, NormForm
from paramd.ops._operators import operator
from paramd.ops._tensors import arrays, check, first_order, launcher, new, rows


def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float | None = None, *, gemma: bool = False
) -> Tensor:
    """RMSNorm over the last dimension. `eps` defaults to float32's epsilon, as in torch.

    Llama's form rounds to x's dtype and then multiplies by `weight`, which may widen the result.
    Gemma's multiplies by 1 + `weight`, and then rounds to x's dtype.
    """
    _check("rms_norm", x, weight=weight)
    dtype = x.dtype if gemma or weight is None else torch.promote_types(x.dtype, weight.dtype)
    form = "GEMMA" if gemma else "LLAMA"
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    y: Tensor = _Norm.apply(x, weight, None, form, float(eps), dtype)
    return y


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """LayerNorm over the last dimension. It gives x's dtype, or float32 under CUDA's autocast."""
    _check("layer_norm", x, weight=weight, bias=bias)
    dtype = torch.float32 if x.is_cuda and torch.is_autocast_enabled("cuda") else x.dtype
    y: Tensor = _Norm.apply(x, weight, bias, "LAYER", float(eps), dtype)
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


def _statistics_shape(x: Tensor) -> tuple[int, int]:
    return math.prod(x.shape[:-1]), STATISTICS_PER_ROW


def _forward_results(x: Tensor, dtype: torch.dtype, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(_statistics_shape(x), dtype=torch.float32)


@operator("norm", _forward_results)
def _forward(
    x: Tensor, dtype: torch.dtype, weight: Tensor | None, bias: Tensor | None, form: str, eps: float
) -> tuple[Tensor, Tensor]:
    y, statistics = new(x, x.shape, dtype), new(x, _statistics_shape(x), torch.float32)
    launcher(x).norm_forward(
        NormForm[form], eps, *arrays(rows(x), _vector(weight), _vector(bias), y, statistics)
    )
    return y, statistics


def _backward_results(
    x: Tensor, weight_dtype: torch.dtype | None, bias_dtype: torch.dtype | None, *_: object
) -> list[Tensor]:
    dtypes = filter(None, (weight_dtype, bias_dtype))
    return [x.new_empty(x.shape), *(x.new_empty(x.shape[-1], dtype=each) for each in dtypes)]


@operator("norm_backward", _backward_results)
def _backward(
    x: Tensor,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    weight: Tensor | None,
    statistics: Tensor,
    dy: Tensor,
    form: str,
) -> list[Tensor]:
    """Gives the gradient of x, and then those of the parameters whose dtypes are given."""
    width = x.shape[-1]
    dx = new(x, x.shape, x.dtype)
    dweight = None if weight_dtype is None else new(x, (width,), weight_dtype)
    dbias = None if bias_dtype is None else new(x, (width,), bias_dtype)
    wanted = [each for each in (dweight, dbias) if each is not None]
    launch = launcher(x)
    floats = len(wanted) * launch.norm_workspace(statistics.shape[0], width)
    workspace = new(x, (floats,), torch.float32)
    inputs = (rows(x), _vector(weight), statistics, rows(dy))
    launch.norm_backward(NormForm[form], *arrays(*inputs, dx, dweight, dbias, workspace))
    return [dx, *wanted]


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        form: str,
        eps: float,
        dtype: torch.dtype,
    ) -> Tensor:
        y, statistics = _forward(x, dtype, weight, bias, form, eps)
        ctx.save_for_backward(x, weight, statistics)
        ctx.form, ctx.bias_dtype = form, None if bias is None else bias.dtype
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, statistics = ctx.saved_tensors
        _, wants_weight, wants_bias, *_ = ctx.needs_input_grad
        dtypes = weight.dtype if wants_weight else None, ctx.bias_dtype if wants_bias else None
        dx, *rest = _backward(x, *dtypes, weight, statistics, dy, ctx.form)
        dweight, dbias = rest[0] if wants_weight else None, rest[-1] if wants_bias else None
        return dx, dweight, dbias, None, None, None

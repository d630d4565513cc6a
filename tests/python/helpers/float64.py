"""Compares an op, and its gradients, with a formula evaluated in float64."""

import os

import pytest
import torch

DEVICE = torch.device(os.environ.get("PARAMD_TEST_DEVICE", "cpu"))
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="PARAMD_TEST_DEVICE names no GPU")

F32, BF16, F16 = DTYPES = torch.float32, torch.bfloat16, torch.float16
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)

# What float32 arithmetic may add, as a share of the largest value: 32 of its roundings.
NOISE = 2.0**-19


def random(*shape, dtype=F32, scale=1.0):
    return (torch.randn(shape) * scale).to(DEVICE, dtype)


def assert_rounded(actual, exact, roundings=1, dtype=None):
    """`actual` is `exact`, but for that many roundings to `dtype`. NaN and infinity must match."""
    info = torch.finfo(dtype or actual.dtype)
    finite = exact[exact.isfinite()]
    largest = finite.abs().max().item() if finite.numel() else 0
    torch.testing.assert_close(
        actual.double(),
        exact,
        rtol=1.01 * roundings * info.eps / 2,
        atol=NOISE * largest + roundings * info.smallest_normal * info.eps,
        equal_nan=True,
    )


def run(function, inputs, upstream=None):
    """Gives the results, the gradients of `inputs`, and the upstream gradients that it chose."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    results = function(*leaves)
    results = list(results) if isinstance(results, tuple) else [results]
    upstream = upstream or [random(*each.shape, dtype=each.dtype) for each in results]
    cast = [gradient.to(result.dtype) for gradient, result in zip(upstream, results, strict=True)]
    return results, list(torch.autograd.grad(results, leaves, cast)), upstream


def compare(op, formula, *inputs, roundings=1, inner_dtype=None):
    """`roundings` and `inner_dtype` are for results, some of which round on the way by design."""
    before = [each.clone() for each in inputs]
    results, gradients, upstream = run(op, inputs)
    torch.testing.assert_close(list(inputs), before, rtol=0, atol=0, equal_nan=True)
    exact_results, exact_gradients, _ = run(formula, [each.double() for each in inputs], upstream)
    for result, exact in zip(results, exact_results, strict=True):
        assert_rounded(result, exact, roundings, inner_dtype)
    for gradient, exact in zip(gradients, exact_gradients, strict=True):
        assert_rounded(gradient, exact)
    return results[0]


def relative_error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()

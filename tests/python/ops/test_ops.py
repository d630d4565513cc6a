"""The norms, the gated units and RoPE, on $PARAMD_TEST_DEVICE."""

import itertools
import math
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from float64 import BF16, DEVICE, DTYPES, F16, F32, compare, each_dtype, needs_gpu, random, run
from paramd import ops

EPS = 1e-5
# Partial vectors, teams of every size, several bands, and rows wider than a block holds.
SHAPES = [
    (1,),
    (3, 7),
    (2, 5, 64),
    (37, 129),
    (300, 896),
    (1100, 2048),
    (9, 8192),
    (700, 8200),
    (2, 1_000_001),
]


def normalised(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS)


def rotated(x, cos, sin):
    width = cos.shape[-1]
    cos, sin = cos.double().unsqueeze(-3), sin.double().unsqueeze(-3)
    low, high = x[..., :width].chunk(2, -1)
    return torch.cat([x[..., :width] * cos + torch.cat([-high, low], -1) * sin, x[..., width:]], -1)


def compare_llama(x, weight):
    return compare(
        partial(ops.rms_norm, eps=EPS),
        lambda x, weight: normalised(x) * weight,
        *(x, weight),
        roundings=2,
        inner_dtype=x.dtype,
    )


def compare_gemma(x, weight):
    op = partial(ops.rms_norm, eps=EPS, gemma=True)
    return compare(op, lambda x, weight: normalised(x) * (1 + weight), x, weight)


def compare_layer(x, weight):
    bias = random(*weight.shape, dtype=weight.dtype)
    return compare(ops.layer_norm, lambda x, *p: F.layer_norm(x, weight.shape, *p), x, weight, bias)


def compare_glu(op, activation, gate, up):
    formula = lambda gate, up: activation(gate) * up  # noqa: E731
    return compare(op, formula, gate, up, roundings=2, inner_dtype=gate.dtype)


def compare_rope(q, k, cos, sin):
    formula = lambda *both: tuple(rotated(each, cos, sin) for each in both)  # noqa: E731
    return compare(lambda q, k: ops.rope(q, k, cos, sin), formula, q, k)


each_norm = pytest.mark.parametrize("compare_norm", [compare_llama, compare_gemma, compare_layer])
each_glu = pytest.mark.parametrize(
    ("op", "activation"),
    [(ops.swiglu, F.silu), (ops.geglu, partial(F.gelu, approximate="tanh"))],
    ids=["swiglu", "geglu"],
)


def layouts(dtype):
    """Tensors of [6, 5, 24] that are not contiguous, or not aligned."""
    yield random(6, 5, 48, dtype=dtype)[..., :24]
    yield random(6, 5, 48, dtype=dtype)[..., ::2]
    yield random(6, 5, 25, dtype=dtype)[..., 1:]
    yield random(24, 5, 6, dtype=dtype).permute(2, 1, 0)
    yield random(5, 6, 24, dtype=dtype).transpose(0, 1)
    yield random(24, dtype=dtype).expand(6, 5, 24)
    yield random(721, dtype=dtype)[1:].view(6, 5, 24)
    yield torch._neg_view(random(6, 5, 24, dtype=dtype))


@each_norm
@each_dtype
def test_norms(compare_norm, dtype):
    for shape in SHAPES[1:]:
        compare_norm(random(*shape, dtype=dtype, scale=3) + 1, random(shape[-1], dtype=dtype))
    for x in layouts(dtype):
        compare_norm(x, random(48, dtype=dtype)[::2])
    for shape in [(0, 8), (3, 0, 8), (4, 0)]:
        compare_norm(random(*shape, dtype=dtype), random(shape[-1], dtype=dtype))


@each_norm
def test_norms_take_mixed_dtypes(compare_norm):
    for x_dtype, weight_dtype in itertools.permutations(DTYPES, 2):
        y = compare_norm(random(9, 72, dtype=x_dtype), random(72, dtype=weight_dtype))
        assert y.dtype is (F32 if compare_norm is compare_llama else x_dtype)


def test_norms_default_to_what_torch_does():
    x = random(5, 33, scale=1e-3)
    compare(ops.rms_norm, lambda x: F.rms_norm(x, [33], eps=2.0**-23), x)
    compare(ops.layer_norm, lambda x: F.layer_norm(x, [33]), x)
    torch.testing.assert_close(ops.rms_norm(x), F.rms_norm(x, [33]))
    with torch.autocast(DEVICE.type, BF16):
        assert ops.layer_norm(x.to(BF16)).dtype is F.layer_norm(x.to(BF16), [33]).dtype


def test_layer_norm_keeps_its_digits_far_from_zero():
    x = random(4, 1000) + 1000
    torch.testing.assert_close(
        ops.layer_norm(x).double(), F.layer_norm(x.double(), [1000]), rtol=0, atol=1e-3
    )


def test_a_bias_alone_can_be_trained():
    x, weight = random(70, 900), random(900)
    formula = lambda bias: F.layer_norm(x.double(), [900], weight.double(), bias)  # noqa: E731
    compare(lambda bias: ops.layer_norm(x, weight, bias), formula, random(900))


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_16_bits_are_rounded_where_transformers_rounds_them(dtype):
    x, other = random(64, 512, dtype=dtype), random(512, dtype=dtype)
    for ours, theirs in [
        (ops.rms_norm(x, other, EPS), other * normalised(x.float()).to(dtype)),
        (ops.rms_norm(x, other, EPS, gemma=True), normalised(x.float()) * (1 + other.float())),
        (ops.swiglu(x, other.expand_as(x)), F.silu(x) * other),
    ]:
        # Rounding elsewhere changes a quarter of them. Float32's own noise changes a few.
        assert (ours != theirs.to(dtype)).float().mean() < 0.002


@each_glu
@each_dtype
def test_gated_units(op, activation, dtype):
    for shape in [(), (0, 8), (4, 0), (100_003,), *SHAPES[:5]]:
        compare_glu(
            op, activation, random(*shape, dtype=dtype, scale=4), random(*shape, dtype=dtype)
        )
    for gate, up in zip(layouts(dtype), reversed(list(layouts(dtype))), strict=True):
        compare_glu(op, activation, gate, up)
    compare_glu(op, activation, random(9, 40, dtype=dtype), random(9, 40))


@each_glu
@each_dtype
def test_gated_units_of_two_halves(op, activation, dtype):
    def formula(both):
        gate, up = both.chunk(2, -1)
        return activation(gate) * up

    for both in [
        *(random(*shape, dtype=dtype) for shape in [(6,), (0, 4), (3, 70, 256)]),
        *layouts(dtype),
    ]:
        compare(op, formula, both, roundings=2)


@each_glu
def test_gated_units_are_accurate_in_their_tails(op, activation):
    gate = torch.tensor([-1e12, -300, -60, -5, -1e-20, 0, 1e-20, 60, 1e12], device=DEVICE)
    ones = [torch.ones_like(gate)]
    (y,), (slope, _), _ = run(op, [gate, ones[0]], ones)
    (exact,), (exact_slope,), _ = run(activation, [gate.double()], ones)
    torch.testing.assert_close(
        [y.double(), slope.double()], [exact, exact_slope], rtol=2e-5, atol=1e-38
    )


@each_dtype
@pytest.mark.parametrize(
    ("width", "table"),
    [(64, (2, 9, 64)), (64, (1, 9, 64)), (128, (9, 32)), (10, (2, 9, 10)), (7, (1, 9, 2))],
)
def test_rope(dtype, width, table):
    cos, sin = random(*table, dtype=dtype), random(*table, dtype=dtype)
    q, k, _ = random(2, 9, 7, width, dtype=dtype).transpose(1, 2).split([4, 2, 1], 1)
    assert compare_rope(q, k, cos, sin).transpose(1, 2).is_contiguous()
    assert compare_rope(q.contiguous(), k.mT.contiguous().mT, cos, sin).is_contiguous()
    assert compare_rope(q, k, cos.float(), sin.float()).dtype is F32
    compare_rope(q, k[:, :0], cos, sin)
    compare_rope(q[:, :, :0], k[:, :, :0], cos[..., :0, :], sin[..., :0, :])


def test_rope_over_many_tokens():
    compare_rope(
        *(
            random(*shape, dtype=BF16)
            for shape in [(3, 14, 500, 64), (3, 2, 500, 64), (1, 500, 64), (1, 500, 64)]
        )
    )


def every_op(rows, dtype=F32):
    """Each op as a function of one [rows, 64] tensor, whose rows do not affect each other."""
    weight, up = random(64, dtype=dtype), random(1, 64, dtype=dtype)
    table = random(1, 1, 64, dtype=dtype)
    labels = torch.full((rows,), 3, device=DEVICE)
    return {
        "rms_norm": lambda x: ops.rms_norm(x, weight),
        "layer_norm": lambda x: ops.layer_norm(x, weight, weight),
        "swiglu": lambda x: ops.swiglu(x, up.expand_as(x)),
        "geglu": lambda x: ops.geglu(x, up.expand_as(x)),
        "rope": lambda x: ops.rope(x[:, None, None], x[:, None, None][:, :0], table, table)[0],
        "cross_entropy": lambda x: ops.cross_entropy(x, labels[: len(x)], reduction="none"),
    }


each_op = pytest.mark.parametrize("name", every_op(0))


@each_op
@each_dtype
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_and_infinity_stay_visible_and_in_their_row(name, dtype, poison):
    op, x = every_op(3, dtype)[name], random(3, 64, dtype=dtype)
    (y,), _, upstream = run(op, [x])
    upstream[0].view(3, -1)[1, -1] = poison
    _, (from_upstream,), _ = run(op, [x], upstream)
    x[1, 62] = poison
    for tensor in (op(x), from_upstream):
        assert tensor.reshape(3, -1).isfinite().all(1).tolist() == [True, False, True]
    assert torch.equal(op(x)[::2], y[::2])


@each_op
def test_nothing_that_autograd_holds_is_overwritten(name):
    op, x = every_op(5)[name], random(5, 64).requires_grad_()
    saved = x.exp()  # Whose backward needs its result.
    y = op(saved)
    upstream = random(*y.shape)
    kept = [each.clone() for each in (saved, y, upstream)]
    first, second = (torch.autograd.grad(y, x, upstream, retain_graph=True)[0] for _ in range(2))
    torch.testing.assert_close([first, saved, y, upstream], [second, *kept], rtol=0, atol=0)


@each_op
def test_an_upstream_gradient_may_be_zeros_without_memory(name):
    _, (dx,), _ = run(lambda x: every_op(3)[name](x).sgn(), [random(3, 64)])
    assert not dx.count_nonzero()


@each_op
def test_second_derivatives_are_refused(name):
    x = random(5, 64).requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(every_op(5)[name](x).sum(), x, create_graph=True)


@each_op
def test_ops_run_in_inference_mode_and_inside_compiled_code(name):
    op, x = every_op(5)[name], random(5, 64)
    with torch.inference_mode():
        expected = op(x + 1)
    assert torch.equal(torch.compile(lambda x: op(x + 1), backend="eager")(x), expected)


def test_memory_is_reused_only_once_no_view_holds_it():
    gate, up = random(512, 1024), random(512, 1024)
    first = ops.swiglu(gate, up)
    address, view, expected = first.data_ptr(), first[3], first[3].clone()
    del first
    second = ops.swiglu(up, gate)
    assert torch.equal(view, expected)
    del view
    assert ops.swiglu(up, gate).data_ptr() == address != second.data_ptr()


def test_results_do_not_depend_on_the_threads():
    inputs = [random(3000, 96), random(96), random(96)]
    alone = run(ops.layer_norm, inputs)
    torch.set_num_threads(3)
    try:
        shared = run(ops.layer_norm, inputs, alone[2])
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(shared, alone, rtol=0, atol=0)


@needs_gpu
@each_op
def test_offsets_past_two_to_the_thirty_one(name):
    rows = 2**25 + 3
    op = every_op(rows, BF16)[name]
    x = torch.randn(rows, 64, dtype=BF16, device=DEVICE, requires_grad=True)
    y = op(x)
    upstream = torch.randn_like(y)
    (dx,) = torch.autograd.grad(y, x, upstream)
    (alone,), (dalone,), _ = run(op, [x[-5:].clone()], [upstream[-5:].clone()])
    assert torch.equal(y[-5:], alone)
    assert torch.equal(dx[-5:], dalone)


@needs_gpu
@each_op
def test_ops_run_on_the_current_stream(name):
    op, x = every_op(5)[name], random(5, 64)
    expected, late = op(x), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        assert torch.equal(op(late.copy_(x)), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ops.rms_norm(x.double()), TypeError, "rms_norm: x is torch.float64"),
        (lambda x: ops.rms_norm(None), TypeError, "x is a NoneType"),
        (lambda x: ops.rms_norm(x.to_sparse()), TypeError, "sparse"),
        (lambda x: ops.rms_norm(x, x[0].to("meta")), TypeError, "weight is on meta"),
        (lambda x: ops.rms_norm(x, x[0, :0]), ValueError, r"weight has the shape \[0\].* 8 el"),
        (lambda x: ops.layer_norm(x, None, x), ValueError, "bias has the shape"),
        (lambda x: ops.layer_norm(x[0, 0]), ValueError, "no dimension"),
        (lambda x: ops.swiglu(x, x[0]), ValueError, r"gate has the shape \[4, 8\], but up \[8\]"),
        (lambda x: ops.geglu(x[:, 1:]), ValueError, "no two halves"),
        (lambda x: ops.rope(x, x, x, x), ValueError, "batch, heads, tokens, width"),
        (lambda x: ops.rope(x[None, None], x[None, None], x[1:], x[1:]), ValueError, "cos and sin"),
        (lambda x: ops.rope(x[None, None], x[None, None], x[:, 1:], x[:, 1:]), ValueError, "even"),
        (lambda x: ops.rope(*[x[None, None]] * 2, x, x.requires_grad_()), ValueError, "gradient"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(random(4, 8))

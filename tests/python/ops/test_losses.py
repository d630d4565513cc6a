"""cross_entropy and linear_cross_entropy, on $PARAMD_TEST_DEVICE."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from float64 import (
    BF16,
    DEVICE,
    F16,
    F32,
    assert_rounded,
    compare,
    each_dtype,
    needs_gpu,
    random,
    relative_error,
    run,
)
from paramd import ops

each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
each_option = pytest.mark.parametrize(
    "options",
    [
        {},
        {"label_smoothing": 0.2, "ignore_index": 1},
        {"softcap": 5.0},
        {"z_loss": 0.01},
        {"weighted": True},
        {"weighted": True, "label_smoothing": 0.1, "softcap": 30.0, "z_loss": 0.001},
    ],
    ids=lambda options: "-".join(options) or "plain",
)


def labels_for(*shape, classes, ignore_index=-100):
    labels = torch.randint(classes, shape, device=DEVICE)
    labels.view(-1)[1::3] = ignore_index
    return labels


def formula(logits, labels, weight=None, *, softcap=None, z_loss=0, reduction="mean", **options):
    logits = logits.double() if softcap is None else softcap * (logits.double() / softcap).tanh()
    weight = logits.new_ones(logits.shape[-1]) if weight is None else weight.double()
    losses = F.cross_entropy(
        logits.flatten(0, -2), labels.flatten(), weight, reduction="none", **options
    )
    counted = labels != options.get("ignore_index", -100)
    label_weights = weight[labels * counted] * counted
    losses = losses.view(labels.shape)
    if z_loss:
        losses = losses + z_loss * label_weights * logits.logsumexp(-1) ** 2
    divisor = label_weights.sum() if reduction == "mean" else 1
    return losses if reduction == "none" else losses.sum() / divisor


def settings(options, shape, classes, reduction):
    options = {**options, "reduction": reduction}
    weight = random(classes).abs() + 0.1 if options.pop("weighted", False) else None
    ignore_index = options.get("ignore_index", -100)
    return labels_for(*shape, classes=classes, ignore_index=ignore_index), weight, options


@each_dtype
@each_reduction
@each_option
def test_cross_entropy(dtype, reduction, options):
    for *shape, classes in [(5, 3), (2, 7, 64), (11, 2049), (4, 50257), (4, 32000)]:
        labels, weight, given = settings(options, shape, classes, reduction)
        labels.view(-1)[0] = classes - 1
        loss = compare(
            lambda x: ops.cross_entropy(x, labels, weight, **given),  # noqa: B023
            lambda x: formula(x, labels, weight, **given),  # noqa: B023
            random(*shape, classes, dtype=dtype, scale=3),
        )
        assert loss.dtype is F32


def test_the_formula_is_torchs():
    logits, labels, weight = random(9, 5), labels_for(9, classes=5), random(5).abs()
    torch.testing.assert_close(
        ops.cross_entropy(logits, labels, weight, label_smoothing=0.3),
        F.cross_entropy(logits, labels, weight, label_smoothing=0.3),
    )


def test_shifted_and_strided_inputs():
    labels = labels_for(3, 9, classes=40)[:, 1:]
    for logits in (random(3, 9, 40)[:, :-1], random(40, 8, 3).permute(2, 1, 0)):
        compare(lambda x: ops.cross_entropy(x, labels.int()), lambda x: formula(x, labels), logits)


@pytest.mark.parametrize("offset", [-1e4, 1e4, 3e38])
def test_large_logits_lose_no_digits(offset):
    labels = labels_for(6, classes=5000)
    compare(
        lambda x: ops.cross_entropy(x, labels),
        lambda x: formula(x, labels),
        random(6, 5000) + offset,
    )


@each_dtype
def test_masked_classes(dtype):
    logits, labels = random(4, 9000, dtype=dtype), torch.tensor([8999, 8500, 0, 5], device=DEVICE)
    logits[:, :8300] = -math.inf
    logits[3] = -math.inf
    op, exact = (partial(f, labels=labels, reduction="none") for f in (ops.cross_entropy, formula))
    losses = compare(op, exact, logits)
    assert losses[2] == math.inf
    assert losses[3].isnan()


@each_dtype
def test_accuracy_takes_the_first_of_equal_logits(dtype):
    logits = random(40, 9001, dtype=dtype).round()
    labels = logits.argmax(1)
    labels[:10], labels[10:16] = -100, labels[10:16] + 1
    hidden = torch.eye(40, dtype=dtype, device=DEVICE)
    for loss, accuracy in (
        ops.cross_entropy(logits, labels, return_accuracy=True),
        ops.linear_cross_entropy(hidden, logits.T, labels, return_accuracy=True, chunk_tokens=7),
    ):
        assert accuracy.item() == pytest.approx(24 / 30)
        assert_rounded(loss, formula(logits, labels))


def head(*shape, width=24, classes=101, dtype=F32):
    scale = 2 / math.sqrt(width)
    return [
        random(*shape, width, dtype=dtype),
        random(classes, width, dtype=dtype, scale=scale),
        random(classes, dtype=dtype),
    ]


def fused(labels, **options):
    return lambda hidden, weight, *bias: ops.linear_cross_entropy(
        hidden, weight, labels, *bias, **options
    )


def unfused(labels, *class_weight, **options):
    return lambda *inputs: formula(F.linear(*inputs), labels, *class_weight, **options)


@each_reduction
@each_option
@pytest.mark.parametrize("chunk_tokens", [None, 1, 7])
def test_linear_cross_entropy(reduction, options, chunk_tokens):
    labels, weight, given = settings(options, (2, 19), 101, reduction)
    op = fused(labels, class_weight=weight, chunk_tokens=chunk_tokens, **given)
    compare(op, unfused(labels, weight, **given), *head(2, 19))


def test_linear_cross_entropy_of_strided_inputs_with_every_label_counted():
    labels = torch.randint(101, (3, 8), device=DEVICE)
    hidden, weight = random(3, 9, 24)[:, :-1], random(24, 101, scale=0.3).T
    compare(fused(labels, chunk_tokens=5), unfused(labels), hidden, weight)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("chunk_tokens", [None, 4])
@pytest.mark.parametrize("stored", ["narrow", "autocast", "mixed"])
def test_16_bit_products_are_as_accurate_as_torchs_however_many_the_chunks(
    dtype, chunk_tokens, stored
):
    labels = labels_for(600, classes=301)
    inputs = head(600, width=64, classes=301, dtype=dtype if stored == "narrow" else F32)
    if stored == "mixed":
        inputs[0] = inputs[0].to(dtype)
    upstream = [torch.tensor(1000 / 3, device=DEVICE)]
    exact = run(unfused(labels), [each.double() for each in inputs], upstream)
    with torch.autocast(DEVICE.type, dtype, enabled=stored != "narrow"):
        ours = run(fused(labels, chunk_tokens=chunk_tokens), inputs, upstream)
        torchs = run(lambda *x: F.cross_entropy(F.linear(*x).float(), labels), inputs, upstream)
    assert relative_error(ours[0][0], exact[0][0]) < torch.finfo(dtype).eps / 8
    for our, their, truth, source in zip(ours[1], torchs[1], exact[1], inputs, strict=True):
        assert our.dtype is source.dtype
        # The upstream gradient adds one rounding. A sum in 16 bits would err 5 times as much.
        assert relative_error(our, truth) < 1.5 * relative_error(their, truth)


def test_mixed_dtypes_without_autocast_are_promoted():
    labels, (hidden, weight, bias) = labels_for(9, classes=101), head(9)
    compare(fused(labels), unfused(labels), hidden, weight.to(BF16), bias.to(F16))


def test_a_loss_scale_saves_small_float16_gradients():
    labels, inputs = labels_for(64, classes=5000), head(64, classes=5000, dtype=F16)
    upstream = [torch.tensor(2.0**24, device=DEVICE)]
    _, ours, _ = run(fused(labels, num_items=100_000), inputs, upstream)
    exact = lambda *x: unfused(labels, reduction="sum")(*x) / 100_000  # noqa: E731
    _, truth, _ = run(exact, [each.double() for each in inputs], upstream)
    assert max(map(relative_error, ours, truth)) < 2e-3


def test_a_wide_adapter_on_a_float16_head_keeps_its_small_gradients():
    labels, (hidden, weight, _) = labels_for(2000, classes=101), head(2000, dtype=F16)
    adapter = [random(2000, 4), random(101, 4, scale=1e-4)]
    op = lambda *pair: ops.linear_cross_entropy(hidden, weight, labels, adapters=[pair])  # noqa: E731
    base = hidden.double() @ weight.double().T
    compare(op, lambda a, b: formula(base + a @ b.T, labels), *adapter)


@pytest.mark.parametrize("stored", [BF16, F32], ids=str)
def test_a_head_of_several_slabs(stored):
    labels, inputs = (
        labels_for(20, classes=50_001),
        head(20, width=96, classes=50_001, dtype=stored),
    )
    _, truth, upstream = run(unfused(labels), [each.double() for each in inputs])
    with torch.autocast(DEVICE.type, BF16):
        _, ours, _ = run(fused(labels, chunk_tokens=7), inputs, upstream)
    assert max(map(relative_error, ours, truth)) < torch.finfo(BF16).eps


@needs_gpu
def test_a_chunk_of_logits_past_two_to_the_thirty_one():
    tokens, classes = 2**14 + 3, 2**17
    labels, inputs = labels_for(tokens, classes=classes), head(tokens, classes=classes, dtype=BF16)
    labels.clamp_(min=0)
    op = fused(labels, reduction="none", chunk_tokens=tokens)
    (losses,), (dhidden, *_), (upstream,) = run(op, inputs)
    last = [each.double() for each in (inputs[0][-3:], *inputs[1:])]
    (exact,), (dexact, *_), _ = run(unfused(labels[-3:], reduction="none"), last, [upstream[-3:]])
    assert relative_error(losses[-3:], exact) < torch.finfo(BF16).eps
    assert relative_error(dhidden[-3:], dexact) < torch.finfo(BF16).eps


def test_num_items_is_not_rounded_to_the_default_dtype():
    logits, labels = random(3, 8), torch.arange(3, device=DEVICE)
    torch.set_default_dtype(BF16)
    try:
        loss = ops.cross_entropy(logits, labels, num_items=257.0)
    finally:
        torch.set_default_dtype(F32)
    torch.testing.assert_close(loss, F.cross_entropy(logits, labels, reduction="sum") / 257)


def test_adapters_add_to_the_logits():
    labels = labels_for(20, classes=101)
    compare(
        lambda h, w, a, b: ops.linear_cross_entropy(
            h, w, labels, adapters=[(a, b)], chunk_tokens=6
        ),
        lambda h, w, a, b: formula(h @ w.T + a @ b.T, labels),
        *head(20)[:2],
        *head(20, width=3)[:2],
    )


@each_reduction
@each_dtype
@pytest.mark.parametrize("tokens", [0, 9])
def test_with_every_label_ignored_all_is_zero(reduction, dtype, tokens):
    labels = torch.full((tokens,), -100, device=DEVICE)
    inputs, weight = head(tokens, dtype=dtype), random(101).abs()
    variants = [{}, {"label_smoothing": 0.1, "z_loss": 0.1}]
    variants += [{"num_items": 0}] * (reduction == "mean")
    for options in ({"reduction": reduction, **each} for each in variants):
        for op in (
            fused(labels, **options),
            fused(labels, class_weight=weight, **options),
            lambda *x: ops.cross_entropy(F.linear(*x), labels, weight, **options),  # noqa: B023
        ):
            results, gradients, _ = run(op, inputs)
            assert not any(each.count_nonzero() for each in results + gradients)
    assert ops.linear_cross_entropy(*inputs[:2], labels, return_accuracy=True).accuracy == 0


def test_a_chunks_worth_of_tokens_may_be_ignored():
    labels = torch.randint(101, (24,), device=DEVICE)
    labels[8:16] = -100
    compare(fused(labels, chunk_tokens=8), unfused(labels), *head(24))


@pytest.mark.parametrize("num_items", [50, torch.tensor(50), torch.tensor([50])])
def test_num_items_divides_the_sum(num_items):
    labels = labels_for(9, classes=101)
    exact = lambda *x: unfused(labels, reduction="sum")(*x) / 50  # noqa: E731
    compare(fused(labels, num_items=num_items), exact, *head(9))
    compare(
        lambda *x: ops.cross_entropy(F.linear(*x), labels, num_items=num_items), exact, *head(9)
    )


@pytest.mark.parametrize("poisoned", range(3))
def test_nan_stays_visible(poisoned):
    inputs = head(9)
    inputs[poisoned].view(-1)[0] = math.nan
    (loss,), gradients, _ = run(fused(labels_for(9, classes=101), softcap=9.0), inputs)
    assert all(each.isnan().any() for each in (loss, *gradients))


def test_a_second_backward_adds_the_same_gradients():
    labels, inputs = torch.randint(101, (9,), device=DEVICE), head(9)
    _, once, _ = run(fused(labels), inputs, [torch.ones((), device=DEVICE)])
    loss = fused(labels)(*(each.requires_grad_() for each in inputs))
    (3 * loss).backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close([each.grad for each in inputs], [4 * each for each in once])


class Work(TorchDispatchMode):
    """Counts the products' multiplications, and notes the largest tensor made."""

    multiplications = largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            left, right = [arg for arg in args if isinstance(arg, torch.Tensor)][-2:]
            self.multiplications += left.numel() * right.shape[1]
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize(("trained", "products"), [((), 1), ((0,), 2), ((0, 1), 3)])
def test_only_what_is_wanted_is_computed_and_never_all_the_logits(trained, products):
    inputs = head(12_000, width=4, classes=4096)[:2]
    labels = labels_for(12_000, classes=4096)
    with Work() as work:
        loss = fused(labels)(*(x.requires_grad_(i in trained) for i, x in enumerate(inputs)))
        if trained:
            loss.backward()
    assert work.multiplications == products * 8000 * 4 * 4096
    assert work.largest <= 2048 * 4096
    with Work() as work, torch.no_grad():
        fused(labels)(*inputs)
    assert work.multiplications == 8000 * 4 * 4096


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": torch.tensor([0, 101])}, IndexError, "label 101 is neither one of the 101"),
        ({"labels": torch.tensor([-1, 0])}, IndexError, "label -1 is neither"),
        ({"labels": torch.tensor([0])}, ValueError, r"labels have the shape \[1\]"),
        ({"labels": torch.tensor([0.0, 1])}, TypeError, "class indices, not torch.float32"),
        ({"weight": torch.zeros(0)}, ValueError, r"weight must be .* not \[0\]"),
        ({"bias": torch.zeros(1)}, ValueError, r"101 classes have a bias of shape \[1\]"),
        ({"class_weight": torch.ones(3)}, ValueError, "101 classes have weights of shape"),
        ({"reduction": "avg"}, ValueError, "reduction is 'avg'"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
        ({"z_loss": math.nan}, ValueError, "z_loss is nan"),
        ({"num_items": 3, "reduction": "sum"}, ValueError, "num_items divides a mean"),
        ({"chunk_tokens": 0}, ValueError, "chunk_tokens is 0"),
    ],
)
def test_mistakes_are_named(change, error, message):
    hidden, weight, _ = head(2)
    given = {"hidden": hidden, "weight": weight, "labels": torch.tensor([0, 1])} | change
    with pytest.raises(error, match=message):
        ops.linear_cross_entropy(
            **{k: v.to(DEVICE) if torch.is_tensor(v) else v for k, v in given.items()}
        )


def test_a_label_out_of_range_on_the_cpu_is_named():
    with pytest.raises(IndexError, match="cross_entropy: the label 5 is neither one of the 5"):
        ops.cross_entropy(torch.zeros(1, 5), torch.tensor([5]))

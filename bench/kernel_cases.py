"""The training kernels' inputs, and how each contender computes them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from paramd import ops

EPS = 1e-6


@dataclass(frozen=True)
class Sizes:
    name: str
    tokens: int
    loss_tokens: int
    head_tokens: int  # For the fused linear cross-entropy.
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    vocabulary: int
    layers: int


QWEN2_05B = Sizes("Qwen2-0.5B", 4096, 4096, 2048, 896, 4864, 14, 2, 151936, 24)
LLAMA3_8B = Sizes("Llama-3-8B", 32768, 8192, 8192, 4096, 14336, 32, 8, 128256, 32)
TINY = Sizes("a tiny model", 64, 64, 64, 64, 128, 4, 2, 256, 1)


@dataclass(frozen=True)
class Case:
    inputs: Callable[[], list[Tensor]]  # Those that require a gradient get one.
    paramd: Callable[..., Any]
    eager: Callable[..., Any]  # As Transformers writes it.
    liger: Callable[..., Any]
    moved_elements: int  # The fewest that two separate passes read and write; 0 if products rule.


def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Without AVX-512, torch's bfloat16 products are up to 100 times slower than float32's."""
    return dtype is not torch.bfloat16 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    def rotate(x: Tensor) -> Tensor:
        half = x.shape[-1] // 2
        return x * cos[:, None] + torch.cat((-x[..., half:], x[..., :half]), -1) * sin[:, None]

    return rotate(q), rotate(k)


def _liger(name: str, **options: Any) -> Callable[..., Any]:
    def call(*inputs: Tensor) -> Any:
        from liger_kernel.transformers import functional

        return getattr(functional, f"liger_{name}")(*inputs, **options)

    return call


def cases(sizes: Sizes, dtype: torch.dtype, device: str) -> dict[str, Case]:
    tokens, hidden, vocabulary = sizes.tokens, sizes.hidden, sizes.vocabulary
    head_width = hidden // sizes.heads

    def random(*shape: int, scale: float = 1) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device).normal_(std=scale).requires_grad_()

    def labels(count: int) -> Tensor:
        return torch.randint(vocabulary, (count,), device=device)

    def rope_inputs() -> list[Tensor]:
        angles = torch.rand(1, tokens // 4, head_width // 2, device=device).repeat(1, 1, 2) * 6
        operands = [
            random(4, tokens // 4, heads, head_width).detach().transpose(1, 2).requires_grad_()
            for heads in (sizes.heads, sizes.key_heads)
        ]
        return [*operands, angles.cos().to(dtype), angles.sin().to(dtype)]

    def gated(name: str, activation: Callable[[Tensor], Tensor]) -> Case:
        return Case(
            lambda: [random(tokens, sizes.intermediate) for _ in range(2)],
            getattr(ops, name),
            lambda gate, up: activation(gate) * up,
            _liger(name),
            8 * tokens * sizes.intermediate,
        )

    return {
        "rms_norm": Case(
            lambda: [random(tokens, hidden), random(hidden)],
            partial(ops.rms_norm, eps=EPS),
            _rms_norm,
            _liger("rms_norm", eps=EPS),
            5 * tokens * hidden,
        ),
        "layer_norm": Case(
            lambda: [random(tokens, hidden), random(hidden), random(hidden)],
            partial(ops.layer_norm, eps=EPS),
            lambda x, weight, bias: F.layer_norm(x, (hidden,), weight, bias, EPS),
            _liger("layer_norm", eps=EPS),
            5 * tokens * hidden,
        ),
        "rope": Case(
            rope_inputs,
            ops.rope,
            _rope,
            _liger("rope"),
            4 * tokens * (sizes.heads + sizes.key_heads) * head_width,
        ),
        "swiglu": gated("swiglu", F.silu),
        "geglu": gated("geglu", partial(F.gelu, approximate="tanh")),
        "cross_entropy": Case(
            lambda: [random(sizes.loss_tokens, vocabulary), labels(sizes.loss_tokens)],
            ops.cross_entropy,
            lambda logits, targets: F.cross_entropy(logits.float(), targets),
            _liger("cross_entropy"),
            3 * sizes.loss_tokens * vocabulary,
        ),
        "linear_cross_entropy": Case(
            lambda: [
                random(sizes.head_tokens, hidden),
                random(vocabulary, hidden, scale=hidden**-0.5),
                labels(sizes.head_tokens),
            ],
            ops.linear_cross_entropy,
            lambda x, weight, targets: F.cross_entropy(F.linear(x, weight).float(), targets),
            _liger("fused_linear_cross_entropy"),
            0,
        ),
    }


class Trial:
    """A case's forward and backward pass by one contender, on inputs that all of them share."""

    def __init__(self, function: Callable[..., Any], inputs: list[Tensor]) -> None:
        self._function = function
        self._inputs = inputs
        self._trained = [each for each in inputs if each.requires_grad]
        self._upstream: list[Tensor] = []

    def __call__(self) -> list[Tensor]:
        results = self._function(*self._inputs)
        results = list(results) if isinstance(results, tuple) else [results]
        if not self._upstream:
            self._upstream = [_upstream_for(each) for each in results]
        return [*results, *torch.autograd.grad(results, self._trained, self._upstream)]


def _upstream_for(result: Tensor) -> Tensor:
    """The same values for every contender, laid out as its result is."""
    if result.ndim == 0:
        return torch.ones_like(result)
    generator = torch.Generator(result.device).manual_seed(0)
    values = torch.randn(result.shape, generator=generator, device=result.device)
    return torch.empty_like(result).copy_(values)


def fingerprint(tensors: list[Tensor]) -> list[Tensor]:
    """Random projections of a few rows of each, to compare contenders by."""
    prints = []
    for each in tensors:
        rows = (each[:4] if each.ndim > 1 else each).detach().float().flatten().cpu()
        signs = torch.randint(2, rows.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
        prints.append(F.pad(rows * signs, (0, -len(rows) % 256)).view(-1, 256).sum(0))
    return prints


def agree(one: list[Tensor], other: list[Tensor], dtype: torch.dtype) -> bool:
    tolerance = 1e-4 if dtype is torch.float32 else 0.03
    return all((a - b).norm() <= tolerance * b.norm() for a, b in zip(one, other, strict=True))

"""A linear head fused with its cross-entropy. torch computes the matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paramd.ops._criterion import Criterion, Reduction
from paramd.ops._sweep import Sweep, convert_and_release
from paramd.ops._tensors import check, first_order

# A term is hidden states and a weight. The logits sum the head's product and its adapters'.
Term = tuple[Tensor, Tensor]


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    class_weight: Tensor | None = None,
    num_items: Tensor | float | None = None,
    return_accuracy: bool = False,
    adapters: Sequence[Term] = (),
    chunk_tokens: int | None = None,
) -> Any:
    """`cross_entropy(linear(hidden, weight, bias), labels)`, holding one chunk's logits at a time.

    Ignored tokens cost no product, and neither does a gradient that nothing requires.
    Each of `adapters` is a pair like (hidden, weight), whose product is added to the logits.
    `class_weight` is `cross_entropy`'s `weight`. By default, `chunk_tokens` is at most 2,048 on a
    GPU, and on the CPU 256 in float32 or 512 in 16 bits, or more for a small vocabulary.

    The gradients are found during the forward pass, except in float16 or with reduction="none",
    which cost one more product. On a GPU it waits once to count its labels, and once in backward.
    """
    criterion = Criterion(
        "linear_cross_entropy",
        class_weight,
        reduction,
        ignore_index,
        label_smoothing,
        softcap,
        z_loss,
        num_items,
        return_accuracy,
    )
    terms = [(hidden, weight), *adapters]
    _check(criterion, terms, bias)
    if chunk_tokens is not None and chunk_tokens < 1:
        raise criterion.error(f"chunk_tokens is {chunk_tokens}, not None or a positive number")
    flat = criterion.checked_labels(labels, hidden, weight.shape[0])
    operands = []
    for states, matrix in terms:
        operands += [states.reshape(flat.shape[0], states.shape[-1]), matrix]

    sweep = Sweep(criterion.row_loss(), _product_dtype(terms), chunk_tokens)
    factor = None if reduction == "none" else criterion.row_factor(flat)
    loss, predictions = _LinearLoss.apply(
        sweep, torch.is_grad_enabled(), factor, flat, bias, *operands
    )
    return criterion.result(loss.view(labels.shape) if factor is None else loss, predictions, flat)


def _product_dtype(terms: list[Term]) -> torch.dtype:
    hidden, weight = terms[0]
    if torch.is_autocast_enabled(hidden.device.type):
        return torch.get_autocast_dtype(hidden.device.type)
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    # An adapter of a float16 head has a wider dtype, because its gradients would underflow.
    if dtype is torch.float16 and any(each.dtype is not dtype for term in terms for each in term):
        return torch.float32
    return dtype


def _check(criterion: Criterion, terms: list[Term], bias: Tensor | None) -> None:
    first, head = terms[0]
    for hidden, weight in terms:
        check(criterion.operation, hidden=hidden, weight=weight, bias=bias, head=head)
        if weight.ndim != 2 or hidden.shape[-1:] != weight.shape[1:]:
            raise criterion.error(
                f"hidden has the shape {list(hidden.shape)}, so weight must be [classes, its last "
                f"dimension], not {list(weight.shape)}"
            )
        if hidden.shape[:-1] != first.shape[:-1] or weight.shape[0] != head.shape[0]:
            raise criterion.error("an adapter has other tokens or classes than the head")
    if bias is not None and bias.shape != head.shape[:1]:
        raise criterion.error(f"{head.shape[0]} classes have a bias of shape {list(bias.shape)}")


class _LinearLoss(torch.autograd.Function):
    """Where it can, forward finds the gradients too, while it has each chunk's logits.

    It cannot if each token has its own upstream gradient, nor in float16, whose gradients would
    underflow without the loss scale. Backward then computes the logits again, as it does when it
    runs for a second time.
    """

    @staticmethod
    def forward(
        ctx: Any,
        sweep: Sweep,
        grad_enabled: bool,
        factor: Tensor | None,
        labels: Tensor,
        *inputs: Any,
    ) -> Any:
        """The result is the sum of the losses times `factor`, or without that each token's loss."""
        in_forward = grad_enabled and factor is not None and sweep.dtype is not torch.float16
        wanted = [in_forward and each is not None and each.requires_grad for each in inputs]
        upstream = labels.new_ones((), dtype=torch.float32) if factor is None else factor
        losses, predictions, gradients = sweep(labels, inputs, wanted, upstream)
        ctx.save_for_backward(labels, upstream, *inputs)
        ctx.sweep, ctx.gradients = sweep, gradients if in_forward else None
        return losses if factor is None else losses.sum() * factor, predictions

    @staticmethod
    @first_order
    def backward(ctx: Any, dloss: Tensor, _: Tensor) -> Any:
        labels, factor, *inputs = ctx.saved_tensors
        gradients = ctx.gradients
        if gradients is None:
            *_, gradients = ctx.sweep(labels, inputs, ctx.needs_input_grad[4:], dloss * factor)
        elif torch.compiler.is_compiling():
            gradients = [None if each is None else each * dloss for each in gradients]
        else:
            ctx.gradients = None  # Autograd may keep them as .grad and add to them.
            if (scale := dloss.item()) != 1:
                for gradient in gradients:
                    if gradient is not None:
                        gradient.mul_(scale)
        return None, None, None, None, *map(convert_and_release, gradients, inputs)

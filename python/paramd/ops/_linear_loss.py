"""A linear head fused with its cross-entropy. torch computes the matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from paramd.ops._criterion import Criterion, Reduction
from paramd.ops._sweep import Sweep, convert_and_release
from paramd.ops._tensors import check, first_order

# A term is hidden states and a weight. The logits sum the head's product and its adapters'.
Term = tuple[Tensor, Tensor]


@_disable_dynamo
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
    criterion.check_range(flat, weight.shape[0], may_wait=True)

    kept = (flat != ignore_index).nonzero().squeeze(1)
    drops_tokens = kept.shape != flat.shape
    operands = []
    for states, matrix in terms:
        states = states.reshape(flat.shape[0], states.shape[-1])
        operands += [states.index_select(0, kept) if drops_tokens else states, matrix]
    counted = flat[kept] if drops_tokens else flat

    sweep = Sweep(criterion, _product_dtype(terms), chunk_tokens)
    loss, predictions = _LinearLoss.apply(sweep, torch.is_grad_enabled(), counted, bias, *operands)
    if reduction == "none":
        loss = loss.new_zeros(flat.shape).index_copy(0, kept, loss).view(labels.shape)
    return criterion.result(loss, predictions, counted)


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
        ctx: Any, sweep: Sweep, grad_enabled: bool, labels: Tensor, *inputs: Tensor | None
    ) -> Any:
        reduces = sweep.criterion.reduction != "none"
        factor = sweep.criterion.row_factor(labels)
        in_forward = grad_enabled and reduces and sweep.dtype is not torch.float16
        wanted = [in_forward and needed for needed in ctx.needs_input_grad[3:]]
        losses, predictions, gradients = sweep(labels, inputs, wanted, factor)
        ctx.save_for_backward(labels, factor, *inputs)
        ctx.sweep, ctx.gradients = sweep, gradients if in_forward else None
        return losses.sum() * factor if reduces else losses, predictions

    @staticmethod
    @first_order
    def backward(ctx: Any, dloss: Tensor, _: Tensor) -> Any:
        labels, factor, *inputs = ctx.saved_tensors
        # The gradients are used only once, since autograd may keep them as .grad and add to them.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            *_, gradients = ctx.sweep(labels, inputs, ctx.needs_input_grad[3:], dloss * factor)
        elif (scale := dloss.item()) != 1:
            for gradient in gradients:
                if gradient is not None:
                    gradient.mul_(scale)
        return None, None, None, *map(convert_and_release, gradients, inputs)

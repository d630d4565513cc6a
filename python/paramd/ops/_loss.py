"""Cross-entropy of logits that are already computed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from paramd.ops._criterion import Criterion, Reduction
from paramd.ops._tensors import check, first_order, new, rows


@_disable_dynamo
def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    num_items: Tensor | float | None = None,
    return_accuracy: bool = False,
) -> Any:
    """torch's cross-entropy, in float32, with the classes in the *last* dimension.

    `weight` has one value for each class.
    With `softcap`, a logit z counts as softcap * tanh(z / softcap).
    `z_loss` adds that multiple of logsumexp squared to a token's loss, weighted as its label is.
    A mean divides by `num_items` if that is given; if every label is ignored, it is 0.
    With `return_accuracy` the result is (loss, accuracy).
    """
    check("cross_entropy", logits=logits)
    criterion = Criterion(
        "cross_entropy",
        weight,
        reduction,
        ignore_index,
        label_smoothing,
        softcap,
        z_loss,
        num_items,
        return_accuracy,
    )
    classes = logits.shape[-1] if logits.ndim else 0
    flat = criterion.checked_labels(labels, logits, classes)
    criterion.check_range(flat, classes, may_wait=False)
    losses, predictions = _Losses.apply(logits, flat, criterion)
    if reduction == "none":
        return criterion.result(losses.view(labels.shape), predictions, flat)
    return criterion.result(losses.sum() * criterion.row_factor(flat), predictions, flat)


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, criterion: Criterion) -> Any:
        losses, statistics, predictions = criterion.forward(rows(logits), labels)
        ctx.save_for_backward(logits, labels, statistics)
        ctx.criterion = criterion
        return losses, predictions

    @staticmethod
    @first_order
    def backward(ctx: Any, dlosses: Tensor, _: Tensor) -> Any:
        logits, labels, statistics = ctx.saved_tensors
        dlogits = new(logits, logits.shape, logits.dtype)
        ctx.criterion.backward(rows(logits), labels, statistics, dlosses, dlogits)
        return dlogits, None, None

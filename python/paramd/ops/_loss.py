"""Cross-entropy of logits that are already computed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from paramd.ops._criterion import Criterion, Reduction
from paramd.ops._operators import operator
from paramd.ops._row_loss import RowLoss
from paramd.ops._tensors import check, first_order, new, rows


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
    losses, predictions = _Losses.apply(logits, flat, criterion.row_loss())
    if reduction == "none":
        return criterion.result(losses.view(labels.shape), predictions, flat)
    return criterion.result(losses.sum() * criterion.row_factor(flat), predictions, flat)


def _forward_results(logits: Tensor, labels: Tensor, *loss: Any) -> tuple[Tensor, ...]:
    return tuple(RowLoss(*loss).empty_results(labels))


@operator("cross_entropy", _forward_results)
def _forward(
    logits: Tensor,
    labels: Tensor,
    class_weight: Tensor | None,
    ignore_index: int,
    numbers: list[float],
    predicts: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    loss = RowLoss(class_weight, ignore_index, numbers, predicts)
    loss.check_range("cross_entropy", labels, logits.shape[-1], may_wait=False)
    return loss.forward(rows(logits), labels)


@operator("cross_entropy_backward", lambda logits, *_: logits.new_empty(logits.shape))
def _backward(
    logits: Tensor,
    labels: Tensor,
    statistics: Tensor,
    dlosses: Tensor,
    class_weight: Tensor | None,
    ignore_index: int,
    numbers: list[float],
) -> Tensor:
    dlogits = new(logits, logits.shape, logits.dtype)
    loss = RowLoss(class_weight, ignore_index, numbers, predicts=False)
    loss.backward(rows(logits), labels, statistics, dlosses, dlogits)
    return dlogits


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, loss: RowLoss) -> Any:
        losses, statistics, predictions = _forward(logits, labels, *loss)
        ctx.save_for_backward(logits, labels, statistics, loss.class_weight)
        ctx.ignore_index, ctx.numbers = loss.ignore_index, loss.numbers
        return losses, predictions

    @staticmethod
    @first_order
    def backward(ctx: Any, dlosses: Tensor, _: Tensor) -> Any:
        logits, labels, statistics, class_weight = ctx.saved_tensors
        settings = (class_weight, ctx.ignore_index, ctx.numbers)
        return _backward(logits, labels, statistics, dlosses, *settings), None, None

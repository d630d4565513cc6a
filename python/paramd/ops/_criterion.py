"""What the two cross-entropies share: their options and their reduction."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from paramd.ops._row_loss import RowLoss
from paramd.ops._tensors import check, values

Reduction = Literal["mean", "sum", "none"]

_LABEL_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class LossAndAccuracy(NamedTuple):
    loss: Tensor
    accuracy: Tensor  # The share of counted labels that have the largest logit. 0 if none count.


@dataclass
class Criterion:
    operation: str
    class_weight: Tensor | None
    reduction: Reduction
    ignore_index: int
    label_smoothing: float
    softcap: float | None
    z_loss: float
    num_items: Tensor | float | None
    return_accuracy: bool

    def __post_init__(self) -> None:
        if self.reduction not in ("mean", "sum", "none"):
            raise self.error(f"reduction is {self.reduction!r}, not 'mean', 'sum' or 'none'")
        if not 0 <= self.label_smoothing <= 1:
            raise self.error(f"label_smoothing is {self.label_smoothing}, not between 0 and 1")
        if self.softcap is not None and not 0 < self.softcap < math.inf:
            raise self.error(f"softcap is {self.softcap}, not None or a positive number")
        if not 0 <= self.z_loss < math.inf:
            raise self.error(f"z_loss is {self.z_loss}, not 0 or a positive number")
        if self.num_items is not None and self.reduction != "mean":
            raise self.error(f"num_items divides a mean, but reduction is {self.reduction!r}")

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.operation}: {message}")

    def checked_labels(self, labels: Tensor, rows: Tensor, classes: int) -> Tensor:
        """Checks the labels and the class weights against `rows`, and flattens the labels."""
        if not isinstance(labels, Tensor) or labels.dtype not in _LABEL_DTYPES:
            kind = labels.dtype if isinstance(labels, Tensor) else type(labels).__name__
            raise TypeError(f"{self.operation}: labels must be class indices, not {kind}")
        if rows.ndim == 0 or labels.shape != rows.shape[:-1]:
            raise self.error(
                f"labels have the shape {list(labels.shape)}, which is not that of the input, "
                f"{list(rows.shape)}, without its last dimension"
            )
        if labels.device != rows.device:
            raise self.error(f"labels are on {labels.device}, but the input on {rows.device}")
        if (weight := self.class_weight) is not None:
            check(self.operation, input=rows, class_weight=weight)
            if weight.shape != (classes,):
                raise self.error(f"{classes} classes have weights of shape {list(weight.shape)}")
            if weight.requires_grad and torch.is_grad_enabled():
                raise self.error("the class weights get no gradient, but require one")
            # The weights are copied, so that backward sees the same values.
            self.class_weight = values(weight).to(torch.float32, copy=True).contiguous()
        return labels.reshape(-1).long().contiguous()

    def row_loss(self) -> RowLoss:
        numbers = [float(self.label_smoothing), float(self.softcap or 0), float(self.z_loss)]
        return RowLoss(self.class_weight, int(self.ignore_index), numbers, self.return_accuracy)

    def row_factor(self, labels: Tensor) -> Tensor:
        """Returns the factor that turns the sum of the rows' losses into the result."""
        if self.reduction != "mean":
            return torch.ones((), dtype=torch.float32, device=labels.device)
        counted = labels != self.ignore_index
        if self.num_items is not None:
            total = torch.as_tensor(self.num_items, dtype=torch.float32, device=labels.device)
            total = total.detach().reshape(())
        elif self.class_weight is None:
            return counted.sum(dtype=torch.float32).clamp_(min=1).reciprocal_()
        else:
            total = (self.class_weight[labels * counted] * counted).sum()
        # With every label ignored the sum is 0, and the mean must be 0 too.
        return torch.where(counted.any(), total.reciprocal(), 1)

    def result(self, loss: Tensor, predictions: Tensor, labels: Tensor) -> Tensor | LossAndAccuracy:
        if not self.return_accuracy:
            return loss
        counted = labels != self.ignore_index
        correct = ((predictions == labels) & counted).sum(dtype=torch.float32)
        return LossAndAccuracy(loss, correct / counted.sum().clamp(min=1))

"""The kernels that give the cross-entropy of each row of logits, and its gradient."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from paramd._kernels import STATISTICS_PER_ROW
from paramd.ops._tensors import arrays, launcher, values


class RowResults(NamedTuple):
    losses: Tensor
    statistics: Tensor
    predictions: Tensor  # It is empty unless the loss `predicts`.


class RowLoss(NamedTuple):
    """Its fields have types that a torch operator can take."""

    class_weight: Tensor | None
    ignore_index: int
    numbers: list[float]  # The label smoothing, the soft cap or 0, and the z-loss.
    predicts: bool

    def check_range(self, operation: str, labels: Tensor, classes: int, *, may_wait: bool) -> None:
        """Raises for a bad label. Without `may_wait`, a GPU asserts instead, as in torch."""
        is_bad = (labels.clamp(0, classes - 1) != labels) if classes else labels == labels
        is_bad &= labels != self.ignore_index
        rule = f"neither one of the {classes} classes nor ignore_index ({self.ignore_index})"
        if not may_wait and not labels.is_cpu:
            torch._assert_async(~is_bad.any(), f"{operation}: a label is {rule}")
        elif is_bad.any():
            raise IndexError(f"{operation}: the label {labels[is_bad][0].item()} is {rule}")

    def empty_results(self, labels: Tensor) -> RowResults:
        count = labels.shape[0]
        return RowResults(
            labels.new_empty(count, dtype=torch.float32),
            labels.new_empty((count, STATISTICS_PER_ROW), dtype=torch.float32),
            labels.new_empty(count if self.predicts else 0),
        )

    def forward(self, logits: Tensor, labels: Tensor) -> RowResults:
        losses, statistics, predictions = results = self.empty_results(labels)
        outputs = (losses, statistics, predictions if self.predicts else None)
        launcher(logits).loss_forward(
            self._settings(), *arrays(logits, labels, self.class_weight, *outputs)
        )
        return results

    def backward(
        self, logits: Tensor, labels: Tensor, statistics: Tensor, dlosses: Tensor, dlogits: Tensor
    ) -> None:
        inputs = (logits, labels, self.class_weight, statistics, values(dlosses).contiguous())
        launcher(logits).loss_backward(self._settings(), *arrays(*inputs, dlogits))

    def _settings(self) -> tuple[int, float, float, float]:
        smoothing, softcap, z_loss = self.numbers
        return self.ignore_index, smoothing, softcap, z_loss

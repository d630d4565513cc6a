"""One pass of the fused linear cross-entropy over its chunks of tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paramd import _kernels
from paramd.ops._operators import operator
from paramd.ops._row_loss import RowLoss
from paramd.ops._tensors import arrays, new, values

# Each chunk reads the weight twice, and reads and writes its gradient. In a chunk smaller than
# these sizes, that traffic would slow the products down.
_GPU_TOKENS = 2048
_CPU_BYTES_PER_CLASS = 1024
# A chunk has at least this many logits, so that Python does not slow a small vocabulary down.
_LEAST_LOGITS = 1 << 23
_SLAB_ELEMENTS = 1 << 21


@dataclass(frozen=True)
class Sweep:
    loss: RowLoss
    dtype: torch.dtype  # The matrix products compute in this dtype.
    chunk_tokens: int | None

    def __call__(
        self, labels: Tensor, inputs: Sequence[Any], wanted: Sequence[bool], dlosses: Tensor
    ) -> tuple[Tensor, Tensor, list[Any]]:
        """Gives each token's loss and prediction, and the `wanted` gradients of `inputs`.

        `inputs` are the bias or None, and then each term's hidden states and weight.
        """
        # A graph's dtypes cannot depend on how many labels are ignored.
        settings = (self.dtype, self.chunk_tokens, torch.compiler.is_compiling(), *self.loss)
        losses, predictions, *found = _sweep(labels, list(inputs), list(wanted), dlosses, *settings)
        return losses, predictions, [found.pop(0) if each else None for each in wanted]

    def over_all(
        self,
        labels: Tensor,
        inputs: Sequence[Any],
        wanted: Sequence[bool],
        dlosses: Tensor,
        widens: bool,
    ) -> tuple[Tensor, Tensor, list[Any]]:
        """Computes ignored tokens too. With `widens`, the weights' gradients are always float32."""
        bias, *operands = (None if each is None else values(each).to(self.dtype) for each in inputs)
        terms: list[Any] = list(zip(operands[::2], operands[1::2], strict=True))
        classes = terms[0][1].shape[0]
        chunks = self._chunks(labels, classes)
        # A single product sums in float32 internally. A sum over chunks needs a float32 tensor.
        sum_dtype = self.dtype if len(chunks) == 1 and not widens else torch.float32
        dtypes = _gradient_dtypes(inputs, self.dtype, sum_dtype)
        gradients: list[Any] = [
            new(labels, each.shape, dtype) if is_wanted else None
            for each, dtype, is_wanted in zip(inputs, dtypes, wanted, strict=True)
        ]
        dbias, dterms = gradients[0], list(zip(gradients[1::2], gradients[2::2], strict=True))
        if dbias is not None:
            dbias.zero_()

        stride = classes if labels.is_cpu else -(-classes // 8) * 8  # A GPU wants aligned rows.
        buffer = new(labels, (chunks[0].stop, stride), self.dtype)
        results = []
        for chunk in chunks:
            logits = buffer[: chunk.stop - chunk.start, :classes]
            _project([(hidden[chunk], weight) for hidden, weight in terms], bias, logits)
            results.append(rows := self.loss.forward(logits, labels[chunk]))
            if not any(wanted):
                continue
            upstream = dlosses[chunk] if dlosses.ndim else dlosses
            self.loss.backward(logits, labels[chunk], rows.statistics, upstream, logits)
            if dbias is not None:
                dbias += logits.sum(0, dtype=torch.float32)
            for (hidden, weight), (dhidden, dweight) in zip(terms, dterms, strict=True):
                if dhidden is not None:
                    torch.mm(logits, weight, out=dhidden[chunk])
                if dweight is not None:
                    _add_product(dweight, logits.T, hidden[chunk], first=chunk.start == 0)

        losses = torch.cat([rows.losses for rows in results])
        return losses, torch.cat([rows.predictions for rows in results]), gradients

    def _chunks(self, labels: Tensor, classes: int) -> list[slice]:
        """Cuts the tokens into one or more chunks, as evenly as tiles of 64 tokens allow."""
        tokens, size = labels.shape[0], self.chunk_tokens
        if size is None:
            most = _CPU_BYTES_PER_CLASS // self.dtype.itemsize if labels.is_cpu else _GPU_TOKENS
            most = max(most, _LEAST_LOGITS // max(classes, 1))
            count = max(1, -(-tokens // most))
            size = max(1, -(-tokens // (64 * count))) * 64
        return [slice(start, min(start + size, tokens)) for start in range(0, max(tokens, 1), size)]


def _gradient_dtypes(
    inputs: Sequence[Any], dtype: torch.dtype, sums: torch.dtype
) -> list[torch.dtype]:
    return [torch.float32, *(dtype, sums) * (len(inputs) // 2)]


def _sweep_results(
    labels: Tensor, inputs: list[Any], wanted: list[bool], _: Tensor, dtype: torch.dtype, *rest: Any
) -> list[Tensor]:
    rows = RowLoss(*rest[2:]).empty_results(labels)
    layouts = zip(inputs, _gradient_dtypes(inputs, dtype, torch.float32), wanted, strict=True)
    gradients = [x.new_empty(x.shape, dtype=kind) for x, kind, is_wanted in layouts if is_wanted]
    return [rows.losses, rows.predictions, *gradients]


@operator("linear_cross_entropy", _sweep_results)
def _sweep(
    labels: Tensor,
    inputs: list[Tensor | None],
    wanted: list[bool],
    dlosses: Tensor,
    dtype: torch.dtype,
    chunk_tokens: int | None,
    widens: bool,
    class_weight: Tensor | None,
    ignore_index: int,
    numbers: list[float],
    predicts: bool,
) -> list[Tensor]:
    """Sweeps over the tokens that are not ignored, and gives the others zeros."""
    loss = RowLoss(class_weight, ignore_index, numbers, predicts)
    operands: list[Any] = list(inputs)
    loss.check_range("linear_cross_entropy", labels, operands[2].shape[0], may_wait=True)
    tokens, kept = len(labels), (labels != ignore_index).nonzero().squeeze(1)
    if drops_tokens := len(kept) != tokens:
        operands[1::2] = [values(hidden).index_select(0, kept) for hidden in operands[1::2]]
        labels, dlosses = labels[kept], dlosses[kept] if dlosses.ndim else dlosses

    def spread(rows: Any) -> Any:
        if rows is None or not drops_tokens:
            return rows
        return rows.new_zeros((tokens, *rows.shape[1:])).index_copy_(0, kept, rows)

    sweep = Sweep(loss, dtype, chunk_tokens)
    losses, predictions, gradients = sweep.over_all(labels, operands, wanted, dlosses, widens)
    gradients[1::2] = map(spread, gradients[1::2])
    found = [each for each in gradients if each is not None]
    return [spread(losses), spread(predictions) if predicts else predictions, *found]


def _project(terms: list[tuple[Tensor, Tensor]], bias: Tensor | None, logits: Tensor) -> None:
    (hidden, weight), *adapters = terms
    if bias is None:
        torch.mm(hidden, weight.T, out=logits)
    else:
        torch.addmm(bias, hidden, weight.T, out=logits)
    for hidden, weight in adapters:
        logits.addmm_(hidden, weight.T)


def _add_product(total: Tensor, left: Tensor, right: Tensor, *, first: bool) -> None:
    """Adds left @ right to `total`, which may have a wider dtype. `first` overwrites it instead."""
    if total.dtype is left.dtype:
        total.addmm_(left, right, beta=0 if first else 1)
    elif total.is_cuda:
        torch.addmm(total, left, right, total.dtype, beta=0 if first else 1, out=total)
    else:
        # The CPU has no product with a wider result. Slabs keep the narrow result in the cache.
        rows = max(1, _SLAB_ELEMENTS // max(total.shape[1], 1))
        for part, left_part in zip(total.split(rows), left.split(rows), strict=True):
            product = torch.mm(left_part, right, out=left.new_empty(part.shape))
            (part.copy_ if first else part.add_)(product)


def convert_and_release(gradient: Tensor | None, like: Tensor) -> Tensor | None:
    """Casts `gradient` to the dtype of `like`. On the CPU, it frees the source page by page."""
    if gradient is None or gradient.dtype is like.dtype:
        return gradient
    if not gradient.is_cpu or torch.compiler.is_compiling():
        return gradient.to(like.dtype)
    result = new(gradient, gradient.shape, like.dtype)
    for source, target in zip(
        *(each.view(-1).split(_SLAB_ELEMENTS) for each in (gradient, result)), strict=True
    ):
        target.copy_(source)
        _kernels.release_pages(*arrays(source))
    return result

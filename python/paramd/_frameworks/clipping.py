"""Clipping on a framework's behalf, which all ranks do together."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from paramd._frameworks.ranks import is_distributed
from paramd._model.gradient import Gradient
from paramd._model.sums import CLIP_EPSILON


def clip_norm(parameters: Iterable[Tensor], limit: float, order: float = 2) -> Tensor:
    """Does what clip_grad_norm_ does under DDP, without an operation for each tensor."""
    listed = list(parameters)
    owners = [getattr(each, "_gradient", None) for each in listed]
    gradients = [each for each in owners if isinstance(each, Gradient)]
    untrained = [
        x for x, owner in zip(listed, owners, strict=True) if x.requires_grad and not owner
    ]
    remote = [each for each in gradients if each.is_remote]
    norms = [each.norm(order, may_be_alone=False) or 0.0 for each in remote]
    if untrained or not remote or any(each.is_assigned for each in gradients):
        if gradients:
            _average_gradients_of(untrained)
        return nn.utils.clip_grad_norm_(listed, limit, order)
    total = torch.linalg.vector_norm(torch.tensor(norms, dtype=torch.float64, device="cpu"), order)
    # A norm that is not finite makes the shards skip the step.
    if math.isfinite(total) and (factor := limit / (float(total) + CLIP_EPSILON)) < 1:
        for gradient in remote:
            gradient.scale(factor)
    return total.to(listed[0].device, torch.float32)  # type: ignore[no-any-return]


def _average_gradients_of(parameters: list[Tensor]) -> None:
    """No optimizer has these, but their gradients count toward a norm that all ranks must share."""
    for parameter in parameters if is_distributed() else ():
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        dist.all_reduce(gradient)
        if gradient.any():
            parameter.grad = gradient.div_(dist.get_world_size())

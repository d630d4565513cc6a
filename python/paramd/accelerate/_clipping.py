"""Finds the optimizer whose step can do what a call of clip_grad_norm_ asks for."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from paramd._model.weights import weight_of
from paramd._native import Error
from paramd.accelerate._loop_optimizer import LoopOptimizer


def optimizer_to_clip(
    parameters: Sequence[Tensor], optimizers: Sequence[LoopOptimizer]
) -> LoopOptimizer | None:
    """Returns None if the gradients are all in this process."""
    given = set(map(id, parameters))
    owners = [
        optimizer
        for optimizer in optimizers
        if any(id(each) in given and each.requires_grad for each in optimizer.parameters())
    ]
    if len(owners) > 1:
        owners = [
            optimizer
            for optimizer in owners
            if any(each.grad is not None for each in optimizer.parameters())
        ]
    if len(owners) > 1:
        raise Error(
            "paramd does not support clip_grad_norm_ across several optimizers; clip each one's "
            "parameters in a call of their own, or give all to one optimizer"
        )
    return owners[0] if owners else None


def check_clipping(
    optimizer: LoopOptimizer, parameters: Sequence[Tensor], max_norm: float, norm_type: float
) -> None:
    if norm_type != 2:
        raise Error(f"paramd does not support clip_grad_norm_ with norm_type={norm_type}; only 2")
    if not max_norm > 0:
        raise Error(f"clip_grad_norm_ needs a positive max_norm, not {max_norm}")
    given, trained = set(map(id, parameters)), set(map(id, optimizer.parameters()))
    for parameter in optimizer.parameters():
        if id(parameter) not in given and parameter.grad is not None:
            raise Error(
                "paramd does not support clipping a subset of an optimizer's parameters, and "
                f"clip_grad_norm_ was not given {_describe(parameter)}"
            )
    for parameter in parameters:
        if id(parameter) not in trained and parameter.grad is not None:
            raise Error(
                f"clip_grad_norm_ was given {_describe(parameter)}, which has a gradient but is "
                "not in the optimizer; set its requires_grad=False, or leave it out"
            )


def _describe(parameter: Tensor) -> str:
    weight = weight_of(parameter)
    return f"'{weight.name}'" if weight else f"a tensor of shape {tuple(parameter.shape)}"

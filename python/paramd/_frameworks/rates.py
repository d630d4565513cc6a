"""The settings of an optimizer's groups that a scheduler or a callback may change."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from paramd._model.groups import Groups
from paramd._native import Error


def group_settings(groups: Groups) -> list[dict[str, Any]]:
    return [
        {
            key: float(value)
            if isinstance(value, float | int | Tensor)
            else list(map(float, value))
            for key, value in group.items()
            if key in ("lr", "betas", "momentum", "eps", "weight_decay") and _is_numeric(value)
        }
        for group in groups.param_groups
    ]


def _is_numeric(value: object) -> bool:
    listed = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(each, float | int | Tensor) for each in listed)


def set_group_settings(groups: Groups, settings: list[dict[str, Any]]) -> None:
    if len(groups.param_groups) != len(settings):
        raise Error(
            f"the checkpoint has {len(settings)} parameter groups, but the optimizer has "
            f"{len(groups.param_groups)}; give it the groups that it had before resuming"
        )
    for group, saved in zip(groups.param_groups, settings, strict=True):
        group.update({key: tuple(x) if isinstance(x, list) else x for key, x in saved.items()})


def load_groups(optimizer: Optimizer, saved: Sequence[dict[str, Any]]) -> None:
    """Takes everything but the parameters from a state dict's groups."""
    for group, options in zip(optimizer.param_groups, saved, strict=True):
        group.update(options | {"params": group["params"]})


def set_deepspeed_rates(optimizer: Optimizer, rates: Sequence[float], checkpoint: Path) -> None:
    """DeepSpeed drops the groups that train nothing, so `rates` may leave them out."""
    groups = optimizer.param_groups
    if len(rates) != len(groups):
        groups = [group for group in groups if any(x.requires_grad for x in group["params"])]
    if len(rates) != len(groups):
        raise Error(
            f"{checkpoint} has {len(rates)} parameter groups, but the optimizer trains "
            f"{len(groups)}"
        )
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate

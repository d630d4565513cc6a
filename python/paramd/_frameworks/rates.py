"""The settings of an optimizer's groups that a scheduler may change."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer


def group_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        {
            key: [float(beta) for beta in value] if key == "betas" else float(value)
            for key, value in group.items()
            if key in ("lr", "betas", "momentum")
        }
        for group in optimizer.param_groups
    ]


def set_group_settings(optimizer: Optimizer, settings: list[dict[str, Any]]) -> None:
    for group, saved in zip(optimizer.param_groups, settings, strict=True):
        group.update({key: tuple(x) if key == "betas" else x for key, x in saved.items()})

"""The arguments of `attach` that come from a framework, its config and `attach_options`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from paramd._frameworks.names import cluster_address
from paramd._job import FRAMEWORKS_CLIP
from paramd._native import Error

if TYPE_CHECKING:
    from paramd.deepspeed._settings import Settings

Options = dict[str, Any]

# Each refused option has its remedy. The first two would not reach calls that find or delete jobs.
_REFUSED = {
    "address": "Set $PARAMD_ADDRESS, or use paramd-run --address",
    "credentials": "Set $PARAMD_CREDENTIALS",
    "max_grad_norm": FRAMEWORKS_CLIP,
    "name": "Set $PARAMD_JOB_NAME",
    "weights": "Load the model with from_pretrained, or resume from a checkpoint",
    **dict.fromkeys(("rank", "world_size", "resume", "stateful"), "The framework decides it"),
}


def check_attach_options(attach_options: Mapping[str, Any]) -> None:
    for name, remedy in _REFUSED.items():
        if name in attach_options:
            raise Error(f"attach_options cannot have {name}. {remedy}")


def job_options(
    settings: Settings | None,
    attach_options: Mapping[str, Any],
    *,
    rank: int,
    world_size: int,
    device: torch.device | None,
    dtype: torch.dtype | None,
    timeout: float | None,
    address: str | None = None,
) -> Options:
    """Returns what a ManagedJob is attached with. The script's `attach_options` win."""
    check_attach_options(attach_options)
    return {
        "address": address or cluster_address(),
        "rank": rank,
        "world_size": world_size,
        "device": device,
        "dtype": dtype,
        "timeout": timeout,
        "offload_weights": settings is not None and settings.offload_weights,
        "offload_optimizer": settings is not None and settings.offload_optimizer,
        "log_timing": settings is not None and settings.log_timing,
        **attach_options,
    }

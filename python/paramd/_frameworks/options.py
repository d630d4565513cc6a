"""The arguments of `attach` that come from a script's config and its `attach_options`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from paramd._model.gradients import FRAMEWORKS_CLIP
from paramd._native import Error

if TYPE_CHECKING:
    from paramd.deepspeed._settings import Settings

# With the remedies. Jobs are also found and deleted, and those calls read only the variables.
_REFUSED = {
    "max_grad_norm": FRAMEWORKS_CLIP,
    "address": "Set $PARAMD_ADDRESS, or use paramd-run --address",
    "credentials": "Set $PARAMD_CREDENTIALS",
    "name": "Set $PARAMD_JOB_NAME",
    "weights": "Load the model with from_pretrained, or resume from a checkpoint",
    **dict.fromkeys(("rank", "world_size", "resume", "stateful"), "The framework decides it"),
}


def check_attach_options(attach_options: Mapping[str, Any]) -> None:
    for name, remedy in _REFUSED.items():
        if name in attach_options:
            raise Error(f"attach_options cannot have {name}. {remedy}")


def script_options(settings: Settings | None, attach_options: Mapping[str, Any]) -> dict[str, Any]:
    check_attach_options(attach_options)
    return {
        "offload_weights": settings is not None and settings.offload_weights,
        "offload_optimizer": settings is not None and settings.offload_optimizer,
        **attach_options,
    }

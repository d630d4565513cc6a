"""Shows paramd._io.saves what the script writes, so that a job which it has saved may go."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from paramd._io import saves
from paramd._upstream.patching import patch, wrap


def patch_torch() -> None:
    wrap("torch", "save")(_save_and_count)
    patch("torch.serialization", save=torch.save)


def patch_safetensors() -> None:
    wrap("safetensors.torch", "save_file")(_save_and_count)


def patch_lightning() -> None:
    """Lightning's checkpoints reach torch.save with a buffer in place of the file."""

    @wrap("lightning.fabric.plugins.io.torch_io:TorchCheckpointIO", "save_checkpoint")
    def save_checkpoint(plain: Any, io: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _save_and_count(plain.__get__(io), *args, **kwargs)


def _save_and_count(save: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The first two parameters of `save` are what to write and where."""
    result = save(*args, **kwargs)
    saves.count(*inspect.signature(save).bind(*args, **kwargs).args[:2])
    return result

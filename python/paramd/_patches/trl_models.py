"""TRL's helpers that reach into DeepSpeed's engine."""

from __future__ import annotations

from typing import Any

from torch import nn

from paramd._upstream.patching import patch, wrap


def patch_model_utilities() -> None:
    # TRL takes ZeRO-3's hooks off a model while it generates. There are none here.
    patch("trl.models.utils", add_hooks=lambda model: None, remove_hooks=lambda model: None)

    @wrap("trl.models.utils", "prepare_deepspeed")
    def prepare_teacher(plain: Any, model: nn.Module, accelerator: Any) -> Any:
        if accelerator.state.deepspeed_plugin is not None:
            return plain(model, accelerator)
        # A Trainer's accelerator shows no plugin, but applies the config itself.
        return accelerator.prepare_model(model, evaluation_mode=True).eval()

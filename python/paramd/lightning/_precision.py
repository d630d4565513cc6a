"""The precision plugin, which is where Lightning clips, unscales and steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import DeepSpeedPrecision, HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from paramd._frameworks.managed_job import ManagedJob
from paramd._frameworks.scaling import ConfigScaler, Scaler, scaler_of
from paramd._upstream.patching import replaced
from paramd.deepspeed._settings import Settings
from paramd.lightning._refusals import clipping_by_value, refusal

_TRUE_DTYPES = {"bf16-true": torch.bfloat16, "16-true": torch.float16}
# Lightning saves a plugin's state under its class's name, so plain runs can read a GradScaler's.
_SCALER_KEYS = {GradScaler: "MixedPrecision", ConfigScaler: "paramd_loss_scaler"}


class ShardPrecision(Precision):
    """Computes as the plugin that the Trainer chose, and leaves the update to the shards."""

    _managed: ManagedJob  # `train_on` sets it.

    def __init__(self, plain: Precision) -> None:
        if type(plain) not in (Precision, MixedPrecision, HalfPrecision, DeepSpeedPrecision):
            raise refusal(
                f"the precision plugin {type(plain).__name__}",
                "use precision='32-true', 'bf16-mixed', 'bf16-true', '16-mixed' or '16-true'",
            )
        self.precision = plain.precision
        self.scaler: Scaler | None = getattr(plain, "scaler", None)
        self.dtype = _TRUE_DTYPES.get(plain.precision)  # With None, the weights keep their dtype.
        self._plain = plain
        self._forward_context: Callable[[], Any] = plain.forward_context
        self._configured_norm = 0.0
        self._is_clipped = False

    def follow(self, settings: Settings, device: torch.device) -> None:
        """Applies a config. As under DeepSpeed, "mixed" means 16-bit weights and no autocast."""
        self.dtype, self._configured_norm = settings.dtype, settings.max_grad_norm
        if (autocast_dtype := settings.autocast_dtype) is not None:
            self._forward_context = lambda: torch.autocast(device.type, autocast_dtype)
            self.dtype = self.dtype or _TRUE_DTYPES.get(self.precision)
        elif isinstance(self._plain, MixedPrecision):
            self._forward_context = contextlib.nullcontext
        if not isinstance(self.scaler, ConfigScaler):
            self.scaler = scaler_of(settings)

    def train_on(self, managed: ManagedJob, optimizer: Optimizer) -> None:
        self._managed = managed
        managed.expected_step = managed.job.step
        self._forget_clipping()
        # Manual optimization may step the bare optimizer, which only a hook notices.
        optimizer.register_step_post_hook(self._after_step)

    # Dtypes

    def convert_module(self, module: nn.Module) -> nn.Module:
        if self.dtype is not None:
            _update_properties(module, dtype=self.dtype)
        return self._plain.convert_module(module)

    def convert_input(self, data: Any) -> Any:
        def convert(tensor: Tensor) -> Tensor:
            return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

        return data if self.dtype is None else apply_to_collection(data, Tensor, convert)

    def tensor_init_context(self) -> Any:
        return self._plain.tensor_init_context()

    def module_init_context(self) -> Any:
        return self._plain.module_init_context()

    def forward_context(self) -> Any:
        return self._forward_context()

    # A step

    def pre_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        if self._is_clipped:
            raise refusal(
                "a backward pass between clip_gradients() and optimizer.step()",
                "the shards clip a step's whole gradient",
            )
        self._managed.open_step.note_loss(tensor)
        scaled = tensor if self.scaler is None else self.scaler.scale(tensor)
        return super().pre_backward(scaled, module)

    def before_clipping(self) -> contextlib.AbstractContextManager[None]:
        """Admits the backward passes of a step that is repeated. The step keeps its limit."""
        return replaced(self, "_is_clipped", False)

    def clip_gradients(
        self,
        optimizer: Optimizer,
        clip_val: float = 0.0,
        gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
    ) -> None:
        """Sets the limit for the coming step, in which the shards clip."""
        if clip_val <= 0:
            return
        if gradient_clip_algorithm != GradClipAlgorithmType.NORM:
            raise clipping_by_value()
        self._managed.clip_at(min(clip_val, self._managed.job.max_grad_norm or clip_val))
        self._is_clipped = True

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Optimizer, model: LightningModule, closure: Callable[[], Any]
    ) -> Any:
        if self.scaler is None:
            return super().optimizer_step(optimizer, model, closure)
        loss = self._wrap_closure(model, optimizer, closure)
        if loss is None and model.automatic_optimization:  # training_step has skipped the batch.
            self._managed.open_step.forget()
            self._forget_clipping()
            return None
        self._managed.step(self.scaler)
        return loss

    def _after_step(self, *_: object) -> None:
        self._managed.note_step()
        self._forget_clipping()

    def _forget_clipping(self) -> None:
        self._managed.clip_at(self._configured_norm)
        self._is_clipped = False

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for kind, key in _SCALER_KEYS.items():
            if self.scaler is not None and isinstance(self.scaler, kind):
                checkpoint[key] = self.scaler.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for kind, key in _SCALER_KEYS.items():
            if self.scaler is not None and isinstance(self.scaler, kind) and key in checkpoint:
                self.scaler.load_state_dict(checkpoint[key])

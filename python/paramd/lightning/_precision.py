"""The precision plugin, which is where Lightning clips, unscales and steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import DeepSpeedPrecision, HalfPrecision, MixedPrecision, Precision
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from paramd._frameworks.clipping import clip_norm
from paramd._frameworks.managed_job import ManagedJob
from paramd._frameworks.scaling import ConfigScaler, Scaler, scaler_of
from paramd.deepspeed._settings import Settings
from paramd.lightning._refusals import refusal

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

    def train_on(self, managed: ManagedJob) -> None:
        self._managed = managed
        managed.expected_step = managed.job.step
        managed.clip_at(self._configured_norm)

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
        self._managed.open_step.note_loss(tensor)
        self._managed.figures.add_loss(tensor)
        scaled = tensor if self.scaler is None else self.scaler.scale(tensor)
        return super().pre_backward(scaled, module)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        if clip_val != self._configured_norm:  # The step itself clips at a config's limit.
            clip_norm(self.main_params(optimizer), clip_val)

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Optimizer, model: LightningModule, closure: Callable[[], Any]
    ) -> Any:
        if self.scaler is None:
            return super().optimizer_step(optimizer, model, closure)
        loss = closure()
        self._managed.unscale(self.scaler)
        self._after_closure(model, optimizer)
        if loss is None and model.automatic_optimization:  # training_step has skipped the batch.
            self._managed.open_step.forget()
        else:
            self._managed.conclude(self._managed.commit(self.scaler, optimizer), self.scaler)
        return loss

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for kind, key in _SCALER_KEYS.items():
            if self.scaler is not None and isinstance(self.scaler, kind):
                checkpoint[key] = self.scaler.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for kind, key in _SCALER_KEYS.items():
            if self.scaler is not None and isinstance(self.scaler, kind) and key in checkpoint:
                self.scaler.load_state_dict(checkpoint[key])

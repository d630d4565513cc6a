"""The engine that `prepare` returns for a model under a DeepSpeed config."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from paramd._engine.base import FrameworksEngine
from paramd._frameworks.managed_job import ManagedJob
from paramd.accelerate import _deepspeed
from paramd.deepspeed._settings import Settings


class PreparedEngine(FrameworksEngine):
    def __init__(self, module: nn.Module, accelerator: Any, plugin: Any) -> None:
        super().__init__(module, accelerator)
        self._plugin = plugin

    @property
    def config(self) -> Any:  # type: ignore[override]
        """Scripts mostly mean the model's own."""
        return getattr(self.module, "config", self._plugin.deepspeed_config)

    @property
    def _settings(self) -> Settings:  # type: ignore[override]
        return _deepspeed.settings_of(self._plugin, self.world_size)

    @property
    def optimizer(self) -> Any:
        return next(iter(self._optimizers()), None)

    @property
    def lr_scheduler(self) -> Any:
        """The config's, or else the first that was prepared for the optimizer."""
        if (optimizer := self.optimizer) is None or optimizer.schedule is not None:
            return optimizer and optimizer.schedule
        prepared = (x for x in self._accelerator._schedulers if optimizer in x.optimizers)
        return next((each.scheduler for each in prepared), None)

    def _optimizers(self) -> list[Any]:
        own = getattr(ManagedJob.of(self.module), "optimizers", ())
        return [each for each in self._accelerator._optimizers if each.optimizer in own]

    def _go_on_in(self, managed: ManagedJob) -> None:
        for optimizer in self._optimizers():
            optimizer.go_on_in(managed)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        self._accelerator.backward(loss, **kwargs)

    def is_gradient_accumulation_boundary(self) -> bool:
        return bool(self._accelerator.sync_gradients)

"""A DeepSpeed config, or the arguments of Lightning's DeepSpeedStrategy, applied to a Trainer."""

from __future__ import annotations

import dataclasses
import inspect
import logging
import math
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.core.optimizer import _init_optimizers_and_lr_schedulers
from lightning.pytorch.strategies.deepspeed import DeepSpeedStrategy
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim import Optimizer

from paramd._native import Error
from paramd.deepspeed._config import Config
from paramd.deepspeed._review import AUTO
from paramd.deepspeed._settings import Given, Settings
from paramd.deepspeed._source import Source, read

_logger = logging.getLogger("paramd")

_ARGUMENTS = frozenset(inspect.signature(DeepSpeedStrategy).parameters)
_SCALING = (
    "loss_scale",
    "initial_scale_power",
    "loss_scale_window",
    "hysteresis",
    "min_loss_scale",
)
_OFFLOADS = {
    "offload_optimizer": ("offload_optimizer", "offload_optimizer_device"),
    "offload_param": ("offload_parameters", "offload_params_device"),
}
_RATES = ("lr", "betas", "eps", "weight_decay")
_NAMES = {
    "accumulation": "accumulate_grad_batches",
    "world_size": "the number of ranks",
    "max_grad_norm": "gradient_clip_val",
    "fp16": "fp16 in the Trainer's precision",
    "bf16": "bf16 in the Trainer's precision",
    "total_steps": "max_steps",
    "warmup_steps": "Lightning has no warm-up setting, so it",
    **{name: f"a single {name} from configure_optimizers()" for name in _RATES},
}


def config_tree(source: Source | None, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """As in Lightning, a config takes the place of all arguments but those of the loss scale."""
    if unknown := sorted(arguments.keys() - _ARGUMENTS):
        raise TypeError(f"Strategy got an unexpected keyword argument '{unknown[0]}'")
    unused = dict(arguments)
    tree = {"zero_optimization": _take_zero(unused)} if source is None else read(source)
    if "fp16" not in tree and (scaling := {k: unused.pop(k) for k in _SCALING if k in unused}):
        tree["fp16"] = {"enabled": AUTO, **scaling}
    if unused:
        _logger.warning("Strategy's arguments without effect: %s", ", ".join(unused))
    return tree


def _take_zero(arguments: dict[str, Any]) -> dict[str, Any]:
    if not arguments.pop("zero_optimization", True):
        return {"stage": 0}
    block = {"stage": arguments.pop("stage", 2)}
    for key, (switch, device) in _OFFLOADS.items():
        if arguments.pop(switch, False):
            block[key] = {"device": arguments.pop(device, "cpu")}
    return block


def resolve(config: Config, trainer: Trainer, **more: Any) -> Settings:
    """The loader decides the batch, so the config's batch sizes need only agree with each other."""

    def is_written(path: str) -> bool:
        return bool(config.values.get(path, AUTO) != AUTO)

    has_batch = is_written("train_micro_batch_size_per_gpu") or is_written("train_batch_size")
    clipping = trainer.gradient_clip_val
    if clipping is None and not is_written("gradient_clipping"):
        clipping = 0
    given = Given(
        micro_batch=None if has_batch else 1,
        max_grad_norm=None if clipping is None else max(clipping, 0),
        names=_NAMES,
        **more,
    )
    if trainer.state.fn == "fit":
        accumulation = trainer.accumulate_grad_batches
        given = dataclasses.replace(given, accumulation=accumulation, world_size=trainer.world_size)
    if (precision := str(trainer.precision)) != "32-true":  # The default leaves it to the config.
        is_bf16 = precision.startswith("bf16")
        given = dataclasses.replace(given, bf16=is_bf16, fp16=not is_bf16)
    return config.resolve(given)


def optimization(
    config: Config, trainer: Trainer
) -> tuple[list[Optimizer], list[LRSchedulerConfig]]:
    """What configure_optimizers() gives, with the config's optimizer and scheduler in its place."""
    module = trainer.lightning_module
    open_keys = {
        path.rpartition(".")[2]
        for path, value in config.values.items()
        if value == AUTO and path.startswith(("optimizer.", "scheduler."))
    }
    if open_keys & {"warmup_max_lr"}:
        open_keys.add("lr")
    has_optimizer = "optimizer.type" in config.values
    optimizers: list[Optimizer] = []
    schedulers: list[LRSchedulerConfig] = []
    if not has_optimizer or open_keys.intersection(_RATES):
        optimizers, schedulers = _init_optimizers_and_lr_schedulers(module)
    if len(optimizers) > 1:
        return optimizers, schedulers  # The strategy refuses them.

    given: dict[str, Any] = {}
    for name in open_keys.intersection(_RATES):
        values = [group.get(name) for group in optimizers[0].param_groups]
        if values and all(value == values[0] for value in values):
            given[name] = values[0]
    if "total_num_steps" in open_keys and 0 < trainer.estimated_stepping_batches < math.inf:
        given["total_steps"] = trainer.estimated_stepping_batches
    settings = resolve(config, trainer, **given)

    if has_optimizer:
        _logger.warning("the config's optimizer replaces all that configure_optimizers() gives")
        trained = [each for each in module.parameters() if each.requires_grad]
        optimizers, schedulers = [settings.optimizer(trained)], []
    if settings.has_scheduler:
        if schedulers:
            raise Error(
                "configure_optimizers() gives a scheduler, but the config also has one; "
                "remove either"
            )
        schedulers = [LRSchedulerConfig(settings.scheduler(optimizers[0]), interval="step")]
    return optimizers, schedulers

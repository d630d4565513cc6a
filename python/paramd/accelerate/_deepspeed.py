"""What a DeepSpeedPlugin means for a loop. Its config wins over the script, as under DeepSpeed."""

from __future__ import annotations

import copy
import logging
import math
import os
from collections.abc import Sequence
from typing import Any

import torch
from accelerate.utils import DeepSpeedPlugin
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from paramd._native import Error
from paramd.accelerate._state import is_deepspeed_asked_for
from paramd.deepspeed._config import Config
from paramd.deepspeed._settings import ACCUMULATION, MICRO_BATCH, Given, Settings

_logger = logging.getLogger("paramd")

_NAMES = {
    "world_size": "the number of ranks",
    "lr": "DummyOptim's lr",
    "betas": "DummyOptim's betas",
    "eps": "DummyOptim's eps",
    "total_steps": "DummyScheduler's total_num_steps",
    "warmup_steps": "DummyScheduler's warmup_num_steps",
}


def config_in_environment() -> dict[str, Any] | None:
    """Returns the config that Accelerate's variables describe, if they ask for DeepSpeed.

    What they leave open is "auto".
    """
    if not is_deepspeed_asked_for():
        return None
    plugin = DeepSpeedPlugin()
    if (precision := os.environ.get("ACCELERATE_MIXED_PRECISION", "no")) != "no":
        plugin.set_mixed_precision(precision)
    config = _written(plugin)
    for block in ("fp16", "bf16"):
        config.setdefault(block, {"enabled": "auto"})
    return config


def check(plugin: Any, mixed_precision: str, is_logged: bool) -> None:
    """Gives a new plugin the Accelerator's precision, and raises if a key is refused."""
    plugin.set_mixed_precision(mixed_precision)
    config = Config.read(_written(plugin))
    if is_logged:
        config.log()


def precision_settings(plugin: Any) -> Settings:
    """Use only the result's dtypes and loss scaler, since scripts may still change the rest."""
    config = _written(plugin)
    for key in ("train_batch_size", MICRO_BATCH):
        config.pop(key, None)
    return Config.read(config).resolve(Given(micro_batch=1))


def settle_batch(accelerator: Any, plugin: Any, loaders: Sequence[Any]) -> None:
    """Gives the Accelerator the config's accumulation, and the config its "auto" batch sizes."""
    config, ranks = plugin.deepspeed_config, accelerator.num_processes
    own = accelerator.gradient_accumulation_steps
    _fill(config, {ACCUMULATION: own})
    if (accumulation := config[ACCUMULATION]) != own:
        if own != 1:
            _logger.warning(
                "the config's %s, %s, replaces the Accelerator's %d",
                ACCUMULATION,
                accumulation,
                own,
            )
        accelerator.gradient_accumulation_steps = accumulation
    if sizes := [loader.batch_size for loader in loaders if loader.batch_size]:
        size = min(sizes) if plugin.is_train_batch_min else max(sizes)
        _fill(config, {MICRO_BATCH: size // ranks if accelerator.split_batches else size})
    if isinstance(micro_batch := config.get(MICRO_BATCH), int):
        _fill(config, {"train_batch_size": micro_batch * accumulation * ranks})


def settings_of(plugin: Any, ranks: int, values: dict[str, Any] | None = None) -> Settings:
    """Resolves the plugin's config. `values` replace "auto", and are keyed by dotted path."""
    config = _written(plugin)
    _fill(config, values or {})
    has_batch = any(config.get(key, "auto") != "auto" for key in ("train_batch_size", MICRO_BATCH))
    given = Given(micro_batch=None if has_batch else 1, world_size=ranks, names=_NAMES)
    return Config.read(config).resolve(given)


def optimizer_for(given: Any, plugin: Any, ranks: int) -> Optimizer:
    """Returns the config's optimizer for a DummyOptim, and otherwise the script's own."""
    is_in_config = plugin is not None and "optimizer" in plugin.deepspeed_config
    if not isinstance(given, DummyOptim):
        if is_in_config:
            raise _conflict("optimizer", "DummyOptim")
        return given  # type: ignore[no-any-return]
    if not is_in_config:
        raise Error("DummyOptim needs a DeepSpeed config with an optimizer")
    options = given.kwargs | {"lr": given.lr, "weight_decay": given.weight_decay}
    values = {f"optimizer.params.{key}": value for key, value in options.items()}
    return settings_of(plugin, ranks, values).optimizer(given.params)


def has_scheduler(plugin: Any) -> bool:
    return plugin is not None and "scheduler" in plugin.deepspeed_config


def check_own_scheduler(plugin: Any) -> None:
    if has_scheduler(plugin):
        raise _conflict("scheduler", "DummyScheduler")


def scheduler_for(
    dummy: DummyScheduler | None, optimizer: Optimizer, plugin: Any, accelerator: Any
) -> Any:
    """Returns a scheduler to step once for each applied update, on any number of ranks."""
    if dummy is not None and dummy.lr_scheduler_callable is not None:
        return dummy.lr_scheduler_callable(optimizer)
    if not has_scheduler(plugin):
        raise Error(
            "DummyScheduler needs a DeepSpeed config with a scheduler, or lr_scheduler_callable"
        )
    ranks = accelerator.num_processes
    options: dict[str, Any] = {}
    if dummy is not None:
        options["warmup_min_lr"] = 0
        options["warmup_max_lr"] = getattr(dummy.optimizer, "lr", optimizer.defaults["lr"])
        options["warmup_num_steps"] = max(1, dummy.warmup_num_steps)
        if (total := dummy.total_num_steps) is not None:
            options["total_num_steps"] = (
                total if accelerator.split_batches else math.ceil(total / ranks)
            )
    values = {f"scheduler.params.{key}": value for key, value in options.items()}
    return settings_of(plugin, ranks, values).scheduler(optimizer)


def cast_inputs_if_asked(model: nn.Module, plugin: Any) -> None:
    if plugin.get_value("fp16.enabled") is True and plugin.get_value("fp16.auto_cast") is True:
        model.register_forward_pre_hook(_cast_to_half)


def _cast_to_half(_: nn.Module, args: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(torch.half) if x.is_floating_point() else x, args)


def _written(plugin: Any) -> dict[str, Any]:
    config: dict[str, Any] = copy.deepcopy(plugin.deepspeed_config)
    config.pop("steps_per_print", None)  # Accelerate adds it.
    return config


def _fill(config: dict[str, Any], values: dict[str, Any]) -> None:
    for path, value in values.items():
        *blocks, key = path.split(".")
        node = config
        for block in blocks:
            node = node.get(block) or {}
        if node.get(key) == "auto":
            node[key] = list(value) if isinstance(value, tuple) else value


def _conflict(block: str, dummy: str) -> Error:
    return Error(
        f"prepare() was given its {block}, but the DeepSpeed config also has one; remove that, or "
        f"pass an accelerate.utils.{dummy}"
    )

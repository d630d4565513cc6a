"""Keeps Accelerate's process-wide state from starting DeepSpeed, or from losing CPU ranks."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import utils
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import deepspeed

_USE_DEEPSPEED = "ACCELERATE_USE_DEEPSPEED"
# To these, a plugin means that the models are DeepSpeed's engines.
_ENGINE_DRIVERS = ("accelerate", "peft", "transformers", "trl")


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "false").lower() == "true"


def is_deepspeed_asked_for() -> bool:
    return is_on(_USE_DEEPSPEED)


@contextlib.contextmanager
def deepspeed_not_asked_for() -> Iterator[None]:
    """Hides $ACCELERATE_USE_DEEPSPEED, on which Accelerate and Transformers set up DeepSpeed."""
    value = os.environ.pop(_USE_DEEPSPEED, None)
    try:
        yield
    finally:
        if value is not None:
            os.environ[_USE_DEEPSPEED] = value


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def has_only_cpu_ranks() -> bool:
    """Without `cpu=True`, Accelerate would then make every rank the only one."""
    return launched_ranks() > 1 and not torch.accelerator.is_available()


def install() -> None:
    """For scripts that create the state before any Accelerator, or import DeepSpeed's helpers."""
    plain_init = PartialState.__init__

    @functools.wraps(plain_init)
    def init(state: Any, cpu: bool = False, **kwargs: Any) -> None:
        if PartialState._shared_state:
            plain_init(state, cpu, **kwargs)
            return
        with deepspeed_not_asked_for():
            plain_init(state, cpu or has_only_cpu_ranks(), **kwargs)

    PartialState.__init__ = init
    # Accelerate offers these only where DeepSpeed is installed.
    for name in ("DummyOptim", "DummyScheduler", "HfDeepSpeedConfig"):
        setattr(utils, name, getattr(deepspeed, name))
    plain_get_active = deepspeed.get_active_deepspeed_plugin
    utils.get_active_deepspeed_plugin = deepspeed.get_active_deepspeed_plugin = lambda state: (
        selected_plugin(state) or plain_get_active(state)
    )


def shown_plugins() -> Any:
    """An earlier Accelerator's plugin, or its dict of them, or None."""
    return AcceleratorState._shared_state.get("deepspeed_plugins")


def show_plugins(state: Any, plugins: Any) -> None:
    """Lets scripts read and select them as usual, though `distributed_type` is not DEEPSPEED."""
    each = list(plugins.values()) if isinstance(plugins, dict) else [plugins]
    for plugin in each:
        # It would make from_pretrained build models for DeepSpeed.
        plugin.set_deepspeed_weakref = _do_nothing
        plugin._set_selected(plugin is each[0])
    state.deepspeed_plugins = plugins
    _open_state_to_plugins()


def selected_plugin(state: Any) -> Any:
    plugins = vars(state).get("deepspeed_plugins")
    if isinstance(plugins, dict):
        return next(plugin for plugin in plugins.values() if plugin.selected)
    return plugins


def plugin_for_caller(state: Any) -> Any:
    """What the code that reads a property, whose getter calls this, may know of the plugin."""
    reader = sys._getframe(2).f_globals.get("__name__", "")
    return None if reader.partition(".")[0] in _ENGINE_DRIVERS else selected_plugin(state)


@functools.cache
def _open_state_to_plugins() -> None:
    plain_getter = AcceleratorState.deepspeed_plugin.fget
    AcceleratorState.deepspeed_plugin = property(
        lambda state: plain_getter(state) or plugin_for_caller(state)
    )
    for name in ("get_deepspeed_plugin", "select_deepspeed_plugin"):
        setattr(AcceleratorState, name, _also_without_deepspeed(getattr(AcceleratorState, name)))


def _also_without_deepspeed(guarded: Any) -> Any:
    @functools.wraps(guarded)
    def method(*args: Any, **kwargs: Any) -> Any:
        return (guarded if shown_plugins() is None else guarded.__wrapped__)(*args, **kwargs)

    return method


def _do_nothing() -> None:
    pass

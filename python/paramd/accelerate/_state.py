"""Keeps Accelerate's process-wide state from starting DeepSpeed, or from losing CPU ranks."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.state import AcceleratorState

from paramd._upstream.patching import patch, wrap

_USE_DEEPSPEED = "ACCELERATE_USE_DEEPSPEED"


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "false").lower() == "true"


def is_deepspeed_asked_for() -> bool:
    return is_on(_USE_DEEPSPEED)


@contextlib.contextmanager
def deepspeed_not_asked_for() -> Iterator[None]:
    """Hides $ACCELERATE_USE_DEEPSPEED, on which Accelerate and Transformers set up DeepSpeed.

    Both read the variable directly, and have no argument that overrides it.
    """
    value = os.environ.pop(_USE_DEEPSPEED, None)
    try:
        yield
    finally:
        if value is not None:
            os.environ[_USE_DEEPSPEED] = value


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def has_only_cpu_ranks() -> bool:
    """Such ranks need `cpu=True`, or Accelerate makes each believe that it is the only one."""
    return launched_ranks() > 1 and not torch.accelerator.is_available()


def shown_plugins() -> Any:
    """Returns the plugin, or the dict of plugins, that an earlier Accelerator was given."""
    return AcceleratorState._shared_state.get("deepspeed_plugins")


def show_plugins(state: Any, plugins: Any) -> None:
    """Lets scripts read and select the plugins, though `distributed_type` is not DEEPSPEED."""
    each = list(plugins.values()) if isinstance(plugins, dict) else [plugins]
    for plugin in each:
        # The real method would make from_pretrained build models for DeepSpeed.
        plugin.set_deepspeed_weakref = _do_nothing
        plugin._set_selected(plugin is each[0])
    state.deepspeed_plugins = plugins
    _open_state_to_plugins()


def selected_plugin(state: Any) -> Any:
    plugins = vars(state).get("deepspeed_plugins")
    if isinstance(plugins, dict):
        return next(plugin for plugin in plugins.values() if plugin.selected)
    return plugins


class _StateWithoutPlugin(AcceleratorState):  # type: ignore[misc]
    deepspeed_plugin = None


def hide_plugin(accelerator: Any) -> None:
    """Makes this one accelerator show no plugin. Its state still shares all else with others."""
    accelerator.state.__class__ = _StateWithoutPlugin


@functools.cache
def _open_state_to_plugins() -> None:
    """Accelerate's own code asks `distributed_type` before it looks at a plugin."""
    owner = "accelerate.state:AcceleratorState"
    patch(owner, deepspeed_plugin=property(selected_plugin))
    for name in ("get_deepspeed_plugin", "select_deepspeed_plugin"):
        wrap(owner, name)(_also_without_deepspeed)


def _also_without_deepspeed(guarded: Any, *args: Any, **kwargs: Any) -> Any:
    return (guarded if shown_plugins() is None else guarded.__wrapped__)(*args, **kwargs)


def _do_nothing() -> None:
    pass

"""Replaces a method of one module, and leaves its class alone."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


class LeftAlone(Exception):
    """Says why a module cannot be fused exactly."""


class Patched:
    """Calls `function(module, ...)`, and the class's method where that gives NotImplemented.

    Unlike a bound method it survives pickling. Trainer and `generate` see the original's signature.
    """

    def __init__(self, module: nn.Module, name: str, function: Callable[..., Any]) -> None:
        self._module = module
        self.__name__ = name
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The compiler fuses the original itself, and in one graph.
        if not torch.compiler.is_compiling():
            result = self._function(self._module, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return getattr(type(self._module), self.__name__)(self._module, *args, **kwargs)

    @property
    def __wrapped__(self) -> Any:
        return getattr(type(self._module), self.__name__).__get__(self._module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)


def patch(module: nn.Module, function: Callable[..., Any], name: str = "forward") -> None:
    if not isinstance(vars(module).get(name), Patched | None):
        raise LeftAlone(f"something else has replaced its {name}")
    if not is_from_transformers(getattr(type(module), name)):
        raise LeftAlone(f"something else has replaced its class's {name}")
    vars(module)[name] = Patched(module, name, function)


def is_from_transformers(function: Any) -> bool:
    """By where it was written, which functools.wraps cannot disguise."""
    while function is not None:
        home = getattr(function, "__globals__", {}).get("__name__", "")
        if not home.startswith(("transformers.", "kernels.")):  # It uses that one's decorators.
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def is_observed(module: nn.Module) -> bool:
    """Whether anyone would notice if it were not called."""
    hooks = (module._forward_pre_hooks, module._forward_hooks)
    return any((*hooks, module._backward_pre_hooks, module._backward_hooks)) or "forward" in vars(
        module
    )

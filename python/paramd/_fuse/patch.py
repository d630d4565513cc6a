"""Replaces a method of one module, and leaves its class alone."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn
from torch.nn.modules import module as torch_module

_REPLICATE = "_replicate_for_data_parallel"


class LeftAlone(Exception):
    """Says why a module cannot be fused exactly."""


class _Replacement:
    """Calls `function(module, ...)`, and the class's method where that gives NotImplemented."""

    def __init__(self, kind: type, name: str, function: Callable[..., Any]) -> None:
        self._kind = kind
        self.__name__ = name
        self._function = function

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        original = getattr(self._kind, self.__name__)
        # torch.func cannot transform the ops, and an exported model must run without paramd.
        is_plain = torch._C._are_functorch_transforms_active() or torch.compiler.is_exporting()
        if not is_plain and is_from_transformers(original):
            result = self._function(module, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return original(module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(getattr(self._kind, self.__name__))


# Dynamo shares a graph among blocks only if their methods have the same function.
_replacement: Callable[..., _Replacement] = functools.lru_cache(maxsize=256)(_Replacement)


class _Method(functools.partial[Any]):
    """A bound method that survives pickling. Accelerate wraps its `__func__`, and binds that.

    It is a partial, because Dynamo and Accelerate's regional compilation look inside those.
    """

    def __new__(cls, function: Any = object, module: nn.Module | None = None) -> Self:
        """Unpickling gives no arguments, and then sets the state."""
        return super().__new__(cls, function, module)

    def __reduce__(self) -> Any:
        return _Method, (), {"__func__": self.__func__, "__self__": self.__self__}

    def __setstate__(self, state: Any) -> None:
        super().__setstate__((state["__func__"], (state["__self__"],), None, None))  # type: ignore[misc]

    @property
    def __func__(self) -> Any:
        return self.func

    @property
    def __self__(self) -> Any:
        return self.args[0]

    @property
    def __name__(self) -> str:
        return self.func.__name__

    @property
    def __wrapped__(self) -> Any:
        """Lets Trainer and `generate` see the original's signature."""
        return getattr(type(self.__self__), self.__name__).__get__(self.__self__)


def patch(module: nn.Module, function: Callable[..., Any], name: str = "forward") -> None:
    """Makes `function` the module's method `name`. A second call does nothing."""
    if not is_from_transformers(getattr(type(module), name)):
        raise LeftAlone(f"something else has replaced its class's {name}")
    if (present := vars(module).get(name)) is None:
        vars(module)[name] = _Method(_replacement(type(module), name, function), module)
        vars(module)[_REPLICATE] = _Method(_replicate_for_data_parallel, module)
    elif not isinstance(inspect.unwrap(getattr(present, "__func__", present)), _Replacement):
        raise LeftAlone(f"something else has replaced its {name}")


def _replicate_for_data_parallel(module: nn.Module) -> nn.Module:
    """torch's own method would leave the replica's methods bound to the original."""
    replica: nn.Module = getattr(type(module), _REPLICATE)(module)
    for name, value in vars(module).items():
        if isinstance(value, _Method):
            vars(replica)[name] = _Method(value.__func__, replica)
    return replica


def is_from_transformers(function: Any) -> bool:
    """Goes by the function's globals, which functools.wraps cannot disguise."""
    while function is not None:
        home = getattr(function, "__globals__", {}).get("__name__", "")
        if not home.startswith(("transformers.", "kernels.")):  # Transformers uses `kernels`.
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def is_observed(module: nn.Module) -> bool:
    """Whether a hook or a replaced forward would notice if the module were not called."""
    # attach's own hook does not count, since it has already run for an earlier part of the model.
    link = vars(module).get("_paramd_link")
    return bool(
        any(hook is not link for hook in module._forward_pre_hooks.values())
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or torch_module._has_any_global_hook()
        or "forward" in vars(module)
    )

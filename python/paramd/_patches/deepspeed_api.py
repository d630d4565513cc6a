"""Puts _engine/offer.py's names into DeepSpeed's modules, or makes the modules if it is absent."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import NoReturn

from paramd._engine.offer import LEFT_IF_INSTALLED, MODULES, SHORT_NAMES
from paramd._upstream.patching import patch

_OFFERED = {f"deepspeed.{path}".rstrip("."): names for path, names in MODULES.items()}


def patch_deepspeed() -> None:
    """The real names would train without paramd, or silently do nothing."""
    for module, names in _OFFERED.items():
        try:
            importlib.import_module(module)
        except ModuleNotFoundError:
            continue  # This version lacks it, so its scripts do not use it.
        patch(module, **{name: x for name, x in names.items() if name not in LEFT_IF_INSTALLED})


def fill(module: ModuleType) -> None:
    """Makes `module` the stand-in for DeepSpeed's module of that name."""
    name = module.__name__
    if not any(f"{each}.".startswith(f"{name}.") for each in _OFFERED):
        # Under the submodule's own name, `from ... import` would swallow the message.
        raise ModuleNotFoundError(_refusal(name), name="deepspeed")

    def refuse(attribute: str) -> NoReturn:
        raise AttributeError(_refusal(f"{name}.{attribute}"))

    vars(module).update(_OFFERED.get(name, {}), __getattr__=refuse)
    if name == "deepspeed":
        for each in _OFFERED:
            importlib.import_module(each)
        for short, path in SHORT_NAMES.items():
            setattr(module, short, importlib.import_module(f"deepspeed.{path}"))


def _refusal(name: str) -> str:
    return (
        f"{name} is not available: DeepSpeed is not installed, and paramd-run stands in only for "
        "its engine, its Adams, zero, comm and common utilities. Remove its use, or install "
        "DeepSpeed if it is only a utility. Pipeline, tensor and sequence parallelism and "
        "DeepSpeed's inference kernels need DeepSpeed's own launcher."
    )

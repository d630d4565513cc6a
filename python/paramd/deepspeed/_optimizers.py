"""The optimizers that a config can name, with DeepSpeed's defaults."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import SGD, Adagrad, Adam, AdamW
from torch.optim.optimizer import Optimizer, ParamsT

from paramd.optim import Lion

_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
_TYPES: dict[str, tuple[Callable[..., Optimizer], dict[str, Any]]] = {
    "Adam": (AdamW, _ADAM),
    "AdamW": (AdamW, _ADAM),
    "Adagrad": (Adagrad, {"lr": 1e-2, "eps": 1e-10, "weight_decay": 0.0}),
    "Lion": (Lion, {"lr": 1e-3, "betas": (0.9, 0.999), "weight_decay": 0.0}),
    "SGD": (SGD, {"lr": 1e-3, "weight_decay": 0.0}),
}


def defaults(name: str, written: Mapping[str, Any]) -> Mapping[str, Any]:
    if written.get("torch_adam") and written.get("adam_w_mode", True):
        return _ADAM | {"weight_decay": 0.01}
    return _TYPES[name][1]


def build(name: str, params: ParamsT, parameters: Mapping[str, Any]) -> Optimizer:
    options = dict(parameters)
    options.pop("torch_adam", None)
    create = _TYPES[name][0] if options.pop("adam_w_mode", True) else Adam
    return create(params, **options)

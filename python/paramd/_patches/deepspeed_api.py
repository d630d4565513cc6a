"""The few names of DeepSpeed that ZeRO-3 scripts use around a trainer, made harmless."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import enum
import importlib
import os
from collections.abc import Iterable
from types import ModuleType
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from paramd._model.weights import weight_of
from paramd._native import Error
from paramd._patches import deepspeed_access
from paramd._tensors.deferred import DeferredParameter
from paramd._upstream.patching import patch

_ZERO = "deepspeed.runtime.zero"
_PARTITION = "deepspeed.runtime.zero.partition_parameters"
_UTILS = ("deepspeed.utils", "deepspeed.utils.tensor_fragment")
_TRAINING_REMEDY = (
    "Train with Transformers' Trainer, Accelerate or Lightning, or call "
    "paramd.attach(model, optimizer) and keep a plain PyTorch loop"
)


class GatheredParameters:
    """Weights are readable anyway, so this only broadcasts what `modifier_rank` has written."""

    def __init__(
        self,
        params: Tensor | Iterable[Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: object = None,
        enabled: bool = True,
    ) -> None:
        self._modifier = modifier_rank if enabled else None
        given = [params] if isinstance(params, Tensor) else params or []
        self._written = [x for x in (given if self._modifier is not None else []) if x is not None]

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, *details: object) -> None:
        if error_type is not None or not dist.is_initialized() or dist.get_world_size() == 1:
            return
        is_modifier = dist.get_rank() == self._modifier
        for parameter in self._written:
            # If the modifier has not read a deferred parameter, every rank has it as in its file.
            is_untouched = isinstance(parameter, DeferredParameter) or parameter.is_meta
            if (weight := weight_of(parameter)) is not None:
                is_untouched = weight.index not in weight.weights.writes.copies
            box = [parameter.detach().cpu() if is_modifier and not is_untouched else None]
            dist.broadcast_object_list(box, src=self._modifier)
            if box[0] is not None and not is_modifier:
                parameter.data.copy_(box[0])


class Init(contextlib.nullcontext[None], contextlib.ContextDecorator):
    """Does nothing: weights move to the shards when a model is attached, not when it is built."""

    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__()


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int | None = None,
    verbose: bool = True,
    timeout: datetime.timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Starts torch's default process group, unless it exists."""
    if dist.is_initialized() or dist_init_required is False:
        return
    backend = dist_backend or ("nccl" if torch.cuda.is_available() else "gloo")
    if backend == "nccl":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    dist.init_process_group(backend, init_method, timeout, world_size, rank)


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("DeepSpeed")
    for name in ("deepspeed", "deepscale"):
        group.add_argument(f"--{name}", action="store_true", help="for the script to read")
        group.add_argument(f"--{name}_config", metavar="FILE", help="a DeepSpeed config")
    return parser


def set_z3_leaf_modules(model: torch.nn.Module, *arguments: object, **options: object) -> list[Any]:
    """Does nothing, since ranks may take different paths through any module."""
    return []


def initialize(*arguments: object, **options: object) -> NoReturn:
    raise Error(
        f"deepspeed.initialize would train without paramd. {_TRAINING_REMEDY}. "
        "To train with DeepSpeed itself, use torchrun instead of paramd-run."
    )


def patch_deepspeed() -> None:
    """Replaces the real package's names that would train without paramd, or silently do nothing."""
    patch("deepspeed", initialize=initialize, init_distributed=init_distributed)
    for module in (_ZERO, _PARTITION):
        patch(module, Init=Init, GatheredParameters=GatheredParameters)
    for module in _UTILS:
        patch(module, **_by_name(deepspeed_access.FUNCTIONS))


def fill(module: ModuleType) -> None:
    """Makes `module` the stand-in for DeepSpeed's module of that name."""
    name = module.__name__
    offered: list[Any]
    if name == "deepspeed":
        offered = [add_config_arguments, init_distributed, initialize]
        vars(module).update(zero=importlib.import_module(_ZERO))
        importlib.import_module("deepspeed.utils")
        importlib.import_module(_PARTITION)
    elif name in (_ZERO, _PARTITION):
        offered = [GatheredParameters, Init, ZeroParamStatus]
    elif name in _UTILS:
        offered = [set_z3_leaf_modules, *deepspeed_access.FUNCTIONS]
    elif name == "deepspeed.runtime":
        offered = []
    else:
        # Under the submodule's own name, `from ... import` would swallow the message.
        raise ModuleNotFoundError(_refusal(name), name="deepspeed")

    def refuse(attribute: str) -> NoReturn:
        raise AttributeError(_refusal(f"{name}.{attribute}"))

    vars(module).update(_by_name(offered), __getattr__=refuse)


def _by_name(things: Iterable[Any]) -> dict[str, Any]:
    return {each.__name__: each for each in things}


def _refusal(name: str) -> str:
    if name.startswith("deepspeed.ops"):
        remedy = "Use torch.optim.AdamW for FusedAdam or DeepSpeedCPUAdam; the shards run it fused"
    else:
        remedy = f"Remove its use, or install DeepSpeed if it is only a utility. {_TRAINING_REMEDY}"
    return (
        f"{name} is not available: DeepSpeed is not installed, and paramd-run stands in only for "
        "zero.GatheredParameters, zero.Init, ZeroParamStatus, set_z3_leaf_modules, "
        f"safe_get_*, safe_set_*, init_distributed and add_config_arguments. {remedy}."
    )

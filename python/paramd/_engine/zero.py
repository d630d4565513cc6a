"""deepspeed.zero. Weights are always readable here, so little is left for it to do."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from paramd._engine.loop import engine_of
from paramd._model.weights import weight_of
from paramd._tensors.deferred import DeferredParameter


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
            engine = engine_of(parameter)
            if engine is not None and engine.zero_optimization_stage() < 3:
                continue  # DeepSpeed does nothing then, so one rank may have entered alone.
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


class OffloadDeviceEnum(enum.StrEnum):
    none = "none"
    cpu = "cpu"
    nvme = "nvme"


OffloadStateTypeEnum = enum.StrEnum(
    "OffloadStateTypeEnum", "optim_states hp_params lp_params lp_grads contiguous_grad_buffer"
)


def set_z3_leaf_modules(model: nn.Module, *arguments: object, **options: object) -> list[Any]:
    """Does nothing, since ranks may take different paths through any module."""
    return []


def register_external_parameter(module: nn.Module, parameter: Tensor) -> None:
    """Does nothing, since any module may use any parameter."""

"""Replaces DeepSpeed's safe_get_* and safe_set_*, which ignore parameters outside ZeRO."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from paramd import _native
from paramd._engine.loop import engine_of
from paramd._frameworks.ranks import barrier, on_first_rank
from paramd._job import Job
from paramd._model.layout import for_upload
from paramd._model.weights import weight_of
from paramd._native import Error
from paramd._tensors.lazy import LazyTensor


def safe_get_full_fp32_param(param: Tensor) -> Tensor:
    if not isinstance(param, LazyTensor):
        return param.detach().to(torch.float32, copy=True)
    job, index = _locate(param)
    is_trained = job._layout.entries[index].group is not None
    return _read(job, index, "master") if is_trained else param.detach().float().clone()


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    """Every rank must call it, as under ZeRO."""
    if not isinstance(param, LazyTensor):
        param.data.copy_(value.reshape(param.shape))
        return
    job, index = _locate(param)
    entry = job._layout.entries[index]
    if job._gradients.any_sent() or job._weights.in_slots:
        raise Error(
            f"setting parameter '{entry.name}' now would drop this step's gradients; set it "
            "between steps"
        )
    values = for_upload(value, entry.dtype).reshape(param.shape)
    # No rank may still be reading the old values, nor go on before the new ones have arrived.
    barrier()
    on_first_rank(lambda: job._writer.write(_native.Contents([(index, "weight", values)], {}, [])))
    job._weights.writes.drop([index])


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor:
    job, index = _locate(param)
    entry, optimizer = job._layout.entries[index], job._optimizers
    moments = optimizer.moments_of(entry) if optimizer else {}
    if optim_state_key not in moments:
        kept = ", ".join(map(repr, moments)) or "none"
        raise Error(
            f"parameter '{entry.name}' has no optimizer state {optim_state_key!r}; it has {kept}"
        )
    return _read(job, index, moments[optim_state_key])


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> NoReturn:
    raise Error(
        "paramd cannot set one parameter's optimizer state; change optimizer.state_dict(), and "
        "give it to optimizer.load_state_dict()"
    )


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    gradient = _averaged_gradient(param)
    return None if gradient is None else gradient.detach().to(torch.float32, copy=True)


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    if (gradient := _averaged_gradient(param)) is None:
        raise Error("safe_set_full_grad was given a parameter that has no gradient")
    gradient.copy_(value.reshape(param.shape))


def _averaged_gradient(parameter: Tensor) -> Tensor | None:
    if (engine := engine_of(parameter)) is not None:
        engine._average_direct_gradients()
    return parameter.grad


def safe_update_full_grad_vectorized(
    param_list: list[Tensor], update_func: Callable[[Tensor, Tensor], Tensor]
) -> None:
    for parameter in param_list:
        if (gradient := safe_get_full_grad(parameter)) is not None:
            safe_set_full_grad(parameter, update_func(gradient, parameter))


def _refusing(name: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise Error(
            f"{name} is for a rank's partition, and under paramd ranks have none; use "
            f"{name.replace('_local_', '_full_')}"
        )

    refuse.__name__ = name
    return refuse


FUNCTIONS: list[Callable[..., Any]] = [
    safe_get_full_fp32_param,
    safe_set_full_fp32_param,
    safe_get_full_optimizer_state,
    safe_set_full_optimizer_state,
    safe_get_full_grad,
    safe_set_full_grad,
    safe_update_full_grad_vectorized,
    *(
        _refusing(f"safe_{verb}_local_{what}")
        for verb in ("get", "set")
        for what in ("fp32_param", "optimizer_state", "grad")
    ),
]


def _locate(parameter: Tensor) -> tuple[Job, int]:
    """Returns the parameter's job, and its index in that job."""
    weight = weight_of(parameter)
    if weight is None or weight.weights.parameters[weight.index] is not parameter:
        raise Error("DeepSpeed's safe_* functions need a parameter of an attached model itself")
    weight.weights.check_open(f"parameter '{weight.name}'")
    if (job := weight.weights.job()) is None:
        raise Error(f"parameter '{weight.name}' has outlived its model, and so its job")
    return job, weight.index


def _read(job: Job, index: int, part: _native._Part) -> Tensor:
    weights = job._weights
    weights.refresh()
    values = weights.while_held(lambda: weights.read_whole({index: part}))[index]
    return values.to(weights.device.torch)

"""Copies of a model's structure, without its weights, and taking a model out of its job."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from paramd._model.layout import Layout
from paramd._model.modules import unlink_module
from paramd._model.weights import Weights
from paramd._tensors.lazy import LOCAL_GRAD, user_attributes


def twin_of(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """Returns unlinked copies of the modules, with `convert` applied to their tensors.

    The twin is for reading and rearranging, not for running: hooks and patched methods still refer
    to the original. copy.deepcopy would follow those, and fetch all that they lead to.
    """
    twins: dict[int, Any] = {}

    def tensor_for(tensor: Tensor | None) -> Any:
        if tensor is not None and id(tensor) not in twins:
            twins[id(tensor)] = convert(tensor)
        return twins.get(id(tensor))

    for module in model.modules():
        twin = twins[id(module)] = object.__new__(type(module))
        for name, value in vars(module).items():
            vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
        for tensors in (twin._parameters, twin._buffers):
            tensors.update({name: tensor_for(tensor) for name, tensor in tensors.items()})
        unlink_module(twin)
    for module in model.modules():
        children = {name: twins.get(id(child)) for name, child in module._modules.items()}
        twins[id(module)]._modules.update(children)
    return twins[id(model)]  # type: ignore[no-any-return]


def take_out(layout: Layout, weights: Weights) -> None:
    """Gives the model ordinary weights, all of one step, and the layout a twin with the lazy ones.

    If the weights cannot be read, nothing changes.
    """
    plain: dict[int, nn.Parameter] = {}

    def read() -> None:
        for index, lazy in enumerate(weights.parameters):
            values = weights.read_whole({index: "weight"})[index]
            parameter = plain[id(lazy)] = nn.Parameter(values.to(layout.device), lazy.requires_grad)
            parameter.grad = LOCAL_GRAD.__get__(lazy)
            vars(parameter).update(user_attributes(lazy))

    model = layout.model
    with torch.inference_mode(False):
        weights.while_held(read)
        # The job goes on loading its buffers after a restore, so it needs its own.
        buffers = set(map(id, model.buffers()))
        layout.model = twin_of(model, lambda each: each.clone() if id(each) in buffers else each)
    for module in model.modules():
        for name, lazy in list(module._parameters.items()):
            if id(lazy) in plain:
                module._parameters[name] = plain[id(lazy)]
        # The outermost still leads to the job, so that one rank may leave and the others not.
        unlink_module(module, keep_job=module is model)

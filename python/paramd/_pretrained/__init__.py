"""Makes from_pretrained return weights that cost no private memory.

Transformers' own loader runs, on tensors that only record what it does to them. A weight that it
leaves alone is an ordinary parameter on the checkpoint's mapping; any other is deferred.

What the script writes or assigns still takes private memory. So do a cast of a single layer or of a
convolution, a deepcopy of mapped weights, and resize_token_embeddings, whose mean_resizing makes
two float32 copies of the matrix.
"""

from __future__ import annotations

import copy
import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from paramd._tensors import mappings
from paramd._tensors.deferred import DeferredParameter, cast_later, deferred_parameter
from paramd._tensors.recipes import Stored, Traced, Untraceable, read
from paramd._upstream import find

_logger = logging.getLogger("paramd")


def load(
    plain_load: Callable[..., Any],
    model: nn.Module,
    state_dict: dict[str, Any],
    load_config: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Wraps convert_and_load_state_dict_in_model, which is `plain_load`."""
    if not _is_from_mapped_files_to_cpu(model, load_config):
        return plain_load(model, state_dict, load_config, *args, **kwargs)
    # Conversions remember what they have matched, so a second try needs a fresh copy.
    unused_mapping = copy.deepcopy(load_config.weight_mapping)
    traced = {
        key: stored if key.endswith("_extra_state") else _traced(stored)
        for key, stored in state_dict.items()
    }
    try:
        result = plain_load(model, traced, load_config, *args, **kwargs)
    except Untraceable as reason:
        _logger.warning(
            "%s is converted in this process's memory, because %s", type(model).__name__, reason
        )
        load_config = dataclasses.replace(load_config, weight_mapping=unused_mapping)
        return plain_load(model, state_dict, load_config, *args, **kwargs)
    for prefix, module in model.named_modules():
        for attribute, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if isinstance(tensor, Traced):
                name = f"{prefix}.{attribute}" if prefix else attribute
                setattr(module, attribute, _usable(name, tensor))
    return result


def _is_from_mapped_files_to_cpu(model: nn.Module, load_config: Any) -> bool:
    return (
        # A given state dict, like a PEFT adapter's, belongs to the caller, who may change it.
        load_config.pretrained_model_name_or_path is not None
        and not hasattr(model, "peft_config")
        and load_config.hf_quantizer is None
        and load_config.device_map is None
        and load_config.device_mesh is None
        and not getattr(load_config, "disable_mmap", False)
    )


def _traced(stored: Any) -> Any:
    """Takes a tensor, a slice of a safetensors file, or whatever else a pickle held."""
    values = stored[...] if hasattr(stored, "get_shape") else stored
    if type(values) in (Tensor, nn.Parameter) and values.layout is torch.strided:
        return Traced.of(values.detach())
    return stored


def _usable(name: str, traced: Traced) -> Tensor:
    recipe = traced.recipe
    usable: Any
    if not isinstance(traced, nn.Parameter):
        usable = read(recipe)
    elif isinstance(recipe, Stored):
        usable = nn.Parameter(mappings.mark_mapped(recipe.values), traced.requires_grad)
    else:
        usable = deferred_parameter(name, recipe, traced, traced.requires_grad)
    usable._is_hf_initialized = True
    return usable  # type: ignore[no-any-return]


def apply(model: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
    """Replaces the method behind .to() and .half(), to defer casts of file-backed parameters."""
    for name, parameter in model.named_parameters(recurse=recurse):
        # With four dimensions or five, `fn` may change the memory format too.
        if _is_file_backed(parameter) and parameter.ndim < 4:
            sample = fn(torch.empty(0, dtype=parameter.dtype, device="cpu"))
            if sample.is_cpu and sample.dtype is not parameter.dtype:
                cast_later(name, parameter, sample.dtype)
    return super(find("transformers.modeling_utils:PreTrainedModel"), model)._apply(fn, recurse)


def _is_file_backed(parameter: Tensor) -> bool:
    if type(parameter) is nn.Parameter and parameter.layout is torch.strided:
        return mappings.is_mapped(parameter)
    return isinstance(parameter, DeferredParameter)

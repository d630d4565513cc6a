"""Makes from_pretrained return weights that cost no private memory.

Transformers' own loader runs, on tensors that only record what it does to them. A weight that it
leaves alone is an ordinary parameter on the checkpoint's mapping; any other is deferred.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import importlib
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from paramd._tensors import mappings
from paramd._tensors.deferred import DeferredParameter, cast_later, deferred_parameter
from paramd._tensors.recipes import Stored, Traced, Untraceable, read

_logger = logging.getLogger("paramd")
_plain_load: Callable[..., Any] | None = None


def check_transformers_version() -> None:
    version = importlib.import_module("transformers").__version__
    if int(version.partition(".")[0]) < 5:
        raise ImportError(  # Transformers' lazy imports would hide a RuntimeError.
            f"paramd needs Transformers 5 or later, but this is {version}; "
            "run: pip install 'transformers>=5'"
        )


def install() -> None:
    """Does nothing if it is installed already."""
    global _plain_load
    if _plain_load is not None:
        return
    check_transformers_version()
    modeling: Any = importlib.import_module("transformers.modeling_utils")
    _plain_load = modeling.convert_and_load_state_dict_in_model
    modeling.convert_and_load_state_dict_in_model = functools.partial(_load, _plain_load)
    modeling.PreTrainedModel._apply = _apply


def _load(
    plain_load: Callable[..., Any],
    model: nn.Module,
    state_dict: dict[str, Any],
    load_config: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not _is_from_mapped_files_to_cpu(model, load_config):
        return plain_load(model, state_dict, load_config, *args, **kwargs)
    # Conversions remember what they have matched.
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
        # A state dict, or an adapter's, is the caller's, who may change it later.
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


def _apply(model: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
    """Module.to(), .half() and the like, with the casts of file-backed parameters put off."""
    for name, parameter in model.named_parameters(recurse=recurse):
        # With four dimensions or five, `fn` may change the memory format too.
        if _is_file_backed(parameter) and parameter.ndim < 4:
            sample = fn(torch.empty(0, dtype=parameter.dtype, device="cpu"))
            if sample.is_cpu and sample.dtype is not parameter.dtype:
                cast_later(name, parameter, sample.dtype)
    modeling = importlib.import_module("transformers.modeling_utils")
    return super(modeling.PreTrainedModel, model)._apply(fn, recurse)


def _is_file_backed(parameter: Tensor) -> bool:
    if type(parameter) is nn.Parameter and parameter.layout is torch.strided:
        return mappings.is_mapped(parameter)
    return isinstance(parameter, DeferredParameter)

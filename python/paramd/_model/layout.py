"""Decides where each of a model's tensors will live, and refuses a model that cannot be held."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from paramd import _native
from paramd._model import huggingface
from paramd._model.groups import Groups
from paramd._native import Error
from paramd._tensors.deferred import DeferredParameter, values_of
from paramd._tensors.lazy import LazyTensor
from paramd._upstream.patching import wrap

OUTSIDE = "param_groups."  # A parameter outside the model is named after its group and place.
TRAINABLE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_PLAIN_TYPES = (LazyTensor, Tensor, nn.Parameter, DeferredParameter)
_STORED_DTYPES = (
    *TRAINABLE_DTYPES,
    torch.float64,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
)


@dataclasses.dataclass(eq=False)
class Entry:
    """A parameter that goes to the shards."""

    parameter: Tensor
    names: list[str]
    dtype: torch.dtype
    group: int | None  # None means frozen.
    is_outside: bool = False  # An optimizer has it, but the model does not.

    @property
    def name(self) -> str:
        return self.names[0]

    def spec(self, unexported: Collection[str], updated_by_trainers: bool) -> _native.TensorSpec:
        return _native.TensorSpec(
            name=self.name,
            aliases=self.names[1:],
            unexported_names=[name for name in self.names if name in unexported],
            shape=self.parameter.shape,
            dtype=dtype_name(self.dtype),
            group=self.group,
            updated_by_trainers=updated_by_trainers,
            is_extra=self.is_outside,
        )


class Layout:
    """A model as its job has it. Creating it changes nothing."""

    def __init__(
        self,
        model: nn.Module,
        groups: Groups | None,
        dtype: torch.dtype | None,
        device: torch.device,
    ) -> None:
        _check_wrappers(model)
        huggingface.check_libraries(model)
        self.model = model
        self.groups = groups
        self.device = device
        self.has_grown = False  # Some of the trained parameters are frozen in the model for now.
        self._dtype = dtype
        self.entries: list[Entry] = []
        self.entries += self.new_entries(only_trained=False)
        if not self.entries:
            raise Error("the model has no parameter that the shards can hold")
        self.take_stock()

    def new_entries(self, only_trained: bool) -> list[Entry]:
        """Returns the parameters that belong on the shards, and are not among the entries yet."""
        model, dtype, keys = self.model, self._dtype, _keys_by_tensor(self.model)
        named = {id(parameter): (name, parameter) for name, parameter in model.named_parameters()}
        members = self.members()
        outside = {
            id(parameter): (f"{OUTSIDE}{number}.{place}", parameter)
            for number, group in enumerate(self.groups.param_groups if self.groups else [])
            for place, parameter in enumerate(group["params"])
            if id(parameter) not in named
        }
        known = {id(entry.parameter) for entry in self.entries}
        uncast = _parameters_beside_statistics(model) | huggingface.kept_in_float32(model, dtype)
        uncast.update(outside)  # The code that uses them knows nothing of the job's dtype.
        local = _biases_of_quantized_layers(model)
        entries = []
        for key, (name, parameter) in (named | outside).items():
            group = members.get(key) if parameter.requires_grad else None
            if key in known or (only_trained and group is None):
                continue
            if key in outside:
                _check_may_be_outside(name, parameter, set(map(id, model.buffers())))
            is_cast = parameter.is_floating_point() and key not in uncast
            target = dtype if dtype is not None and is_cast else parameter.dtype
            may_go = group is not None or key not in local
            if may_go and _goes_to_shards(name, parameter, target, is_trained=group is not None):
                entries.append(Entry(parameter, keys[key] or [name], target, group, key in outside))
            elif parameter.device not in (self.device, torch.device("meta")):
                raise Error(
                    f"parameter '{name}' stays in this process, and is on {parameter.device}; "
                    f"move it to {self.device} before attaching"
                )
        _check_overlaps(model, entries)
        return entries

    def take_stock(self) -> None:
        """Takes the model as it is now for the one that the entries describe."""
        self._parameters = list(self.model.named_parameters(remove_duplicate=False))
        keys = _keys_by_tensor(self.model)
        state = [key for each in keys.values() for key in each]
        # A buffer is known by its key in the state dict, which a hook may have renamed.
        self._buffer_keys: dict[str, str] = {}
        for path, module, attribute in _persistent_buffers(self.model):
            candidates = keys[id(module._buffers[attribute])]
            if candidates and path not in candidates:
                self._buffer_keys[path] = candidates[0]

        names = {name for entry in self.entries for name in entry.names}
        self.unsaved_names = names.difference(state)
        stored = names | self.buffers().keys()
        self.local_keys = [key for key in state if key not in stored]

    def members(self) -> dict[int, int]:
        """Returns the group of each of the optimizers' parameters, by the parameter's id."""
        members: dict[int, int] = {}
        for number, group in enumerate(self.groups.param_groups if self.groups else []):
            for parameter in group["params"]:
                if id(parameter) in members:
                    names = (name for name, x in self.model.named_parameters() if x is parameter)
                    raise Error(
                        f"parameter '{next(names, '?')}' is in the optimizer twice, or in two "
                        "optimizers; list it once"
                    )
                members[id(parameter)] = number
        return members

    def follow(self, tensors: Sequence[tuple[str, int | None]]) -> None:
        """Takes the job's order, and trains what the job has come to train since it was created."""
        places, members = {name: n for n, (name, _) in enumerate(tensors)}, self.members()
        self.entries.sort(key=lambda entry: places[entry.name])
        for entry, (_, group) in zip(self.entries, tensors, strict=False):
            if group is not None and members.get(id(entry.parameter)) == group:
                entry.group = group

    def buffers(self) -> dict[str, tuple[nn.Module, str]]:
        """The module and attribute of each buffer that the job keeps. A buffer may be None."""
        return {
            self._buffer_keys.get(path, path): (module, attribute)
            for path, module, attribute in _persistent_buffers(self.model)
            if (buffer := module._buffers[attribute]) is None or is_storable(buffer, buffer.dtype)
        }

    def check_none_has_left(self) -> None:
        """Raises if a parameter on the shards was removed or replaced. New ones stay local."""
        present = set(map(id, self.model.parameters()))
        for entry in self.entries:
            if id(entry.parameter) not in present and not entry.is_outside:
                raise Error(
                    f"parameter '{entry.name}' was removed or replaced after paramd.attach, so the "
                    "job no longer matches the model. Resize embeddings and tie weights before "
                    "attaching"
                )

    def check_unchanged(self) -> None:
        """Also raises if parameters were added. Wrapping a module is harmless."""
        current = list(self.model.named_parameters(remove_duplicate=False))
        before, now = _identities(self._parameters), _identities(current)
        # A parametrization that comes and goes, like PEFT's on experts, changes the order.
        if list(before.values()) == list(now.values()) or before == now:
            return
        known = set(before.values())
        added = (name for name, identity in now.items() if identity not in known)
        changed = (name for name in before | now if before.get(name) != now.get(name))
        raise Error(
            f"parameter '{next(added, None) or next(changed)}' was added, removed or replaced "
            "after paramd.attach, so the job no longer matches the model. Resize embeddings, tie "
            "weights and add heads or adapters before attaching"
        )


def check_dtype(dtype: torch.dtype | None) -> None:
    if dtype is not None and dtype not in TRAINABLE_DTYPES:
        raise ValueError(f"dtype must be torch.float32, bfloat16 or float16, not {dtype!r}")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def for_upload(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts values to upload into a tensor of `dtype`. Masters keep full precision."""
    values = values.clone() if isinstance(values, LazyTensor) else values_of(values)
    if dtype not in TRAINABLE_DTYPES:
        values = values.to(dtype)
    elif values.dtype not in TRAINABLE_DTYPES:
        values = values.float()
    return values.detach().cpu().to_dense().contiguous()


def host_copy(values: Tensor) -> Tensor:
    return values.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()


def _identities(parameters: Iterable[tuple[str, Tensor]]) -> dict[str, object]:
    """A frozen quantized parameter is known by its type, since each .to() makes a new object."""
    return {
        name: id(each) if type(each) in _PLAIN_TYPES or each.requires_grad else type(each)
        for name, each in parameters
    }


@functools.cache
def _refuse_later_ddp() -> None:
    @wrap("torch.nn.parallel:DistributedDataParallel", "__init__")
    def refuse(plain: Any, wrapper: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        for parameter in module.parameters():
            if isinstance(parameter, LazyTensor):
                raise Error(
                    f"parameter '{parameter._source.name}' is attached, and paramd averages "
                    "gradients itself; leave out DistributedDataParallel"
                )
        plain(wrapper, module, *args, **kwargs)


def _check_wrappers(model: nn.Module) -> None:
    _refuse_later_ddp()
    for module in model.modules():
        kind = type(module).__name__
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise Error(
                f"the model is wrapped in {kind}, but paramd averages gradients itself; "
                "attach the bare model"
            )
        if isinstance(module, torch.jit.ScriptModule):
            raise Error(f"the model contains TorchScript ({kind}); attach the eager model")


def _keys_by_tensor(model: nn.Module) -> dict[int, list[str]]:
    keys: dict[int, list[str]] = defaultdict(list)
    state = model.state_dict(keep_vars=True)
    for key, value in state.items():
        keys[id(value)].append(key)
    return keys


def _check_may_be_outside(name: str, parameter: Tensor, buffers: Collection[int]) -> None:
    if parameter.is_meta or id(parameter) in buffers:
        raise Error(
            f"the optimizer's {name}, of shape {tuple(parameter.shape)}, is not a parameter of the "
            "model, and has no values of its own. Build the optimizer after changing the model"
        )


def _parameters_beside_statistics(model: nn.Module) -> set[int]:
    """Batch norm needs its scale and shift in the dtype of its statistics, which are never cast."""
    return {
        id(parameter)
        for module in model.modules()
        if isinstance(module, nn.modules.batchnorm._NormBase) and module.running_mean is not None
        for parameter in module.parameters(recurse=False)
    }


def _biases_of_quantized_layers(model: nn.Module) -> set[int]:
    """bitsandbytes converts these biases in place, so frozen ones must stay in this process."""
    return {
        id(module._parameters.get("bias"))
        for module in model.modules()
        if type(module._parameters.get("weight")).__module__.startswith("bitsandbytes.")
    }


def is_storable(tensor: Tensor, dtype: torch.dtype) -> bool:
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and dtype in _STORED_DTYPES
    )


def _goes_to_shards(name: str, parameter: Tensor, dtype: torch.dtype, is_trained: bool) -> bool:
    if nn.parameter.is_lazy(parameter):
        raise Error(f"parameter '{name}' has no shape yet; run a forward pass before attaching")
    if parameter.is_inference():
        raise Error(f"parameter '{name}' was made in inference mode; build the model outside it")
    if not is_trained:
        return is_storable(parameter, dtype)
    if dtype not in TRAINABLE_DTYPES:
        raise Error(
            f"parameter '{name}' is {dtype_name(dtype)}, but only float32, bfloat16 and float16 "
            "can be trained; convert it or freeze it"
        )
    if not is_storable(parameter, dtype):
        raise Error(
            f"parameter '{name}' is a {type(parameter).__name__} with layout {parameter.layout}, "
            "but only a dense nn.Parameter can be trained; freeze it, and it stays in this process"
        )
    return True


def _check_overlaps(model: nn.Module, entries: list[Entry]) -> None:
    """Separate tensors that share memory would drift apart on the shards."""
    tensors = [(entry.name, entry.parameter, True) for entry in entries]
    tensors += [(name, buffer, False) for name, buffer in model.named_buffers()]
    spans = []
    for name, tensor, is_parameter in tensors:
        has_memory = not isinstance(tensor, LazyTensor | DeferredParameter) and not tensor.is_meta
        if has_memory and is_storable(tensor, tensor.dtype) and tensor.numel() > 0:
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            extent = (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize
            spans.append((tensor.data_ptr(), tensor.data_ptr() + extent, name, is_parameter))
    # These hold the furthest end so far, with its tensor's name. Two buffers may overlap.
    of_any = of_parameters = (0, "")
    for start, end, name, is_parameter in sorted(spans, key=lambda span: span[0]):
        reach, other = of_any if is_parameter else of_parameters
        if start < reach:
            raise Error(
                f"'{other}' and '{name}' are separate tensors that share memory. To tie "
                "them, use one nn.Parameter in both places; otherwise .clone() one"
            )
        of_any = max(of_any, (end, name))
        if is_parameter:
            of_parameters = (end, name)


def _persistent_buffers(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute in module._buffers:
            if attribute not in module._non_persistent_buffers_set:
                yield f"{prefix}.{attribute}" if prefix else attribute, module, attribute

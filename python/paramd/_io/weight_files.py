"""Weights from a model's files: safetensors, or a state dict that torch.save wrote.

If a folder has the model in several forms, the one that Transformers would load is taken. An
embedding with another number of rows loads the common rows, and keeps the rest of its own.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import re
from pathlib import Path

import torch
from torch import Tensor, nn

from paramd._io.origin import Origin, has_values
from paramd._model import huggingface
from paramd._model.buffers import Buffers, same_bits
from paramd._model.layout import Layout, dtype_name
from paramd._native import Error, is_pickled, list_weight_files
from paramd._pretrained import conversions
from paramd._tensors.deferred import values_of
from paramd._tensors.recipes import Traced, read

_logger = logging.getLogger("paramd")


@dataclasses.dataclass(eq=False)
class _Target:
    """A parameter or a buffer of the model, and what the files hold for it."""

    names: list[str]
    own: Tensor
    # The files may hold a tied parameter under several of its names.
    saved: list[conversions.Converted] = dataclasses.field(default_factory=list)
    is_loaded: bool = False

    @property
    def name(self) -> str:
        return self.names[0]


def fill(origin: Origin, path: Path, layout: Layout) -> None:
    """Replaces the weights and buffers of `origin`, except new ones, which it names in warnings.

    Only buffers are read here.
    """
    parameters = [_Target(entry.names, entry.parameter) for entry in layout.entries]
    inside = [
        x for x, entry in zip(parameters, layout.entries, strict=True) if not entry.is_outside
    ]
    buffers = [_Target([key], buffer) for key, buffer in Buffers(layout).items()]
    stored = _open(path)
    matching = _Matching(path, layout.model, stored, inside, buffers)
    for index, target in enumerate(parameters):
        if target.is_loaded:
            origin.values[index, "weight"] = functools.partial(matching.read_values, target)
    for target in buffers:
        if target.is_loaded:
            values = matching.read_values(target)
            origin.buffers[target.name] = values.to(target.own.dtype).contiguous()
    matching.report()


class _Matching:
    """Matches saved tensors with a model's. Creating it refuses files that do not fit."""

    def __init__(
        self,
        path: Path,
        model: nn.Module,
        stored: dict[str, Traced],
        parameters: list[_Target],
        buffers: list[_Target],
    ) -> None:
        self._path = path
        self._targets = parameters + buffers
        self._pretrained = huggingface.Pretrained.inside(model)
        self._match(stored)
        used = {key for target in self._targets for saved in target.saved for key in saved.keys}
        self._unused = stored.keys() - used

        vocabulary = _vocabulary_tensors(model)
        for target in self._targets:
            target.is_loaded = bool(target.saved) and all(
                self._fits(target, saved, id(target.own) in vocabulary) for saved in target.saved
            )
        self._check_rest_is_new(parameters, buffers)

    def report(self) -> None:
        for target in self._targets:
            if not target.is_loaded:
                _logger.warning("%s, so it keeps the model's own values", self._difference(target))
            elif target.saved[0].tensor.shape != target.own.shape:
                rows = min(len(target.own), len(target.saved[0].tensor))
                _logger.warning("%s, so only %d rows are loaded", self._difference(target), rows)
        if self._unused:
            _logger.warning(
                "the model does not use %d tensors of %s, such as '%s'",
                len(self._unused),
                self._path,
                min(self._unused),
            )

    def _match(self, stored: dict[str, Traced]) -> None:
        inner: dict[str, str] = {}
        if self._pretrained is None:
            available = {key: conversions.Converted(each, [key]) for key, each in stored.items()}
        else:
            inner = self._pretrained.inner_names(
                n for target in self._targets for n in target.names
            )
            available = conversions.convert(self._pretrained.model, stored, inner.values())
        for target in self._targets:
            names = [name for name in target.names if name in available]
            names = names or [inner[name] for name in target.names if inner.get(name) in available]
            target.saved = [available[name] for name in dict.fromkeys(names)]

    def _fits(self, target: _Target, saved: conversions.Converted, has_token_rows: bool) -> bool:
        theirs, own = saved.tensor, target.own
        is_quantized = theirs.itemsize == 1 or not theirs.is_floating_point()
        if is_quantized and isinstance(own, nn.Parameter) and own.is_floating_point():
            raise Error(
                f"'{saved.keys[0]}' is {dtype_name(theirs.dtype)} in {self._path}, but "
                f"{dtype_name(own.dtype)} in the model; weights= does not dequantize"
            )
        if theirs.shape == own.shape:
            return True
        if not has_token_rows or theirs.ndim != own.ndim or theirs.shape[1:] != own.shape[1:]:
            return False
        return len(theirs) > len(own) or has_values(own)

    def _check_rest_is_new(self, parameters: list[_Target], buffers: list[_Target]) -> None:
        """Refuses a tensor that the files lack, unless it looks like a new head or adapter.

        If the loaded parameters were on the meta device, the user gave the others their values on
        purpose. Otherwise every parameter has random values, so only the names tell what is new.
        """
        loaded = [target for target in parameters if target.is_loaded]
        rest = [target for target in parameters if not target.is_loaded]
        has_chosen_values = not all(has_values(target.own) for target in loaded)
        loaded_patterns = {
            _without_layer_numbers(name)
            for target in self._targets
            if target.is_loaded
            for name in target.names
        }
        modules = {name.rpartition(".")[0] for target in loaded for name in target.names}

        def is_new(target: _Target) -> bool:
            is_parameter = isinstance(target.own, nn.Parameter)
            if is_parameter and has_chosen_values:
                return True
            if self._pretrained is not None and self._pretrained.may_be_new(target.name):
                return True
            if target.saved or (is_parameter and self._pretrained is not None):
                return False
            return (
                _without_layer_numbers(target.name) not in loaded_patterns
                and target.name.rpartition(".")[0] not in modules
            )

        for target in rest + [target for target in buffers if not target.is_loaded]:
            if not has_values(target.own):
                raise Error(f"{self._difference(target)}, and {self._remedy(target)}")
            if not is_new(target):
                raise Error(
                    f"{self._difference(target)}, and it does not look like a new head or adapter. "
                    "If it is new, put the parameters that are to be loaded on the meta device"
                )
        if not has_chosen_values and _size(rest) > _size(loaded):
            raise Error(
                f"{self._difference(rest[0])}. Most of the model ({len(rest)} of "
                f"{len(parameters)} parameters) would keep the values that it was built with"
            )
        if self._pretrained is not None:
            self._pretrained.check_adapters_suit_other_weights(target.name for target in rest)

    def _difference(self, target: _Target) -> str:
        for saved in target.saved:
            if saved.tensor.shape != target.own.shape:
                return (
                    f"'{target.name}' has shape {tuple(saved.tensor.shape)} in {self._path}, "
                    f"but {tuple(target.own.shape)} in the model"
                )
        return f"{self._path} has no tensor '{target.name}'"

    def _remedy(self, target: _Target) -> str:
        if not target.saved and self._pretrained and self._pretrained.should_be_tied(target.name):
            return "it is not tied; call model.tie_weights() first"
        return "the model has no values for it. If it is new or resized, initialise it first"

    def read_values(self, target: _Target) -> Tensor:
        first, *others = target.saved
        values = read(first.tensor.recipe)
        for other in others:
            if not same_bits(values, read(other.tensor.recipe).to(values.dtype)):
                raise Error(
                    f"'{first.keys[0]}' and '{other.keys[0]}' differ in {self._path}, "
                    "but are one tied parameter in the model"
                )
        if values.shape == target.own.shape:
            return values
        if len(values) > len(target.own):
            return values[: len(target.own)]
        return torch.cat([values, values_of(target.own).detach()[len(values) :].cpu()])


def _size(targets: list[_Target]) -> int:
    return sum(target.own.numel() for target in targets)


def _without_layer_numbers(name: str) -> str:
    """Gives a tensor the same name as its counterparts in the other layers of a stack."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", name)


def _vocabulary_tensors(model: nn.Module) -> set[int]:
    """The ids of the tensors with a row for each token. Their saved rows survive resizing."""
    modules = huggingface.vocabulary_modules(model)
    if modules is None:
        modules = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    return {id(parameter) for module in modules for parameter in module.parameters()}


def _open(path: Path) -> dict[str, Traced]:
    if not path.exists():
        raise FileNotFoundError(f"weights: there is no file or folder {path}")
    stored: dict[str, Traced] = {}
    for file in list_weight_files(path):
        tensors = _map_pickled(file) if is_pickled(file) else _map_safetensors(file)
        if repeated := stored.keys() & tensors.keys():
            raise Error(f"'{min(repeated)}' is in more than one file of {path}")
        stored.update({key: Traced.of(values) for key, values in tensors.items()})
    return stored


def _map_safetensors(file: Path) -> dict[str, Tensor]:
    """Maps the file, and reads only its header."""
    from safetensors import SafetensorError, safe_open  # Only weights= needs it.

    try:
        with safe_open(file, framework="pt") as opened:
            return {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise Error(f"cannot read {file} as safetensors: {error}") from None


def _map_pickled(file: Path) -> dict[str, Tensor]:
    """Maps the file, and runs none of its code."""
    try:
        state = torch.load(file, "cpu", weights_only=True, mmap=True)
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise Error(f"cannot read {file} as a state dict: {error!r}") from None
    if not isinstance(state, dict) or not all(isinstance(each, Tensor) for each in state.values()):
        raise Error(f"{file} is not a state dict: it holds more than named tensors")
    return {key: values.detach() for key, values in state.items()}

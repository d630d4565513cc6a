"""Weights from a model's files: safetensors, or a state dict that torch.save wrote."""

from __future__ import annotations

import dataclasses
import functools
import logging
import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from paramd._io.model_values import has_values
from paramd._io.origin import Origin
from paramd._model import huggingface
from paramd._model.buffers import Buffers, same_bits
from paramd._model.layout import Layout, dtype_name
from paramd._native import Error, is_pickled, list_weight_files
from paramd._pretrained import conversions
from paramd._tensors.deferred import values_of
from paramd._tensors.recipes import Traced, read

_logger = logging.getLogger("paramd")


@dataclasses.dataclass(eq=False)
class _Slot:
    """A parameter or a buffer, and what the files hold for it."""

    names: list[str]
    own: Tensor
    saved: list[conversions.Converted] = dataclasses.field(default_factory=list)  # Several if tied.
    is_loaded: bool = False

    @property
    def name(self) -> str:
        return self.names[0]


def fill(origin: Origin, path: Path, layout: Layout) -> None:
    """Replaces the weights and buffers of `origin`, except new ones, which it names in warnings.

    Only buffers are read here.
    """
    parameters = [_Slot(entry.names, entry.parameter) for entry in layout.entries]
    buffers = [_Slot([key], buffer) for key, buffer in Buffers(layout).items()]
    stored = _open(path)
    checkpoint = _Checkpoint(path, layout.model, stored, parameters, buffers)
    for index, slot in enumerate(parameters):
        if slot.is_loaded:
            origin.values[index, "weight"] = checkpoint.reader(slot)
    for slot in buffers:
        if slot.is_loaded:
            origin.buffers[slot.name] = checkpoint.reader(slot)().to(slot.own.dtype).contiguous()
    checkpoint.report()


class _Checkpoint:
    """Matches saved tensors with a model's. Creating it refuses files that do not fit."""

    def __init__(
        self,
        path: Path,
        model: nn.Module,
        stored: dict[str, Traced],
        parameters: list[_Slot],
        buffers: list[_Slot],
    ) -> None:
        self._path = path
        self._slots = parameters + buffers
        self._pretrained = huggingface.Pretrained.inside(model)
        self._match(stored)
        used = {key for slot in self._slots for saved in slot.saved for key in saved.keys}
        self._unused = stored.keys() - used

        vocabulary = _vocabulary_tensors(model)
        for slot in self._slots:
            slot.is_loaded = bool(slot.saved) and all(
                self._fits(slot, saved, id(slot.own) in vocabulary) for saved in slot.saved
            )
        self._check_rest_is_new(parameters, buffers)

    def reader(self, slot: _Slot) -> Callable[[], Tensor]:
        return functools.partial(self._read, slot)

    def report(self) -> None:
        for slot in self._slots:
            if not slot.is_loaded:
                _logger.warning("%s, so it keeps the model's own values", self._difference(slot))
            elif slot.saved[0].tensor.shape != slot.own.shape:
                rows = min(len(slot.own), len(slot.saved[0].tensor))
                _logger.warning("%s, so only %d rows are loaded", self._difference(slot), rows)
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
            inner = self._pretrained.inner_names(n for slot in self._slots for n in slot.names)
            available = conversions.convert(self._pretrained.model, stored, inner.values())
        for slot in self._slots:
            names = [name for name in slot.names if name in available]
            names = names or [inner[name] for name in slot.names if inner.get(name) in available]
            slot.saved = [available[name] for name in dict.fromkeys(names)]

    def _fits(self, slot: _Slot, saved: conversions.Converted, has_token_rows: bool) -> bool:
        theirs, own = saved.tensor, slot.own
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

    def _check_rest_is_new(self, parameters: list[_Slot], buffers: list[_Slot]) -> None:
        """A model that was built with values has random ones everywhere, so they prove nothing."""
        loaded = [slot for slot in parameters if slot.is_loaded]
        rest = [slot for slot in parameters if not slot.is_loaded]
        has_chosen_values = not all(has_values(slot.own) for slot in loaded)
        kin = {_kin(name) for slot in self._slots if slot.is_loaded for name in slot.names}
        modules = {name.rpartition(".")[0] for slot in loaded for name in slot.names}

        def is_new(slot: _Slot) -> bool:
            is_parameter = isinstance(slot.own, nn.Parameter)
            if is_parameter and has_chosen_values:
                return True
            if self._pretrained is not None and self._pretrained.may_be_new(slot.name):
                return True
            if slot.saved or (is_parameter and self._pretrained is not None):
                return False
            return _kin(slot.name) not in kin and slot.name.rpartition(".")[0] not in modules

        for slot in rest + [slot for slot in buffers if not slot.is_loaded]:
            if not has_values(slot.own):
                raise Error(f"{self._difference(slot)}, and {self._remedy(slot)}")
            if not is_new(slot):
                raise Error(
                    f"{self._difference(slot)}, and it does not look like a new head or adapter. "
                    "If it is new, put the parameters that are to be loaded on the meta device"
                )
        if not has_chosen_values and _size(rest) > _size(loaded):
            raise Error(
                f"{self._difference(rest[0])}. Most of the model ({len(rest)} of "
                f"{len(parameters)} parameters) would keep the values that it was built with"
            )
        if self._pretrained is not None:
            self._pretrained.check_adapters_suit_other_weights(slot.name for slot in rest)

    def _difference(self, slot: _Slot) -> str:
        for saved in slot.saved:
            if saved.tensor.shape != slot.own.shape:
                return (
                    f"'{slot.name}' has shape {tuple(saved.tensor.shape)} in {self._path}, "
                    f"but {tuple(slot.own.shape)} in the model"
                )
        return f"{self._path} has no tensor '{slot.name}'"

    def _remedy(self, slot: _Slot) -> str:
        if not slot.saved and self._pretrained and self._pretrained.should_be_tied(slot.name):
            return "it is not tied; call model.tie_weights() first"
        return "the model has no values for it. If it is new or resized, initialise it first"

    def _read(self, slot: _Slot) -> Tensor:
        first, *others = slot.saved
        values = read(first.tensor.recipe)
        for other in others:
            if not same_bits(values, read(other.tensor.recipe).to(values.dtype)):
                raise Error(
                    f"'{first.keys[0]}' and '{other.keys[0]}' differ in {self._path}, "
                    "but are one tied parameter in the model"
                )
        if values.shape == slot.own.shape:
            return values
        if len(values) > len(slot.own):
            return values[: len(slot.own)]
        return torch.cat([values, values_of(slot.own).detach()[len(values) :].cpu()])


def _size(slots: list[_Slot]) -> int:
    return sum(slot.own.numel() for slot in slots)


def _kin(name: str) -> str:
    """The same for a tensor and its counterparts in the other layers of a stack."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", name)


def _vocabulary_tensors(model: nn.Module) -> set[int]:
    """Those with a row for each token, where the saved rows stay good after resizing."""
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

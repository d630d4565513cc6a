"""The values that a job is created with: the model's own, or those of safetensors files."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from paramd._buffers import Buffers
from paramd._layout import Layout, for_upload
from paramd._lazy import LazyTensor
from paramd._native import Error

if TYPE_CHECKING:
    from paramd._native import _TensorData

_logger = logging.getLogger("paramd")


def initial_values(
    layout: Layout, weights: Path | None
) -> tuple[list[_TensorData], dict[str, Tensor]]:
    """The parameters and buffers that have values. Joining a job needs none."""
    parameters = {index: entry.parameter for index, entry in enumerate(layout.entries)}
    model_buffers = dict(Buffers(layout).items())
    to_be_filled = list(parameters.values())
    if weights is not None or not all(map(_has_values, parameters.values())):
        to_be_filled += model_buffers.values()
    _check_nothing_stays_on_meta(layout, to_be_filled)
    buffers = model_buffers
    if weights is not None:
        files = _Files(weights, getattr(layout.model, "base_model_prefix", ""))
        for index, entry in enumerate(layout.entries):
            parameters[index] = files.take(entry.names, entry.parameter)
        buffers = {key: files.take([key], buffer) for key, buffer in model_buffers.items()}
        files.report_unused()
    return (
        [
            (index, "weight", for_upload(values, layout.entries[index].dtype))
            for index, values in parameters.items()
            if _has_values(values)
        ],
        {
            key: values.detach().to("cpu", model_buffers[key].dtype).contiguous()
            for key, values in buffers.items()
            if not values.is_meta
        },
    )


def _has_values(parameter: Tensor) -> bool:
    return not parameter.is_meta and not isinstance(parameter, LazyTensor)


def _check_nothing_stays_on_meta(layout: Layout, to_be_filled: list[Tensor]) -> None:
    filled = set(map(id, to_be_filled))
    for name, tensor in (*layout.model.named_parameters(), *layout.model.named_buffers()):
        if tensor.is_meta and id(tensor) not in filled:
            raise Error(
                f"'{name}' is on the meta device, and nothing would give it values. "
                "Put only the parameters on meta, as accelerate.init_empty_weights() does"
            )


class _Files:
    """A safetensors checkpoint. Its tensors are mapped, not read into memory."""

    def __init__(self, path: Path, base_prefix: str) -> None:
        from safetensors import SafetensorError, safe_open  # Only weights= needs it.

        self._path = path
        self._prefix = f"{base_prefix}." if base_prefix else ""
        self._files: dict[str, Any] = {}
        for file in _list_files(path):
            try:
                opened = safe_open(file, framework="pt")
            except (SafetensorError, OSError) as error:
                raise Error(f"cannot read {file} as safetensors: {error}") from None
            for key in opened.keys():  # noqa: SIM118
                if self._files.setdefault(key, opened) is not opened:
                    raise Error(f"'{key}' is in more than one file of {path}")
        self._unused = set(self._files)

    def take(self, names: Sequence[str], like: Tensor) -> Tensor:
        """The tensor saved under any of `names`, with or without the base model's prefix."""
        spellings = [
            *names,
            *(name.removeprefix(self._prefix) for name in names),
            *(self._prefix + name for name in names),
        ]
        keys = [key for key in spellings if key in self._files]
        if not keys:
            raise Error(f"{self._path} has no tensor '{names[0]}'")
        self._unused.difference_update(keys)
        values: Tensor = self._files[keys[0]].get_tensor(keys[0])
        if values.shape != like.shape:
            raise Error(
                f"'{keys[0]}' has shape {tuple(values.shape)} in {self._path}, "
                f"but {tuple(like.shape)} in the model"
            )
        return values

    def report_unused(self) -> None:
        if self._unused:
            _logger.warning(
                "the model does not use %d tensors of %s, such as '%s'",
                len(self._unused),
                self._path,
                min(self._unused),
            )


def _list_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise FileNotFoundError(f"weights: there is no file or folder {path}")
    if (path / "model.safetensors").is_file():
        return [path / "model.safetensors"]
    if indexes := sorted(path.glob("*.safetensors.index.json")):
        try:
            names = json.loads(indexes[0].read_text(encoding="utf-8"))["weight_map"].values()
            return [path / name for name in sorted(set(names))]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Error(f"{indexes[0]} is not a safetensors index: {error!r}") from None
    if files := sorted(path.glob("*.safetensors")):
        return files
    raise Error(f"{path} has no .safetensors file")

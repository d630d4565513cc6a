"""Weights from safetensors files."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from paramd._buffers import Buffers
from paramd._layout import Layout
from paramd._native import Error
from paramd._origins.origin import Origin

_logger = logging.getLogger("paramd")


def fill(origin: Origin, path: Path, layout: Layout) -> None:
    """Replaces every weight and buffer of `origin`."""
    files = _Files(path, getattr(layout.model, "base_model_prefix", ""))
    for index, entry in enumerate(layout.entries):
        origin.values[index, "weight"] = files.take(entry.names, entry.parameter).detach
    for key, buffer in Buffers(layout).items():
        origin.buffers[key] = files.take([key], buffer).to(buffer.dtype).contiguous()
    files.report_unused()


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

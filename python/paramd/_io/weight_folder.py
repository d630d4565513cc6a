"""Writes a folder of safetensors from tensors that are never all in memory."""

from __future__ import annotations

import contextlib
import json
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from paramd._native import MAX_EXPORT_FILE_BYTES, ExportFolder

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def write_folder(
    folder: Path, plan: Mapping[str, Tensor], read: Callable[[str], Tensor], texts: dict[str, str]
) -> None:
    """`plan` has each key's shape and dtype, and `read` is asked for the values in that order.

    What was there is replaced only once all is written. Several ranks may write the same at once.
    """
    parts = _split(plan)
    names = [ExportFolder.weight_file_name(index, len(parts)) for index in range(len(parts))]
    with contextlib.closing(ExportFolder(folder)) as export:
        for name, text in texts.items():
            with _staged(export, name) as file:
                file.write(text.encode())
        for name, part in zip(names, parts, strict=True):
            with _staged(export, name) as file:
                _write_weights(file, part, read)
        if len(parts) > 1:
            places = {key: name for name, part in zip(names, parts, strict=True) for key in part}
            size = sum(each.nbytes for each in plan.values())
            index = {"metadata": {"total_size": size}, "weight_map": places}
            with _staged(export, ExportFolder.INDEX_NAME) as file:
                file.write(json.dumps(index, indent=2).encode())
        export.publish()


@contextlib.contextmanager
def _staged(export: ExportFolder, name: str) -> Iterator[BinaryIO]:
    with export.stage(name).open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _split(plan: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    parts: list[dict[str, Tensor]] = [{}]
    size = 0
    for key, like in plan.items():
        if parts[-1] and size + like.nbytes > MAX_EXPORT_FILE_BYTES:
            parts.append({})
            size = 0
        parts[-1][key] = like
        size += like.nbytes
    return parts


def _write_weights(file: BinaryIO, plan: dict[str, Tensor], read: Callable[[str], Tensor]) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    for key in sorted(plan, key=lambda key: -plan[key].itemsize):  # So that each is aligned.
        like = plan[key]
        starts[key], end = end, end + like.nbytes
        offsets = [starts[key], end]
        header[key] = {"dtype": _DTYPES[like.dtype], "shape": like.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    first = file.write(struct.pack("<Q", len(text)) + text)
    for key in plan:
        file.seek(first + starts[key])
        file.write(read(key).contiguous().view(-1).view(torch.uint8).numpy().data)

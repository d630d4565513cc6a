"""Writes a folder of safetensors from tensors that are never all in memory.

The names and the order of publishing are those of client/export_folder.h.
"""

from __future__ import annotations

import filecmp
import json
import os
import re
import struct
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from paramd._peft.staging import locked, staging_in

MAX_FILE_BYTES = 5_000_000_000
_INDEX = "model.safetensors.index.json"
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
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
    folder.mkdir(parents=True, exist_ok=True)
    parts = _split(plan)
    names = [f"model-{n + 1:05}-of-{len(parts):05}.safetensors" for n in range(len(parts))]
    if len(parts) == 1:
        names = ["model.safetensors"]
    order = [*texts, *names]  # The file that a loader opens first comes last.
    if len(parts) > 1:
        places = {key: name for name, part in zip(names, parts, strict=True) for key in part}
        size = sum(each.nbytes for each in plan.values())
        index = {"metadata": {"total_size": size}, "weight_map": places}
        texts = texts | {_INDEX: json.dumps(index, indent=2)}
        order.append(_INDEX)
    with staging_in(folder) as staging:
        for name, text in texts.items():
            (staging / name).write_text(text, encoding="utf-8")
        for name, part in zip(names, parts, strict=True):
            _write_file(staging / name, part, read)
        for name in order:
            _sync(staging / name)
        with locked(folder):
            _publish(staging, folder, order)


def _split(plan: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    parts: list[dict[str, Tensor]] = [{}]
    size = 0
    for key, like in plan.items():
        if parts[-1] and size + like.nbytes > MAX_FILE_BYTES:
            parts.append({})
            size = 0
        parts[-1][key] = like
        size += like.nbytes
    return parts


def _write_file(path: Path, plan: dict[str, Tensor], read: Callable[[str], Tensor]) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    for key in sorted(plan, key=lambda key: -plan[key].itemsize):  # So that each is aligned.
        like = plan[key]
        starts[key], end = end, end + like.nbytes
        offsets = [starts[key], end]
        header[key] = {"dtype": _DTYPES[like.dtype], "shape": like.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        first = file.write(struct.pack("<Q", len(text)) + text)
        for key in plan:
            file.seek(first + starts[key])
            file.write(read(key).contiguous().view(-1).view(torch.uint8).numpy().data)


def _publish(staging: Path, folder: Path, names: list[str]) -> None:
    replaced = (name for name in names if _WEIGHT_FILE.fullmatch(name) and (folder / name).exists())
    if _INDEX in names and not all(_is_same(staging / name, folder / name) for name in replaced):
        # A crash among the renames must not leave an index over a mix of old and new weights.
        (folder / _INDEX).unlink(missing_ok=True)
        _sync(folder)
    for name in names:
        (staging / name).replace(folder / name)
    for path in folder.iterdir():
        if _WEIGHT_FILE.fullmatch(path.name) and path.name not in names:
            path.unlink(missing_ok=True)
    _sync(folder)


def _is_same(new: Path, old: Path) -> bool:
    try:
        return filecmp.cmp(new, old, shallow=False)
    except FileNotFoundError:  # Another rank is publishing, on a file system without locks.
        return False


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

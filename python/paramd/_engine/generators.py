"""Lets a script that paramd-run has restarted draw the random numbers of the unbroken run.

The generators are restored twice. The load gives them their state at the save, for what the script
draws before a forward pass. The first forward pass with gradients gives them their state at the
first one after the save, since the script may have shuffled again to find its place in the data.
"""

from __future__ import annotations

import contextlib
from pathlib import Path

import torch

from paramd._frameworks.stopping import is_restart
from paramd._step import randomness

# All engines of a process share its generators.
_to_write: list[Path] = []
_to_restore: list[bytes] = []


def after_save(folder: Path, rank: int) -> None:
    _to_write.append(_file_of(folder, rank))


def after_load(folder: Path, rank: int, at_save: bytes, device: torch.device) -> None:
    """Does nothing in a run that the user has started, as DeepSpeed does."""
    if not is_restart():
        return
    randomness.load(at_save, device)
    file = _file_of(folder, rank)
    _to_restore[:] = [file.read_bytes()] if file.is_file() else []


def before_forward(device: torch.device) -> None:
    if not torch.is_grad_enabled():
        return
    if _to_restore:
        randomness.load(_to_restore.pop(), device)
    while _to_write:
        file = _to_write.pop()
        # The script may have moved the checkpoint, which is whole without this file.
        with contextlib.suppress(OSError):
            (unfinished := file.with_suffix(".new")).write_bytes(randomness.save(device))
            unfinished.replace(file)


def _file_of(folder: Path, rank: int) -> Path:
    return folder / f"paramd_generators_{rank}.bin"

"""Lets a script that paramd-run has restarted draw the random numbers of the unbroken run.

The generators are restored twice. The load gives them their state at the save, for what the script
draws before a forward pass. The first forward pass with gradients gives them their state at the
first one after the save, since the script may have shuffled again to find its place in the data.

Each rank adds a small file with that second state to the checkpoint. A resume that the user starts
leaves the generators alone, as DeepSpeed does.
"""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path

import torch

from paramd._frameworks.stopping import is_restart
from paramd._step import randomness


class _Generators:
    """All engines of a process share them."""

    def __init__(self) -> None:
        self._to_write: list[tuple[Path, bytes]] = []
        self._to_restore: bytes | None = None
        self._has_trained = False

    def after_save(self, folder: Path, rank: int, at_save: bytes) -> None:
        self._to_write.append((_file_of(folder, rank), _mark_of(at_save)))

    def after_load(self, folder: Path, rank: int, at_save: bytes, device: torch.device) -> None:
        """Leaves any other load as it is under DeepSpeed, which restores no generator."""
        if self._has_trained or not is_restart():
            return
        randomness.load(at_save, device)
        file, mark = _file_of(folder, rank), _mark_of(at_save)
        content = file.read_bytes() if file.is_file() else b""
        self._to_restore = content.removeprefix(mark) if content.startswith(mark) else None

    def before_forward(self, device: torch.device) -> None:
        if not torch.is_grad_enabled():
            return
        if self._to_restore is not None:
            randomness.load(self._to_restore, device)
        self._to_restore, self._has_trained = None, True
        while self._to_write:
            file, mark = self._to_write.pop(0)
            # The script may have moved the checkpoint, which is whole without this file.
            with contextlib.suppress(OSError):
                (unfinished := file.with_suffix(".new")).write_bytes(mark + randomness.save(device))
                unfinished.replace(file)


def _file_of(folder: Path, rank: int) -> Path:
    return folder / f"paramd_generators_{rank}.bin"


def _mark_of(at_save: bytes) -> bytes:
    """Tells the file apart from one that an earlier save with the same tag has left."""
    return hashlib.sha256(at_save).digest()


generators = _Generators()

"""A `checkpoint-N` folder: what kind it is, and how it is tied to a snapshot."""

from __future__ import annotations

import dataclasses
import enum
import logging
import re
from pathlib import Path

from paramd._frameworks.tie import Tie
from paramd._io import snapshot, zero
from paramd._native import Error

_logger = logging.getLogger("paramd")

STATE_FILE = "trainer_state.json"
OPTIMIZER_FILE = "optimizer.pt"
# In place of optimizer.pt. Without the file, a plain Trainer would resume with a fresh optimizer.
_NOTICE = b"The optimizer's state is in the snapshot that paramd.json names. Use paramd-run.\n"


def write_tie(tie: Tie, folder: Path) -> None:
    (folder / OPTIMIZER_FILE).write_bytes(_NOTICE)
    tie.write(folder)


def tie_of(folder: Path) -> Tie | None:
    """Nothing if another Trainer has since saved over the folder."""
    try:
        with (folder / OPTIMIZER_FILE).open("rb") as file:
            if file.read(len(_NOTICE)) != _NOTICE or zero.is_checkpoint(folder):
                return None
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Tie.read(folder)


def readable_tie_of(folder: Path) -> Tie | None:
    try:
        return tie_of(folder)
    except Error:
        return None


def ties_in(output_dir: Path) -> list[Tie]:
    return [tie for tie in map(readable_tie_of, folders_in(output_dir)) if tie is not None]


def clear(folder: Path) -> None:
    """Before a save over an old checkpoint, whose optimizer would not match the new weights."""
    for name in (STATE_FILE, OPTIMIZER_FILE, "latest"):
        (folder / name).unlink(missing_ok=True)
    Tie.remove_from(folder)


def folders_in(output_dir: Path) -> list[Path]:
    """Newest first."""
    numbered = [
        (int(match[1]), folder)
        for folder in output_dir.glob("checkpoint-*")
        if (match := re.fullmatch(r"checkpoint-(\d+)", folder.name)) and folder.is_dir()
    ]
    return [folder for _, folder in sorted(numbered, reverse=True)]


class Kind(enum.Enum):
    COPIED = enum.auto()  # It holds a copy of its snapshot.
    IN_CLUSTER = enum.auto()  # The cluster has its snapshot.
    ZERO = enum.auto()
    PLAIN = enum.auto()


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: Path
    kind: Kind
    tie: Tie | None = None

    @property
    def weights(self) -> Path | None:
        """What to create a job from, if the checkpoint is of such a kind."""
        copy = self.folder / snapshot.SUBFOLDER
        return {Kind.COPIED: copy, Kind.ZERO: self.folder}.get(self.kind)


def open_checkpoint(folder: Path, address: str) -> Checkpoint:
    if not (folder / STATE_FILE).is_file():
        raise Error(f"{folder} is not a whole checkpoint: it has no {STATE_FILE}")
    tie = tie_of(folder)
    if tie is None:
        return Checkpoint(folder, Kind.ZERO if zero.is_checkpoint(folder) else Kind.PLAIN)
    return Checkpoint(
        folder, Kind.COPIED if tie.find_copy(folder, address) else Kind.IN_CLUSTER, tie
    )


def open_last_checkpoint(output_dir: Path, address: str) -> Checkpoint:
    """Passes over those that were still being written when their run ended."""
    errors = []
    for folder in folders_in(output_dir):
        try:
            checkpoint = open_checkpoint(folder, address)
        except Error as error:
            errors.append(error)
            continue
        for passed_over in errors:
            _logger.warning("%s; resuming from %s", passed_over, folder)
        return checkpoint
    if errors:
        raise errors[0]
    raise ValueError(f"there is no checkpoint in {output_dir} to resume from")

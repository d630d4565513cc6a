"""A `checkpoint-N` folder: what kind it is, and how it is tied to a snapshot."""

from __future__ import annotations

import dataclasses
import enum
import json
import logging
import re
import shutil
from pathlib import Path
from typing import Any

from paramd import _native
from paramd._native import Error
from paramd._origins import snapshot, zero

_logger = logging.getLogger("paramd")

STATE_FILE = "trainer_state.json"
OPTIMIZER_FILE = "optimizer.pt"
SNAPSHOT_FOLDER = "paramd"
_TIE_FILE = "paramd.json"
_FORMAT = 1
# In place of optimizer.pt. Without the file, a plain Trainer would resume with a fresh optimizer.
_NOTICE = b"The optimizer's state is in the snapshot that paramd.json names. Use paramd-run.\n"


@dataclasses.dataclass(frozen=True)
class Tie:
    """Names a checkpoint's snapshot."""

    job: str
    snapshot: str
    snapshot_dir: str | None  # If the trainer could see it.
    world_size: int
    global_batch: int
    groups: list[dict[str, Any]]

    def write(self, folder: Path) -> None:
        (folder / OPTIMIZER_FILE).write_bytes(_NOTICE)
        text = json.dumps({"format": _FORMAT} | dataclasses.asdict(self), indent=2)
        (folder / _TIE_FILE).write_text(text + "\n", encoding="utf-8")

    def copy_snapshot(self, folder: Path) -> None:
        """Makes the folder independent of the cluster."""
        assert self.snapshot_dir is not None
        if not (into := folder / SNAPSHOT_FOLDER).exists():
            snapshot.copy(Path(self.snapshot_dir), self.job, self.snapshot, into)


def tie_of(folder: Path) -> Tie | None:
    """Nothing if another Trainer has since saved over the folder."""
    try:
        with (folder / OPTIMIZER_FILE).open("rb") as file:
            if file.read(len(_NOTICE)) != _NOTICE or zero.is_checkpoint(folder):
                return None
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        fields = json.loads((folder / _TIE_FILE).read_bytes())
        if (version := fields.pop("format")) != _FORMAT:
            raise ValueError(f"it has format {version}, and needs a newer paramd")
        return Tie(**fields)
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise Error(f"cannot read {folder / _TIE_FILE}: {error}") from None


def readable_tie_of(folder: Path) -> Tie | None:
    try:
        return tie_of(folder)
    except Error:
        return None


def clear(folder: Path) -> None:
    """Before a save over an old checkpoint, whose optimizer would not match the new weights."""
    for name in (STATE_FILE, OPTIMIZER_FILE, _TIE_FILE, "latest"):
        (folder / name).unlink(missing_ok=True)
    if (folder / SNAPSHOT_FOLDER).exists():
        shutil.rmtree(folder / SNAPSHOT_FOLDER)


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
        return {Kind.COPIED: self.folder / SNAPSHOT_FOLDER, Kind.ZERO: self.folder}.get(self.kind)


def open_checkpoint(folder: Path, address: str) -> Checkpoint:
    if not (folder / STATE_FILE).is_file():
        raise Error(f"{folder} is not a whole checkpoint: it has no {STATE_FILE}")
    tie = tie_of(folder)
    if tie is None:
        return Checkpoint(folder, Kind.ZERO if zero.is_checkpoint(folder) else Kind.PLAIN)
    if (folder / SNAPSHOT_FOLDER).is_dir():
        return Checkpoint(folder, Kind.COPIED, tie)
    reason = f"job '{tie.job}' of the cluster at {address} has no snapshot '{tie.snapshot}'"
    if tie.snapshot_dir is not None:
        try:
            tie.copy_snapshot(folder)  # Its trainer ended before it could.
            return Checkpoint(folder, Kind.COPIED, tie)
        except (Error, OSError) as error:
            reason += f", and {error}"
    if tie.snapshot in _native.snapshot_names(address, tie.job):
        return Checkpoint(folder, Kind.IN_CLUSTER, tie)
    raise Error(
        f"{folder} lacks the optimizer's state: {reason}. Use the cluster that wrote it, or "
        "resume from an earlier checkpoint"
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

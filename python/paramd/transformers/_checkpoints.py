"""A `checkpoint-N` folder: what kind it is, and which snapshot it names."""

from __future__ import annotations

import dataclasses
import logging
import re
from pathlib import Path

import torch

from paramd._frameworks.ranks import from_all_ranks
from paramd._frameworks.snapshot_record import SnapshotRecord
from paramd._io import zero
from paramd._io.zero_files import tagged_folder
from paramd._native import Error

_logger = logging.getLogger("paramd")

STATE_FILE = "trainer_state.json"
SCHEDULER_FILE = "scheduler.pt"
OPTIMIZER_FILE = "optimizer.pt"
# optimizer.pt holds this. Without that file, a plain Trainer would resume with a fresh optimizer.
_NOTICE = (
    "\nThis optimizer's state is in a snapshot of paramd. Resume under paramd-run, or first run "
    "`python -m paramd.transformers to-plain CHECKPOINT NEW_FOLDER`\n"
)
_NOTICE_OF_0_1 = "The optimizer's state is in the snapshot that paramd.json names."


class _Notice:
    def __reduce__(self) -> tuple[object, ...]:
        """Even with weights_only, torch.load makes this call, whose error quotes the text."""
        return torch.device, (_NOTICE,)


def write_record(record: SnapshotRecord, folder: Path) -> None:
    torch.save(_Notice(), folder / OPTIMIZER_FILE)
    record.write(folder)


def record_of(folder: Path) -> SnapshotRecord | None:
    """Returns None if the checkpoint is not ours, or another Trainer has since saved over it."""
    try:
        with (folder / OPTIMIZER_FILE).open("rb") as file:
            start = file.read(1024)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not any(each.encode() in start for each in (_NOTICE, _NOTICE_OF_0_1)):
        return None
    # A callback may have saved our own engine into the folder, which leaves a file `latest` too.
    is_deepspeeds = zero.is_checkpoint(folder) and not SnapshotRecord.is_in(tagged_folder(folder))
    return None if is_deepspeeds else SnapshotRecord.read(folder)


def readable_record_of(folder: Path) -> SnapshotRecord | None:
    try:
        return record_of(folder)
    except Error:
        return None


def records_in(output_dir: Path) -> list[SnapshotRecord]:
    return list(filter(None, map(readable_record_of, folders_in(output_dir))))


def clear(folder: Path) -> None:
    """Prepares to save over an old checkpoint, whose optimizer would not match the new weights."""
    for name in (STATE_FILE, OPTIMIZER_FILE, "latest"):
        (folder / name).unlink(missing_ok=True)
    SnapshotRecord.remove_from(folder)


def folders_in(output_dir: Path) -> list[Path]:
    """Returns the checkpoints' folders, newest first."""
    numbered = [
        (int(match[1]), folder)
        for folder in output_dir.glob("checkpoint-*")
        if (match := re.fullmatch(r"checkpoint-(\d+)", folder.name)) and folder.is_dir()
    ]
    return [folder for _, folder in sorted(numbered, reverse=True)]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: Path
    record: SnapshotRecord | None  # Only paramd's checkpoints have one.
    # What a new job is created from: a copy of the snapshot, or ZeRO's files. With a record but no
    # weights, the job that wrote the checkpoint restores its snapshot.
    weights: Path | None

    @property
    def is_plain(self) -> bool:
        return self.record is None and self.weights is None


def open_checkpoint(folder: Path, address: str, own_job: str | None = None) -> Checkpoint:
    if not (folder / STATE_FILE).is_file():
        raise Error(f"{folder} is not a whole checkpoint: it has no {STATE_FILE}")
    if record := record_of(folder):
        return Checkpoint(folder, record, record.find_copy(folder, address, own_job))
    return Checkpoint(folder, None, folder if zero.is_checkpoint(folder) else None)


def check_all_ranks_see(folder: Path) -> None:
    """Trainer skips a missing file, so such a rank would begin its data and its schedule anew."""
    names = (STATE_FILE, OPTIMIZER_FILE, SCHEDULER_FILE, "scaler.pt")
    seen = from_all_ranks([name for name in names if (folder / name).is_file()])
    for rank, own in enumerate(seen):
        if missing := [name for name in seen[0] if name not in own]:
            raise Error(
                f"rank {rank} does not see {folder / missing[0]}. Copy the checkpoint to each "
                "node. Later ones need a shared output_dir, or save_on_each_node=True"
            )


def open_last_checkpoint(output_dir: Path, address: str, own_job: str | None) -> Checkpoint:
    """Passes over checkpoints that were still being written when their run ended."""
    errors = []
    for folder in folders_in(output_dir):
        try:
            checkpoint = open_checkpoint(folder, address, own_job)
        except Error as error:
            errors.append(error)
            continue
        for passed_over in errors:
            _logger.warning("%s; resuming from %s", passed_over, folder)
        return checkpoint
    if errors:
        raise errors[0]
    raise ValueError(f"there is no checkpoint in {output_dir} to resume from")

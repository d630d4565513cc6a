"""`paramd.json`, which names the snapshot that holds a checkpoint's optimizer state."""

from __future__ import annotations

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

from paramd import _native
from paramd._io import snapshot
from paramd._native import Error

_FILE = "paramd.json"
_FORMAT = 1


@dataclasses.dataclass(frozen=True)
class SnapshotRecord:
    job: str
    snapshot: str
    snapshot_dir: str | None  # It is None if the trainer could not read the shards' folder.
    world_size: int
    global_batch: int | None  # It is None if the framework does not know the batch.
    groups: list[dict[str, Any]]  # See rates.py.

    @staticmethod
    def is_in(folder: Path) -> bool:
        return (folder / _FILE).is_file()

    @classmethod
    def read(cls, folder: Path) -> SnapshotRecord:
        try:
            fields = json.loads((folder / _FILE).read_bytes())
            if (version := fields.pop("format")) != _FORMAT:
                raise ValueError(f"it has format {version}, and needs a newer paramd")
            return cls(**fields)
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise Error(f"cannot read {folder / _FILE}: {error}") from None

    @staticmethod
    def remove_from(folder: Path) -> None:
        """Removes the record, and the folder's copy of the snapshot."""
        (folder / _FILE).unlink(missing_ok=True)
        if (folder / snapshot.SUBFOLDER).exists():
            shutil.rmtree(folder / snapshot.SUBFOLDER)

    def write(self, folder: Path) -> None:
        text = json.dumps({"format": _FORMAT} | dataclasses.asdict(self), indent=2)
        (folder / _FILE).write_text(text + "\n", encoding="utf-8")

    def copy_snapshot(self, folder: Path) -> None:
        """Makes the folder independent of the cluster, by hard links where possible."""
        assert self.snapshot_dir is not None
        if not (into := folder / snapshot.SUBFOLDER).exists():
            _native.PortableSnapshot.copy(Path(self.snapshot_dir), self.job, self.snapshot, into)

    def find_copy(self, folder: Path, address: str, own_job: str | None = None) -> Path | None:
        """Returns the copy to create a job from, or None if `job` is to restore its snapshot.

        A restore is preferred if the model is in that job already, which `own_job` tells.
        """
        if self.job == own_job and self.snapshot in _native.snapshot_names(address, self.job):
            return None
        if (copy := folder / snapshot.SUBFOLDER).is_dir():
            return copy
        reason = f"job '{self.job}' of the cluster at {address} has no snapshot '{self.snapshot}'"
        if self.snapshot_dir is not None:
            try:
                self.copy_snapshot(folder)  # The trainer ended before it had made the copy.
                return copy
            except (Error, OSError) as error:
                reason += f", and {error}"
        if self.snapshot in _native.snapshot_names(address, self.job):
            return None
        raise Error(
            f"{folder} lacks the optimizer's state: {reason}. Use the cluster that wrote it, or "
            "resume from an earlier checkpoint"
        )

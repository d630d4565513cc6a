"""The optimizer's part of a checkpoint: a snapshot, in a folder beside the file.

`x.ckpt` is Lightning's own file without "optimizer_states", so that a plain Trainer loads its
weights but refuses to resume. It names a folder in `x.ckpt.paramd/`. Each save has a new one, so
that a file is never paired with another save's optimizer.
"""

from __future__ import annotations

import contextlib
import itertools
import secrets
import shutil
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paramd._frameworks.managed_job import ManagedJob
from paramd._frameworks.names import loop_name
from paramd._frameworks.options import Options
from paramd._frameworks.ranks import barrier, from_all_ranks, on_first_rank
from paramd._frameworks.snapshot_record import SnapshotRecord
from paramd._frameworks.stopping import is_restart, stop
from paramd._native import Error
from paramd._step import randomness
from paramd.lightning._refusals import refusal

KEY = "paramd"
GENERATORS = "paramd_generators"
JOB = "paramd_job"
OPTIMIZER_STATES = "optimizer_states"


class _StateInSnapshot(MutableMapping[int, Any]):
    """on_load_checkpoint finds this in place of the moments. It may replace it, but not read it."""

    def _refuse(self, *_: object) -> NoReturn:
        raise refusal(
            "reading or editing the optimizer's state in on_load_checkpoint",
            "it is in a snapshot; replace it as a whole, or save with single_file_checkpoints=True",
        )

    __getitem__ = __setitem__ = __delitem__ = __iter__ = __len__ = _refuse


def _saves_of(file: Path) -> Path:
    return file.with_name(f"{file.name}.paramd")


def begin_snapshot(managed: ManagedJob, file: Path) -> dict[str, Any]:
    """Returns what the file is to hold under KEY. Every rank must call this."""
    name = on_first_rank(lambda: f"{managed.job.step}-{secrets.token_hex(4)}")
    barrier()
    on_first_rank(lambda: managed.save(_saves_of(file) / name))
    first, *others = map(_groups_of, managed.optimizers)
    return {"folder": f"{_saves_of(file).name}/{name}", "param_groups": first, "others": others}


def _groups_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """They look as in a state dict, so that a hook can put an empty state beside them."""
    numbers = itertools.count()
    return [x | {"params": [next(numbers) for _ in x["params"]]} for x in optimizer.param_groups]


def remove_snapshots(
    managed: ManagedJob | None, file: Path, keep: str | None = None, with_file: bool = False
) -> None:
    """Removes the snapshots that were saved for the file, except for the folder `keep`.

    This is put off until the checkpoints under way are whole, and a failure of one cancels it.
    """
    saves = _saves_of(file)

    def folders() -> list[Path]:
        return list(saves.iterdir()) if saves.is_dir() else []

    def records() -> list[SnapshotRecord]:
        return [SnapshotRecord.read(each) for each in folders() if SnapshotRecord.is_in(each)]

    def remove() -> None:
        if with_file:
            file.unlink(missing_ok=True)
        with managed.saves.deleting_snapshots_too(records) if managed else contextlib.nullcontext():
            for folder in folders():
                if keep is None or folder != file.parent / keep:
                    shutil.rmtree(folder)
            if keep is None and saves.is_dir():
                saves.rmdir()

    if managed is None:
        remove()
    else:
        managed.saves.once_whole(remove)


def shown_optimizer_states(checkpoint: Mapping[str, Any]) -> list[dict[str, Any]]:
    saved = [checkpoint[KEY]["param_groups"], *checkpoint[KEY].get("others", ())]
    return [{"state": _StateInSnapshot(), "param_groups": groups} for groups in saved]


def wants_snapshot(checkpoint: Mapping[str, Any]) -> bool:
    """Returns False for a plain checkpoint, or if a hook has dropped or replaced the state."""
    states = checkpoint.get(OPTIMIZER_STATES) or ()
    return any(isinstance(each.get("state"), _StateInSnapshot) for each in states)


def resume(
    model: nn.Module,
    optimizers: list[Optimizer],
    options: Options,
    file: Path,
    checkpoint: Mapping[str, Any],
) -> ManagedJob:
    """Every rank must call this."""
    folder = on_first_rank(lambda: _find_folder(file.resolve(), checkpoint[KEY]["folder"]))
    if not on_first_rank(lambda: SnapshotRecord.is_in(folder)):
        raise Error(
            f"{file} has its optimizer's state in {folder}, which is missing. Copy that along with "
            "the file, or save with Strategy(single_file_checkpoints=True)"
        )
    managed = ManagedJob.resume(model, optimizers, options, folder)

    def write_edits() -> None:
        """The file's weights count, and on_load_checkpoint or the user may have changed them."""
        current = model.state_dict()
        edited = {
            key: saved
            for key, saved in checkpoint["state_dict"].items()
            if type(saved) is Tensor and key in current and not _agree(saved, current[key])
        }
        if edited:
            managed.job.load_state_dict(edited, strict=False)

    barrier()
    on_first_rank(write_edits)
    return managed


def _find_folder(file: Path, named: str) -> Path:
    """Finds the snapshot, even if the file has been renamed with or without its folder."""
    renamed = _saves_of(file) / Path(named).name
    return renamed if SnapshotRecord.is_in(renamed) else file.parent / named


def _agree(saved: Tensor, current: Tensor) -> bool:
    """Compares in the narrower dtype, since the run may go on in another precision."""
    dtype = min(saved.dtype, current.dtype, key=lambda each: each.itemsize)
    return torch.equal(saved.to("cpu", dtype), current.to("cpu", dtype))


def check_restart_keeps_its_place(path: object, checkpoint: Mapping[str, Any]) -> None:
    """In mid-epoch Lightning starts the loader again, unless that has a state of its own.

    A user who resumes may accept that. An automatic restart must not do it unasked.
    """
    if not is_restart() or not checkpoint.get(JOB, "").startswith(loop_name("")):
        return
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    progress = loop.get("epoch_loop.batch_progress")
    is_in_mid_epoch = progress and progress["current"]["ready"] and not progress["is_last_batch"]
    if is_in_mid_epoch and not loop.get("state_dict", {}).get("combined_loader"):
        stop(
            f"{path} was saved in mid-epoch, where Lightning would start the loader again, and so "
            "repeat some batches and leave out others. The job is kept. Run the script again to "
            "accept that, or give it a checkpoint from an epoch's end, or a StatefulDataLoader"
        )


def gather_generators(device: torch.device) -> list[str]:
    """Returns every rank's random state, which Lightning omits. Every rank must call this."""
    return from_all_ranks(randomness.save(device).hex())


def restore_generators(checkpoint: Mapping[str, Any], rank: int, device: torch.device) -> None:
    """Makes the next epoch shuffle and drop out as in the unbroken run."""
    if rank < len(states := checkpoint.get(GENERATORS, ())):
        randomness.load(bytes.fromhex(states[rank]), device)

"""The optimizer's part of a checkpoint: a snapshot, in a folder beside the file.

`x.ckpt` is Lightning's own file without "optimizer_states", so that a plain Trainer loads its
weights but refuses to resume. It names a folder in `x.ckpt.paramd/`. Each save has a new one, so
that a file is never paired with another save's optimizer.
"""

from __future__ import annotations

import contextlib
import secrets
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paramd._frameworks import loop_checkpoints
from paramd._frameworks.ranks import barrier, on_first_rank
from paramd._frameworks.residence import Residence
from paramd._frameworks.tie import Tie
from paramd._native import Error

KEY = "paramd"
OPTIMIZER_STATES = "optimizer_states"


def _saves_of(file: Path) -> Path:
    return file.with_name(f"{file.name}.paramd")


def begin_snapshot(residence: Residence, file: Path, world_size: int) -> dict[str, Any]:
    """Every rank must call it. Returns what the file is to hold under KEY."""
    assert residence.optimizer is not None
    name = on_first_rank(lambda: f"{residence.job.step}-{secrets.token_hex(4)}")
    loop_checkpoints.save(residence, _saves_of(file) / name, world_size)
    groups = [
        {key: value for key, value in group.items() if key != "params"}
        for group in residence.optimizer.param_groups
    ]
    return {"folder": f"{_saves_of(file).name}/{name}", "param_groups": groups}


def remove_snapshots(residence: Residence | None, file: Path, keep: str | None = None) -> None:
    """Those of the file's saves, except for the folder that it names now."""
    saves = _saves_of(file)

    def folders() -> list[Path]:
        return list(saves.iterdir()) if saves.is_dir() else []

    def ties() -> list[Tie]:
        return [Tie.read(folder) for folder in folders() if Tie.is_in(folder)]

    with residence.saver.deleting_snapshots_too(ties) if residence else contextlib.nullcontext():
        for folder in folders():
            if keep is None or folder != file.parent / keep:
                shutil.rmtree(folder)
        if keep is None and saves.is_dir():
            saves.rmdir()


def once_whole(residence: Residence | None, action: Callable[[], None]) -> None:
    """Puts off a deletion until the checkpoints under way are whole. If one fails, it is off."""
    if residence is None:
        action()
    else:
        residence.saver.finish(Path(), None, action)


def resume(
    model: nn.Module,
    optimizer: Optimizer,
    file: Path,
    checkpoint: Mapping[str, Any],
    **options: Any,
) -> Residence:
    """Every rank must call it. Takes `attach`'s options."""
    folder = file.resolve().parent / checkpoint[KEY]["folder"]  # last.ckpt may be a link.
    if not on_first_rank(lambda: Tie.is_in(folder)):
        raise Error(
            f"{file} has its optimizer's state in {folder}, which is missing. Copy that along with "
            "the file, or save with Strategy(single_file_checkpoints=True)"
        )
    residence = loop_checkpoints.load(model, optimizer, folder, **options)

    def write_edits() -> None:
        """The file's weights count, and on_load_checkpoint or the user may have changed them."""
        current = model.state_dict()
        edited = {
            key: saved
            for key, saved in checkpoint["state_dict"].items()
            if type(saved) is Tensor and key in current and not _agree(saved, current[key])
        }
        if edited:
            residence.job.load_state_dict(edited, strict=False)

    barrier()
    on_first_rank(write_edits)
    return residence


def _agree(saved: Tensor, current: Tensor) -> bool:
    """In the narrower dtype, since the run may go on in another precision."""
    dtype = min(saved.dtype, current.dtype, key=lambda each: each.itemsize)
    return torch.equal(saved.to("cpu", dtype), current.to("cpu", dtype))


def restore_groups(optimizer: Optimizer, checkpoint: Mapping[str, Any]) -> None:
    for group, saved in zip(optimizer.param_groups, checkpoint[KEY]["param_groups"], strict=True):
        group.update(saved)

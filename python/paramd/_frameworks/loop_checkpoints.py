"""Saves and loads the job's part of a checkpoint, for a job from `move_in_to_loop`.

Every rank must call `save` and `load`.
"""

from __future__ import annotations

import secrets
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from paramd import _native
from paramd._frameworks.names import COPIED, cluster_address, is_needed_snapshot, snapshot_dir
from paramd._frameworks.ranks import barrier, on_first_rank
from paramd._frameworks.rates import group_settings, set_group_settings
from paramd._frameworks.residence import Residence, move_in, move_in_to_loop, residence_of
from paramd._frameworks.tie import Tie


def save(residence: Residence, folder: Path, world_size: int) -> None:
    """Returns once the snapshot's contents are fixed. `residence.saver.wait()` awaits the rest."""
    barrier()
    on_first_rank(lambda: save_alone(residence, folder, world_size))


def save_alone(residence: Residence, folder: Path, world_size: int) -> None:
    """Rank 0's part of `save`. No step can commit without that rank, so it needs no other."""
    job, saver, optimizer = residence.job, residence.saver, residence.optimizer
    assert optimizer is not None

    def delete_copied_snapshots() -> None:
        saver.delete({each.name for each in job.snapshots() if not is_needed_snapshot(each.name)})

    saver.wait()
    name = f"checkpoint-{job.step}-{secrets.token_hex(4)}{COPIED}"
    tie = Tie(job.name, name, snapshot_dir(), world_size, None, group_settings(optimizer))
    folder.mkdir(parents=True, exist_ok=True)
    Tie.remove_from(folder)
    saver.begin(folder, tie)
    tie.write(folder)
    saver.finish(folder, tie, delete_copied_snapshots)


def load(model: nn.Module, optimizer: Optimizer, folder: Path, **options: Any) -> Residence:
    """The model may have a job already. If it needs another, that gets `attach`'s `options`."""
    current, address = residence_of(model), cluster_address()
    if current is not None:
        on_first_rank(current.saver.wait)
    tie = on_first_rank(lambda: Tie.read(folder))
    if (
        current is not None
        and (current.job.name, current.optimizer) == (tie.job, optimizer)
        and tie.snapshot in on_first_rank(lambda: _native.snapshot_names(address, tie.job))
    ):
        residence, copy = current, None
    else:
        copy = on_first_rank(lambda: tie.find_copy(folder, address))
        if current is not None and (copy is not None or current.job.step == 0):
            current.retire()  # First, since the shards may not have room for both.
        if copy is None:
            residence = move_in(model, optimizer, name=tie.job, resume=True, **options)
        else:
            residence = move_in_to_loop(model, optimizer, weights=copy, **options)
            residence.take_over_from(tie.job)
    if copy is None:
        residence.restore(tie.snapshot)
    set_group_settings(optimizer, tie.groups)
    return residence

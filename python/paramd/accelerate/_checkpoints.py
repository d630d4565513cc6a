"""Accelerate's save_state and load_state, with a snapshot in place of each optimizer's state.

Accelerate's own code still names, rotates, writes and reads the folder. It is shown stand-ins for
what the shards hold.
"""

from __future__ import annotations

import contextlib
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paramd._frameworks import loop_checkpoints
from paramd._frameworks.patching import replaced
from paramd._frameworks.ranks import barrier, on_first_rank
from paramd._model.weights import weight_of
from paramd._native import Error
from paramd.accelerate import _folders
from paramd.accelerate._loop_optimizer import LoopOptimizer


class LoadThisCheckpointUnderParamdRun:
    """Named in optimizer.bin, so plain Accelerate refuses the file by this name. Never move it."""


_MARK = f"{__name__}.{LoadThisCheckpointUnderParamdRun.__name__}"


@contextlib.contextmanager
def saving(accelerator: Any) -> Iterator[list[Path]]:
    """Around the plain save_state. It adds the folder to the list. Rank 0 may call it alone."""
    optimizers = _with_jobs(accelerator).items() if accelerator.is_main_process else ()
    sharded = {index: x.residence for index, x in optimizers if x.residence and x.is_sharded}

    def begin_snapshots(_models: Any, _weights: Any, folder: str) -> None:
        for index, residence in sharded.items():
            tie_folder = _tie_folder(folder, index)
            loop_checkpoints.save_alone(residence, tie_folder, accelerator.num_processes)

    hooks = {"paramd": begin_snapshots, **accelerator._save_model_state_pre_hook}
    with (
        replaced(accelerator, "_save_model_state_pre_hook", hooks),
        _optimizers_stood_in_for(accelerator),
        _folders.saving_whole(accelerator, _step_of(accelerator)) as folders,
    ):
        try:
            yield folders
        finally:
            for residence in sharded.values():
                residence.saver.wait()
    for residence in sharded.values():
        residence.saver.note_move(folders[0] / _folders.UNFINISHED, folders[0])


@contextlib.contextmanager
def loading(
    accelerator: Any, options_of: Callable[[LoopOptimizer], dict[str, Any]]
) -> Iterator[None]:
    """Around the plain load_state. `options_of` gives `attach`'s. Every rank must call it."""
    optimizers = _with_jobs(accelerator)
    restored: list[nn.Module] = []

    def restore_snapshots(_models: Any, folder: str) -> None:
        for index in on_first_rank(lambda: [i for i in optimizers if _has_snapshot(folder, i)]):
            optimizer = optimizers[index]
            if optimizer.is_sharded:
                assert optimizer.residence is not None
                holder, options = optimizer.residence.model, options_of(optimizer)
                residence = loop_checkpoints.load(
                    holder, optimizer.optimizer, _tie_folder(folder, index), **options
                )
                optimizer.go_on_in(residence)
                restored.extend(holder.modules())
        if restored:
            _folders.restore_generators_file(accelerator, Path(folder), _step_of(accelerator))

    def spare_sharded_weights(models: list[Any], _folder: str) -> None:
        """The file has no masters, and where it is all there is, one rank's upload is enough."""
        barrier()
        for index, model in enumerate(models):
            is_left_out = model in restored or not accelerator.is_main_process
            if is_left_out and any(map(weight_of, model.parameters())):
                models[index] = _WithoutShardedWeights(model)

    own_hooks = accelerator._load_model_state_pre_hook
    hooks = {"paramd first": restore_snapshots, **own_hooks, "paramd last": spare_sharded_weights}
    barrier()
    with (
        replaced(accelerator, "_load_model_state_pre_hook", hooks),
        _optimizers_stood_in_for(accelerator),
        torch.serialization.safe_globals([LoadThisCheckpointUnderParamdRun]),
    ):
        yield
    barrier()
    for optimizer in optimizers.values():
        if optimizer.is_sharded:
            assert optimizer.residence is not None
            optimizer.go_on_in(optimizer.residence)
    # A rank that is new to the run has no file to take its place in the accumulation from.
    accelerator.step = on_first_rank(lambda: accelerator.step)


class _OptimizerWithoutState:
    def __init__(self, optimizer: LoopOptimizer, is_main_process: bool) -> None:
        self._optimizer = optimizer
        self._uploads = is_main_process and optimizer.is_sharded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def state_dict(self) -> dict[str, Any]:
        return {_MARK: LoadThisCheckpointUnderParamdRun, "groups": self._optimizer.group_options()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if _MARK not in saved and self._uploads:
            self._optimizer.load_state_dict(saved)
            return
        groups = saved["groups" if _MARK in saved else "param_groups"]
        for group, options in zip(self._optimizer.param_groups, groups, strict=True):
            group.update(options | {"params": group["params"]})


class _WithoutShardedWeights:
    """Loads a model's buffers, and whatever else stays in this process."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, saved: Mapping[str, Any], *_: Any, **__: Any) -> Any:
        own = self._model.state_dict(keep_vars=True)
        local = {key: value for key, value in saved.items() if not weight_of(own.get(key))}
        return [], self._model.load_state_dict(local, strict=False).unexpected_keys


def _with_jobs(accelerator: Any) -> dict[int, LoopOptimizer]:
    """By their numbers in the file names."""
    return {
        index: optimizer
        for index, optimizer in enumerate(accelerator._optimizers)
        if isinstance(optimizer, LoopOptimizer) and optimizer.residence is not None
    }


def _optimizers_stood_in_for(accelerator: Any) -> contextlib.AbstractContextManager[None]:
    shown = list(accelerator._optimizers)
    for index, optimizer in _with_jobs(accelerator).items():
        shown[index] = _OptimizerWithoutState(optimizer, accelerator.is_main_process)
    return replaced(accelerator, "_optimizers", shown)


def _step_of(accelerator: Any) -> int:
    """Tells one save from the next, and is the same on all ranks."""
    return sum(x.residence.job.step for x in accelerator._sharded_optimizers())


def _optimizer_file(folder: str, index: int) -> Path:
    return Path(folder, f"optimizer_{index}.bin" if index else "optimizer.bin")


def _tie_folder(folder: str | Path, index: int) -> Path:
    return Path(folder, f"optimizer_{index}" if index else "")


def _has_snapshot(folder: str, index: int) -> bool:
    """False for a plain checkpoint, even one that was saved over one of ours."""
    if not (file := _optimizer_file(folder, index)).is_file():
        raise Error(f"{folder} is not a whole checkpoint: it has no {file.name}")
    with zipfile.ZipFile(file) as archive:
        pickled = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        return _MARK.encode() in archive.read(pickled)

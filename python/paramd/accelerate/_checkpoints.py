"""Accelerate's save_state and load_state, with a snapshot in place of each optimizer's state.

Accelerate's own code still writes and reads the files. It is shown stand-ins for what the shards
hold.
"""

from __future__ import annotations

import contextlib
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.deepspeed import DeepSpeedSchedulerWrapper
from torch import nn

from paramd._frameworks.managed_job import ManagedJob
from paramd._frameworks.ranks import barrier, on_first_rank
from paramd._frameworks.rates import load_groups
from paramd._model.weights import weight_of
from paramd._native import Error
from paramd._upstream.patching import replaced
from paramd.accelerate import _folders
from paramd.accelerate._loop_optimizer import LoopOptimizer


class LoadThisCheckpointUnderParamdRun:
    """optimizer.bin names this class, so that plain Accelerate refuses the file. Never move it."""


_MARK = f"{__name__}.{LoadThisCheckpointUnderParamdRun.__name__}"


def save(accelerator: Any, output_dir: Any, plain_save: Callable[[Any], object]) -> Path:
    """Returns the checkpoint's folder. Rank 0 may call this alone."""
    folder = _folders.folder_to_save(accelerator, output_dir)
    optimizers = _with_jobs(accelerator).items() if accelerator.is_main_process else ()
    jobs = {index: x.managed for index, x in optimizers if x.managed and _leads_a_job(x)}
    with (
        _folders.saving_whole(accelerator, folder, _step_of(accelerator)) as into,
        _optimizers_stood_in_for(accelerator),
        contextlib.ExitStack() as stack,
    ):
        for index, managed in jobs.items():
            stack.callback(managed.saves.wait)
            managed.save(_snapshot_folder(into, index))
        plain_save(into if isinstance(output_dir, Path) else str(into))  # Hooks get this type.
    for managed in jobs.values():
        managed.saves.note_move(into, folder)
    return folder


def load(accelerator: Any, input_dir: Any, plain_load: Callable[[str], object]) -> None:
    """Every rank must call this."""
    folder = on_first_rank(lambda: _folders.folder_to_load(accelerator, input_dir))
    barrier()
    with contextlib.ExitStack() as stack:
        is_of_deepspeed = on_first_rank(lambda: _was_saved_by_deepspeed(folder))
        (_resume_from_deepspeed if is_of_deepspeed else _resume)(accelerator, folder, stack)
        plain_load(str(folder))
    barrier()
    for optimizer in accelerator._sharded_optimizers():
        optimizer.go_on_in(optimizer.managed)
        optimizer.note_checkpoint()
    # A rank that is new to the run has no file to take its place in the accumulation from.
    accelerator.step = on_first_rank(lambda: accelerator.step)


def _resume(accelerator: Any, folder: Path, stack: contextlib.ExitStack) -> None:
    """Restores the snapshots. While `stack` lasts, the plain load_state spares what they held."""
    optimizers = _with_jobs(accelerator)
    restored: list[nn.Module] = []
    for index in on_first_rank(lambda: [i for i in optimizers if _has_snapshot(folder, i)]):
        optimizer = optimizers[index]
        if (earlier := optimizer.managed) and _leads_a_job(optimizer):
            model, options = earlier.model, accelerator._job_options(optimizer.plugin)
            saved = _snapshot_folder(folder, index)
            managed = ManagedJob.resume(model, earlier.optimizers, options, saved)
            for each in optimizers.values():
                if each.managed is earlier:
                    each.go_on_in(managed)
            restored.extend(model.modules())
    if restored:
        _folders.restore_generators_file(accelerator, folder, _step_of(accelerator))

    def spare_sharded_weights(models: list[Any], _folder: str) -> None:
        """A snapshot is more exact than the model's file. Without one, only rank 0 uploads."""
        barrier()
        for index, model in enumerate(models):
            is_left_out = model in restored or not accelerator.is_main_process
            if is_left_out and any(map(weight_of, model.parameters())):
                models[index] = _WithoutShardedWeights(model)

    stack.enter_context(accelerator.register_load_state_pre_hook(spare_sharded_weights))
    stack.enter_context(_optimizers_stood_in_for(accelerator))
    stack.enter_context(torch.serialization.safe_globals([LoadThisCheckpointUnderParamdRun]))


def _resume_from_deepspeed(accelerator: Any, folder: Path, stack: contextlib.ExitStack) -> None:
    """Makes a job of the engine's files. While `stack` lasts, load_state reads only the others."""
    optimizers: list[LoopOptimizer] = accelerator._sharded_optimizers()
    if len(optimizers) != 1 or len(accelerator._models) != 1:
        raise Error(
            f"{folder} is a checkpoint of DeepSpeed, and load_state reads one only for a single "
            "prepared model and its optimizer"
        )
    [optimizer], [model] = optimizers, accelerator._models
    options = accelerator._job_options(optimizer.plugin)
    managed = ManagedJob.for_loop(model, optimizer.optimizer, options, weights=folder)
    optimizer.go_on_in(managed)
    managed.follow_zero_checkpoint(folder, optimizer.schedule, optimizer.scaler)
    own = [x for x in accelerator._schedulers if not isinstance(x, DeepSpeedSchedulerWrapper)]
    shown = {"_models": [], "_optimizers": [], "_schedulers": own, "scaler": None}
    for name, value in shown.items():
        stack.enter_context(replaced(accelerator, name, value))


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
        else:
            load_groups(self._optimizer, saved["groups" if _MARK in saved else "param_groups"])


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
    """Returns the optimizers that have or had a job, by their numbers in the file names."""
    return {
        index: optimizer
        for index, optimizer in enumerate(accelerator._optimizers)
        if isinstance(optimizer, LoopOptimizer) and optimizer.managed is not None
    }


def _leads_a_job(optimizer: LoopOptimizer) -> bool:
    """Of the optimizers that share a job, the first has its snapshot."""
    managed = optimizer.managed
    return managed is not None and managed.is_open and managed.optimizer is optimizer.optimizer


def _optimizers_stood_in_for(accelerator: Any) -> contextlib.AbstractContextManager[None]:
    shown = list(accelerator._optimizers)
    for index, optimizer in _with_jobs(accelerator).items():
        shown[index] = _OptimizerWithoutState(optimizer, accelerator.is_main_process)
    return replaced(accelerator, "_optimizers", shown)


def _step_of(accelerator: Any) -> int:
    """Returns a number that tells one save from the next, and is the same on all ranks."""
    return sum(x.managed.job.step for x in accelerator._sharded_optimizers())


def _snapshot_folder(folder: Path, index: int) -> Path:
    return folder / f"optimizer_{index}" if index else folder


def _was_saved_by_deepspeed(folder: Path) -> bool:
    """If the folder has been saved over, the later save counts."""
    latest, optimizer = folder / "latest", folder / "optimizer.bin"
    return latest.is_file() and not (
        optimizer.is_file() and optimizer.stat().st_mtime_ns >= latest.stat().st_mtime_ns
    )


def _has_snapshot(folder: Path, index: int) -> bool:
    """Returns False for a plain checkpoint, even if it was saved over one of ours."""
    if not (file := folder / (f"optimizer_{index}.bin" if index else "optimizer.bin")).is_file():
        raise Error(f"{folder} is not a whole checkpoint: it has no {file.name}")
    with zipfile.ZipFile(file) as archive:
        pickled = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        return _MARK.encode() in archive.read(pickled)

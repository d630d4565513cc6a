"""Accelerate's save_state and load_state, with a snapshot in place of each optimizer's state.

Accelerate's own code still names, rotates, writes and reads the folder. It is shown stand-ins for
what the shards hold.
"""

from __future__ import annotations

import contextlib
import logging
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paramd._frameworks import loop_checkpoints
from paramd._frameworks.patching import replaced
from paramd._frameworks.ranks import barrier, on_first_rank
from paramd._frameworks.tie import Tie
from paramd._native import Error
from paramd._weights import weight_of
from paramd.accelerate._loop_optimizer import LoopOptimizer

_logger = logging.getLogger("paramd")


class LoadThisCheckpointUnderParamdRun:
    """Named in optimizer.bin, so plain Accelerate refuses the file by this name. Never move it."""


_MARK = f"{__name__}.{LoadThisCheckpointUnderParamdRun.__name__}"


@contextlib.contextmanager
def saving(accelerator: Any, output_dir: str | None) -> Iterator[None]:
    """Around the plain save_state, after which the folder is whole. Rank 0 may call it alone."""
    optimizers = _with_jobs(accelerator)
    at_risk = _folders_at_risk(accelerator, output_dir) if accelerator.is_main_process else []
    before = {index: _snapshots_of(at_risk, index) for index in optimizers}

    def begin_snapshots(_models: Any, _weights: Any, folder: str) -> None:
        for index, optimizer in optimizers.items() if accelerator.is_main_process else ():
            _optimizer_file(folder, index).unlink(missing_ok=True)
            Path(folder, "latest").unlink(missing_ok=True)  # It would lead to DeepSpeed's files.
            Tie.remove_from(_tie_folder(folder, index))
            if optimizer.is_sharded:
                assert optimizer.residence is not None
                loop_checkpoints.save_alone(
                    optimizer.residence, _tie_folder(folder, index), accelerator.num_processes
                )

    hooks = {"paramd": begin_snapshots, **accelerator._save_model_state_pre_hook}
    with (
        replaced(accelerator, "_save_model_state_pre_hook", hooks),
        _optimizers_stood_in_for(accelerator),
    ):
        yield
    for index, optimizer in optimizers.items():
        assert optimizer.residence is not None
        optimizer.residence.saver.wait()
        if before[index] and optimizer.is_sharded:
            try:
                needed = _snapshots_needed(accelerator, at_risk[0].parent, index)
            except (Error, OSError) as error:
                _logger.warning("old checkpoints' snapshots stay: %s", error)
            else:
                optimizer.residence.saver.delete(before[index] - needed)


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


def _folders_at_risk(accelerator: Any, output_dir: str | None) -> list[Path]:
    """Those that save_state may overwrite or rotate away. They have one parent."""
    project = accelerator.project_configuration
    if not project.automatic_checkpoint_naming:
        return [] if output_dir is None else [Path(output_dir).resolve()]
    if project.total_limit is None:
        return []
    return list(Path(accelerator.project_dir, "checkpoints").glob("*"))


def _snapshots_of(folders: Iterable[Path], index: int) -> set[str]:
    names = set()
    for folder in folders:
        with contextlib.suppress(Error):  # It is no checkpoint of ours.
            names.add(Tie.read(_tie_folder(folder, index)).snapshot)
    return names


def _snapshots_needed(accelerator: Any, parent: Path, index: int) -> set[str]:
    """By the checkpoints in `parent` and by their copies, as "best" of "last". Raises in doubt."""
    folders = list(parent.iterdir())
    if accelerator.project_configuration.automatic_checkpoint_naming:
        folders += parent.parent.iterdir()  # Accelerate allows no copy among those it rotates.
    names = set()
    for tie_folder in (_tie_folder(folder, index) for folder in folders):
        with contextlib.suppress(PermissionError):  # Another user's, as lost+found.
            if Tie.is_in(tie_folder):
                names.add(Tie.read(tie_folder).snapshot)
    return names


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

"""An engine's checkpoints. As in DeepSpeed, each is a subfolder, and `latest` names the last one.

Ours has a copy of a snapshot, and ENGINE_FILE for the rest. DeepSpeed's own are read too.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from paramd._engine.generators import generators
from paramd._frameworks import folders
from paramd._frameworks.managed_job import ManagedJob
from paramd._frameworks.ranks import barrier, from_all_ranks, on_first_rank
from paramd._io import snapshot, zero
from paramd._io.zero_files import tagged_folder
from paramd._native import Error
from paramd._step import randomness

if TYPE_CHECKING:
    from paramd._engine.base import DeepSpeedEngine

_logger = logging.getLogger("paramd")

ENGINE_FILE = "paramd_engine.pt"
_COUNTERS = ("global_steps", "skipped_steps", "global_samples")
_DEEPSPEEDS_FILES = "*mp_rank_*_states.pt"
_NOT_THE_CLIENTS = ("module", "optimizer", "lr_scheduler", "frozen_param_fragments", *_COUNTERS)


class Wanted(NamedTuple):
    """What to load. Without `progress`, `optimizer` and `schedule` do not count."""

    every_weight: bool
    progress: bool
    optimizer: bool
    schedule: bool


def save(
    engine: DeepSpeedEngine, root: Path, tag: str, client_state: Mapping[str, Any], is_latest: bool
) -> None:
    """Returns once the checkpoint is whole. A kill leaves the one that had this tag before."""
    managed, schedule, scaler = engine._managed, engine.lr_scheduler, engine._scaler
    if managed.optimizer is None:
        raise Error("an engine without an optimizer has no checkpoints; use save_16bit_model")
    at_save = randomness.save(engine.device)
    own = {"client_state": dict(client_state), "generators": at_save.hex()}
    state = {
        "format": 1,
        "ranks": from_all_ranks(own),
        "counters": {name: getattr(engine, name) for name in _COUNTERS if hasattr(engine, name)},
        "lr_scheduler": None if schedule is None else schedule.state_dict(),
        "scaler": None if scaler is None else scaler.state_dict(),
    }

    def write() -> None:
        with folders.saving_whole(root / tag) as into:
            managed.save(into)
            torch.save(state, into / ENGINE_FILE)
            managed.saves.wait()
        managed.saves.note_move(into, root / tag)
        for outdated in (root / tag).glob(_DEEPSPEEDS_FILES):
            outdated.unlink()
        if is_latest:
            (unfinished := root / ".latest").write_text(tag, encoding="utf-8")
            unfinished.replace(root / "latest")

    on_first_rank(write)
    generators.after_save(root / tag, engine.global_rank, at_save)


def load(
    engine: DeepSpeedEngine, root: Path, tag: object, wanted: Wanted
) -> tuple[str | None, dict[str, Any] | None]:
    """Returns the file that the client state came from, and that state."""
    if (folder := on_first_rank(lambda: _find(root, tag))) is None:
        return None, None
    engine._drop_open_step()
    # A client state may hold any object, so these files run code as they load, as in DeepSpeed.
    if (file := _deepspeeds_model_file(folder, engine.global_rank)) is not None:
        state = torch.load(file, "cpu", weights_only=False, mmap=True)
        _load_deepspeeds(engine, folder, state, wanted)
        counters = {name: state[name] for name in _COUNTERS if name in state}
        client_state = {key: x for key, x in state.items() if key not in _NOT_THE_CLIENTS}
    else:
        state = torch.load(file := folder / ENGINE_FILE, "cpu", weights_only=False)
        if state["format"] != 1:
            raise Error(f"{file} has format {state['format']}, and needs a newer paramd")
        before = randomness.save(engine.device)
        _load_ours(engine, folder, state, wanted)
        randomness.load(before, engine.device)  # Restoring a snapshot may have rewound them.
        has_own = len(state["ranks"]) == engine.world_size
        own = state["ranks"][engine.global_rank if has_own else 0]
        if has_own and wanted.progress:
            at_save = bytes.fromhex(own["generators"])
            generators.after_load(folder, engine.global_rank, at_save, engine.device)
        counters, client_state = state["counters"], own["client_state"]
    if wanted.progress:
        engine._managed.note_checkpoint()
        engine._go_on_in(engine._managed)
        for name, count in counters.items():
            setattr(engine, name, count)
    return str(file), client_state


def _find(root: Path, tag: object) -> Path | None:
    if tag is None and not (root / "latest").is_file():
        _logger.warning("%s has no file named latest, so no checkpoint is loaded", root)
        return None
    folder = tagged_folder(root) if tag is None else root / str(tag)
    folders.finish_move(folder)
    if not ((folder / ENGINE_FILE).is_file() or any(folder.glob(_DEEPSPEEDS_FILES))):
        raise Error(f"{folder} is not a checkpoint of an engine")
    return folder


def _deepspeeds_model_file(folder: Path, rank: int) -> Path | None:
    """Stage 3 writes one for each rank. A rank that is new gets rank 0's."""
    prefixes = (f"zero_pp_rank_{rank}_", "zero_pp_rank_0_", "")
    files = (folder / f"{prefix}mp_rank_00_model_states.pt" for prefix in prefixes)
    return next((file for file in files if file.is_file()), None)


def _load_ours(
    engine: DeepSpeedEngine, folder: Path, state: dict[str, Any], wanted: Wanted
) -> None:
    managed = engine._managed
    if wanted.progress and wanted.optimizer:
        ManagedJob.resume(managed.model, managed.optimizers, managed.base_options, folder)
        if engine._scaler is not None and state["scaler"] is not None:
            engine._scaler.load_state_dict(state["scaler"])
    else:
        _load_weights(managed, folder, wanted)
    _load_schedule(engine, state, wanted)


def _load_deepspeeds(
    engine: DeepSpeedEngine, folder: Path, state: dict[str, Any], wanted: Wanted
) -> None:
    managed, has_optimizer = engine._managed, wanted.progress and wanted.optimizer
    if "state" in (state.get("optimizer") or ()):  # Stage 0 saves plain state dicts in float32.
        barrier()
        managed.model.load_state_dict(state["module"], wanted.every_weight)
        if has_optimizer:
            engine.optimizer.load_state_dict(state["optimizer"])
        barrier()
        _load_schedule(engine, state, wanted)
    elif has_optimizer:
        model, options = managed.model, managed.base_options
        managed = ManagedJob.for_loop(model, managed.optimizers, options, weights=folder)
        schedule = engine.lr_scheduler if wanted.schedule else None
        managed.follow_zero_checkpoint(folder, schedule, engine._scaler)
    else:
        _load_weights(managed, folder, wanted)
        _load_schedule(engine, state, wanted)


def _load_weights(managed: ManagedJob, folder: Path, wanted: Wanted) -> None:
    def write() -> None:
        if wanted.every_weight:
            managed.write_weights(folder)
        else:
            load_state_dict_from_zero_checkpoint(managed.model, folder.parent, folder.name)

    managed.expect_write()
    on_first_rank(write)


def _load_schedule(engine: DeepSpeedEngine, state: dict[str, Any], wanted: Wanted) -> None:
    schedule, saved = engine.lr_scheduler, state["lr_scheduler"]
    if wanted.progress and wanted.schedule and schedule is not None and saved is not None:
        if "last_batch_iteration" in saved and hasattr(schedule, "seek"):
            saved = {"last_epoch": saved["last_batch_iteration"] + 1}  # DeepSpeed's own schedule.
        schedule.load_state_dict(saved)


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: str | Path,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Tensor]:
    """Reads paramd's checkpoints, a framework's too, and DeepSpeed's. It needs no cluster."""
    folder = tagged_folder(Path(checkpoint_dir)) if tag is None else Path(checkpoint_dir, tag)
    saved = snapshot.read(folder) if snapshot.is_checkpoint(folder) else zero.read(folder, None)
    state: dict[str, Tensor] = {}
    for tensor in saved.tensors:
        if tensor.is_trained or not exclude_frozen_parameters:
            state |= dict.fromkeys(tensor.names, tensor.parts["weight"]())
    names = {name for tensor in saved.tensors for name in tensor.names}
    state |= {key: read() for key, read in saved.buffers.items() if key not in names}
    return {key: x.float() if x.is_floating_point() else x for key, x in state.items()}


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: str | Path, tag: str | None = None
) -> nn.Module:
    model.load_state_dict(get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag), False)
    return model


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: str | Path,
    output_dir: str | Path,
    max_shard_size: str | None = None,
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Writes one file, whatever its size."""
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag, exclude_frozen_parameters)
    Path(output_dir).mkdir(parents=True, exist_ok=True)
    if safe_serialization:
        from safetensors.torch import save_file

        untied = {key: values.clone() for key, values in state.items()}
        save_file(untied, Path(output_dir, "model.safetensors"), {"format": "pt"})
    else:
        torch.save(state, Path(output_dir, "pytorch_model.bin"))

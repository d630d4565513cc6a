"""paramd.attach: the one line that a training script adds."""

from __future__ import annotations

import functools
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from paramd import _native
from paramd._io import exports
from paramd._io.origins import origin_of
from paramd._io.tokenizer import Given, kept_by
from paramd._job import Job, clipping_limit
from paramd._model.figures import shown_path
from paramd._model.groups import Groups
from paramd._model.layout import Layout, check_dtype
from paramd._model.optimizer import refuse_unattached_steps
from paramd._model.optimizers import Optimizers, spec_of
from paramd._model.weights import weight_of
from paramd._native import Error
from paramd._step.growth import fill_blanks
from paramd._step.schedulers import rates_of, set_rates
from paramd._step.trainer_state import Stateful, TrainerState
from paramd._tensors.device import Device, choose_device

_logger = logging.getLogger("paramd")


def attach(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    name: str,
    address: str | None = None,
    credentials: str | os.PathLike[str] | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    resume: bool = False,
    stateful: Mapping[str, Stateful] | None = None,
    max_grad_norm: float | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    transport: Literal["auto", "grpc", "shm", "cuda-ipc", "nccl"] = "auto",
    cache_bytes: int | None = None,
    weights: str | os.PathLike[str] | None = None,
    offload_weights: bool = False,
    offload_optimizer: bool = False,
    timeout: float | None = None,
    reconnect_timeout: float | None = None,
    slot_timeout: float | None = None,
    max_consecutive_skips: int | None = 50,
    snapshot_every_steps: int | None = None,
    snapshot_every_seconds: float | None = None,
    keep_snapshots: int | None = None,
    log_timing: bool = False,
    tokenizer: Given | None = None,
) -> Job:
    """Moves a model's parameters and its optimizer's state to the shards, or joins them there.

    The first trainer to attach creates the job from its own values. Afterwards the model and the
    optimizer are used as before, and `optimizer.step()` waits for all ranks. If they are refused,
    neither has changed.

    Args:
        model: Any module, on the CPU, a GPU or the meta device.
        optimizer: Any torch optimizer, or a list of them, in which case the job takes its step when
            each has stepped. Without one the model is read-only.
        name: The job. Each model needs its own; all ranks give the same.
        address: Shard 0's HOST:PORT. The default is $PARAMD_ADDRESS. Without that, a reader with
            `resume` looks for the job among this user's local runs.
        credentials: A folder with ca.crt, token, and for mutual TLS tls.crt and tls.key. The
            default is $PARAMD_CREDENTIALS, and "" means none.
        rank: This trainer's. The default is $RANK, or 0.
        world_size: How many trainers make a step. The default is $WORLD_SIZE, or 1.
        resume: Takes the job as it is. Without it, a job that has finished steps is refused, and so
            is one that another run has left with other values. With it, a read-only model creates
            no job, and `name` may be the one that paramd-run printed.
        stateful: Objects with state_dict() and load_state_dict(), such as a scheduler. They are
            committed with each step, and reloaded on resume and restore.
        max_grad_norm: Clips the averaged gradient's global 2-norm.
        dtype: What the floating-point parameters compute in. Trained ones keep float32 masters.
            A reader with `resume` may have another dtype than the job.
        device: What the model computes on; its buffers move there. The default is where it is.
        transport: How tensors move. "auto" takes shared memory or CUDA IPC where it can.
        cache_bytes: The room that this process has for fetched weights and, in what they leave, for
            gradients summed over micro-batches. The default is $PARAMD_CACHE, or else a twelfth of
            the model, within an eighth of the device's memory, but at least 1 GiB.
        weights: What to create the job from, instead of the model: a safetensors file or folder,
            or a checkpoint of ZeRO or of paramd, which also brings its moments and step count.
        offload_weights: Shards with a GPU keep the weights in pinned host memory, even if they
            would fit. The trainer that creates the job decides.
        offload_optimizer: Does the same for the masters and the moments.
        timeout: Seconds that one wait, for other ranks for instance, may last. The default is 1800.
        reconnect_timeout: Seconds to wait for a coordinator that has gone, or is yet to come. The
            default is $PARAMD_RECONNECT_TIMEOUT, else 60, and 10 for the first connection.
        slot_timeout: Seconds that a trainer may spend in mid-step without using a weight, before
            it counts as hung. 0 allows any. This and the last three default to the daemon's.
        max_consecutive_skips: This many skipped steps in a row are an error. None allows any.
        snapshot_every_steps: Steps between the job's automatic snapshots. 0 means never.
        snapshot_every_seconds: Seconds between them.
        keep_snapshots: How many automatic snapshots the job keeps.
        log_timing: Logs `job.timing` after each step.
        tokenizer: What exports get: a tokenizer, a processor, the folder of one, or False for none.
            The default is the one beside the files that a Transformers model was loaded from.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    groups = _groups_of(optimizer)
    address = address or os.environ.get("PARAMD_ADDRESS")
    if not address and optimizer is None and resume:
        given = None if credentials is None else os.fspath(credentials)
        address, credentials, name = _native.find_local_job(name, given)
    if not address:
        raise ValueError(
            "no cluster: pass address='HOST:PORT' or set PARAMD_ADDRESS; "
            "paramd.LocalCluster() starts one on this machine"
        )
    rank = _integer_from_environment("RANK", 0) if rank is None else rank
    world_size = _integer_from_environment("WORLD_SIZE", 1) if world_size is None else world_size
    if reconnect_timeout is None:
        reconnect_timeout = reconnect_timeout_from_environment()
    if cache_bytes is None and (cache := os.environ.get("PARAMD_CACHE")):
        cache_bytes = _native.parse_size("$PARAMD_CACHE", cache)
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to world_size - 1, but is {rank} of {world_size}")
    check_dtype(dtype)
    max_grad_norm = clipping_limit(max_grad_norm)  # It fails before any job is created.
    for option, value in (
        ("cache_bytes", cache_bytes),
        ("slot_timeout", slot_timeout),
        ("snapshot_every_steps", snapshot_every_steps),
        ("snapshot_every_seconds", snapshot_every_seconds),
    ):
        if value is not None and not value >= 0:
            raise ValueError(f"{option} must be zero or more, not {value}")
    for option, value in (
        ("timeout", timeout),
        ("reconnect_timeout", reconnect_timeout),
        ("max_consecutive_skips", max_consecutive_skips),
        ("keep_snapshots", keep_snapshots),
    ):
        if value is not None and not value > 0:
            raise ValueError(f"{option} must be more than zero, not {value}")
    _check_not_attached(model, groups)
    if world_size > 1:
        _check_ranks_share_all(model)

    layout = Layout(model, groups, dtype, choose_device(model, device))
    compute_device = Device(layout.device)
    optimizers = None if groups is None else Optimizers(layout)
    trainer_state = TrainerState(stateful or {}, model, groups, rank, layout.device)
    source = None if weights is None else Path(weights)
    origin = origin_of(layout, optimizers, source)
    tokenizer = kept_by(model) if tokenizer is None else tokenizer
    may_create = optimizers is not None or not resume
    carried = exports.choose_tokenizer(layout, tokenizer if may_create else False, origin, source)
    spec = spec_of(
        layout,
        optimizers,
        layout.entries,
        exports.export_files(layout, dtype, carried),
        bool(offload_weights),
        bool(offload_optimizer),
    )
    native = _native.Job(
        address=address,
        credentials=None if credentials is None else os.fspath(credentials),
        name=name,
        spec=spec,
        device=compute_device.native,
        batches=functools.partial(origin.batches, layout),
        rest=_native.Contents([], origin.buffers, origin.tensor_steps),
        first_step=origin.step,
        rank=rank,
        world_size=world_size,
        resume=resume,
        transport=transport,
        cache_bytes=None if cache_bytes is None else int(cache_bytes),
        timeout=timeout,
        reconnect_timeout=reconnect_timeout,
        policy=_native.JobPolicy(
            snapshot_every_steps=snapshot_every_steps,
            snapshot_every_seconds=snapshot_every_seconds,
            keep_snapshots=keep_snapshots,
            slot_timeout=slot_timeout,
            script=None if groups is None else _script(),
        ),
        notice=functools.partial(_logger.warning, "%s"),
        files=carried.files,
    )
    del origin  # It holds the files open, and the values that the job replaces.
    rates = rates_of(groups)
    try:
        layout.follow(native.tensors)
        if tokenizer is not None and rank == 0:
            exports.warn_if_job_has_another(native, carried)
        if optimizers is not None:
            fill_blanks(native, layout)
        with torch.inference_mode(False):
            job = Job(
                native,
                rank=rank,
                layout=layout,
                device=compute_device,
                world_size=world_size,
                optimizers=optimizers,
                trainer_state=trainer_state,
                max_grad_norm=max_grad_norm,
                max_consecutive_skips=max_consecutive_skips,
                log_timing=log_timing,
                tokenizer=tokenizer,
            )
    except BaseException:
        set_rates(groups, rates)
        native.close()
        raise
    compute_device.return_freed_memory()
    refuse_unattached_steps()
    for notice in optimizers.notices() if optimizers and rank == 0 else ():
        _say_once(notice)
    return job


def _groups_of(optimizer: object) -> Groups | None:
    if optimizer is None:
        return None
    listed: Any = optimizer if isinstance(optimizer, list | tuple) and optimizer else [optimizer]
    for each in listed:
        if not isinstance(each, Optimizer):
            raise TypeError(
                f"optimizer must be a torch optimizer or a list of them, not {type(each).__name__}"
            )
    return Groups(listed)


def _script() -> str | None:
    """The arguments are left out, since they may hold secrets."""
    return shown_path(getattr(sys.modules.get("__main__"), "__file__", None))


@functools.cache
def _say_once(notice: str) -> None:
    _logger.warning("%s", notice)


def reconnect_timeout_from_environment() -> int | None:
    if not os.environ.get("PARAMD_RECONNECT_TIMEOUT"):
        return None
    if (seconds := _integer_from_environment("PARAMD_RECONNECT_TIMEOUT", 0)) <= 0:
        raise ValueError(f"$PARAMD_RECONNECT_TIMEOUT must be more than zero, not {seconds}")
    return seconds


def _integer_from_environment(variable: str, default: int) -> int:
    try:
        return int(os.environ.get(variable, default))
    except ValueError:
        raise ValueError(f"${variable} must be an integer, not {os.environ[variable]!r}") from None


def _check_not_attached(model: nn.Module, groups: Groups | None) -> None:
    members = (
        each for group in (groups.param_groups if groups else []) for each in group["params"]
    )
    for parameter in (*model.parameters(), *members):
        weight = weight_of(parameter)
        if weight is not None and not (weight.weights.closed or weight.weights.is_handed_over):
            raise Error(
                f"parameter '{weight.name}' is already attached to job "
                f"'{weight.weights.native.name}'. Close that job first, or attach a "
                "copy.deepcopy of the model"
            )


def _check_ranks_share_all(model: nn.Module) -> None:
    """DeepSpeed and Megatron mark the experts that differ from rank to rank."""
    for name, parameter in model.named_parameters():
        if getattr(parameter, "allreduce", True) is False:
            raise Error(
                f"parameter '{name}' is an expert of its rank alone, and paramd has no expert "
                "parallelism. Give every rank all experts, as Transformers' models do"
            )

"""What a checkpoint holds beside the job's state: the batch, the rates and the loss scale."""

from __future__ import annotations

import logging
import math
from pathlib import Path
from typing import Any

import torch

from paramd._frameworks.managed_job import ManagedJob
from paramd._frameworks.rates import set_group_settings
from paramd._native import Error
from paramd._upstream.patching import replaced
from paramd.transformers._checkpoints import OPTIMIZER_FILE, SCHEDULER_FILE, Checkpoint

_logger = logging.getLogger("paramd")


def check_global_batch(trainer: Any, before: int, source: object) -> None:
    """Refuses another global batch, since Trainer counts steps to find its place in the data."""
    args, now = trainer.args, trainer.get_total_train_batch_size(trainer.args)
    if before == now:
        return
    accumulation, rest = divmod(before * args.gradient_accumulation_steps, now)
    remedy = (
        f"Set gradient_accumulation_steps={accumulation}"
        if rest == 0
        else "Choose a batch size and an accumulation that give the same"
    )
    raise Error(
        f"{source} was trained with {before} samples a step, but {args.world_size} ranks would "
        f"now take {now}, and so repeat or leave out data. {remedy}"
    )


def check_checkpoint_batch(trainer: Any, checkpoint: Checkpoint, updates_per_epoch: int) -> None:
    """On the same ranks, a new batch size is the user's own choice, as without paramd."""
    args, state = trainer.args, trainer.state
    record = checkpoint.record
    ranks = record.world_size if record else len(list(checkpoint.folder.glob("rng_state*.pth")))
    if ranks == args.world_size or args.ignore_data_skip:
        return
    if record is not None and record.global_batch is not None:
        check_global_batch(trainer, record.global_batch, checkpoint.folder)
        return
    # Other trainers' checkpoints do not record the batch, but their steps and epochs imply it.
    epochs = state.global_step / updates_per_epoch
    has_length = hasattr(trainer.train_dataset, "__len__")
    if (ranks > 0 and not has_length) or not math.isclose(
        epochs, state.epoch, rel_tol=1 / updates_per_epoch
    ):
        raise Error(
            f"{checkpoint.folder} was trained on {ranks or 'some'} ranks, and its global batch "
            f"{'differs from' if has_length else 'may not be'} that of these {args.world_size}. "
            "Keep the batch by changing gradient_accumulation_steps, or pass ignore_data_skip=True"
        )


def load_before_attaching(trainer: Any, checkpoint: Checkpoint) -> None:
    """A plain checkpoint's weights and moments go through the model and the optimizer."""
    if not checkpoint.is_plain:
        return
    trainer._load_from_checkpoint(str(checkpoint.folder))
    if (file := checkpoint.folder / OPTIMIZER_FILE).is_file():
        trainer.optimizer.load_state_dict(_load(file, mmap=True))
    else:
        _logger.warning(
            "%s holds only the model, so the optimizer and the schedule start afresh",
            checkpoint.folder,
        )


def load_after_attaching(
    trainer: Any, managed: ManagedJob, checkpoint: Checkpoint, plain: type
) -> None:
    schedule, scaler = trainer.lr_scheduler, trainer.accelerator.scaler
    record, schedule_file = checkpoint.record, checkpoint.folder / SCHEDULER_FILE
    if record is None and checkpoint.weights is not None:
        is_in_file = schedule_file.is_file() and not hasattr(schedule, "seek")
        state = _load(schedule_file) if is_in_file else None
        managed.follow_zero_checkpoint(checkpoint.folder, schedule, scaler, state)
    elif (checkpoint.folder / OPTIMIZER_FILE).is_file():
        if record is not None and checkpoint.weights is None:
            managed.restore(record.snapshot)
        schedule.load_state_dict(_load(schedule_file))
        if record is not None:
            set_group_settings(trainer.optimizer, record.groups)
        if scaler is not None:
            trainer._load_scaler(str(checkpoint.folder))
    # A subclass's override may load state of its own.
    with replaced(plain, "_load_optimizer_and_scheduler", lambda *_: None):
        trainer._load_optimizer_and_scheduler(str(checkpoint.folder))


def _load(file: Path, mmap: bool = False) -> Any:
    return torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)

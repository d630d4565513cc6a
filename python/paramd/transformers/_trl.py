"""The few places where TRL's trainers reach past Trainer. None of this imports TRL."""

from __future__ import annotations

import functools
import math
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paramd import _native
from paramd._frameworks.managed_job import ManagedJob
from paramd._frameworks.names import cluster_address, is_own_snapshot, reference_name
from paramd._frameworks.ranks import barrier, on_first_rank
from paramd._frameworks.stopping import RESUME_ELSEWHERE, stop
from paramd._io.origin import Origin
from paramd._job import job_of
from paramd._model.weights import weight_of

# These trainers of TRL must have the private attributes, so that a rename fails. Others may.
_WITH_ANSWERS = {"GRPOTrainer", "RLOOTrainer"}
_WITH_METRICS = {"SFTTrainer", "RewardTrainer", "DPOTrainer", "KTOTrainer", *_WITH_ANSWERS}


class TrlState:
    """What a restart needs beside Trainer's state: the metrics that await logging, generated
    answers that several steps share, and a reference model that `sync_ref_model` changes."""

    def __init__(self) -> None:
        self._synced: tuple[str, str] | None = None  # The reference's job, and its last snapshot.
        self._answers: object = None  # The answers that the newest file holds.
        self._answer_files: list[Path] = []

    def save(self, trainer: Any, stem: Path) -> dict[str, Any]:
        """Answers go into a file whose name begins with `stem`."""
        metrics = {key: _summary(x) for key, x in _training_metrics(trainer).items() if x}
        answers = self._save_answers(trainer, stem)
        return {"metrics": metrics, "answers": answers, "synced": self._synced}

    def load(self, trainer: Any, saved: dict[str, Any]) -> None:
        """Every rank must call this."""
        metrics = _training_metrics(trainer)
        metrics.clear()
        for key, (mean, count, nans) in saved["metrics"].items():
            metrics[key] = [mean] * count + [math.nan] * nans
        if saved["answers"] is not None:
            self._load_answers(trainer, *saved["answers"])
        if saved["synced"] is not None:
            self._load_reference(trainer, *saved["synced"])

    def _save_answers(self, trainer: Any, stem: Path) -> tuple[str, int] | None:
        """Saves the answers if the next step uses them too. Each generation is written once."""
        if not generates_answers(trainer):
            return None
        args, answers = trainer.args, trainer._buffered_inputs
        period = getattr(args, "steps_per_generation", 1) * getattr(trainer, "num_iterations", 1)
        if answers is None or trainer._step % period == 0:
            return None
        if answers is not self._answers:
            file = stem.with_name(f"{stem.name}-{args.process_index}-{trainer._step}.pt")
            file.parent.mkdir(parents=True, exist_ok=True)
            torch.save(answers, file)
            # The previous file stays, since the committed step names it.
            for old in self._answer_files[:-1]:
                old.unlink(missing_ok=True)
            self._answers, self._answer_files = answers, [*self._answer_files[-1:], file]
        return str(self._answer_files[-1]), args.world_size

    def _load_answers(self, trainer: Any, name: str, world_size: int) -> None:
        if world_size != trainer.args.world_size or not Path(name).is_file():
            stop(
                f"the next step needs the answers that {world_size} ranks generated into "
                f"{Path(name).parent}, so it needs that folder and as many ranks. "
                f"{RESUME_ELSEWHERE}"
            )
        answers = torch.load(name, map_location=trainer.args.device, weights_only=True)
        trainer._buffered_inputs = self._answers = answers
        self._answer_files = [Path(name)]

    def take_over_reference_sync(self, trainer: Any) -> None:
        """TRL's callback would change the reference's weights in place, on every rank."""
        for callback in _syncing_callbacks(trainer):
            callback.sync_target_model = functools.partial(self._sync, trainer)

    def _sync(self, trainer: Any, model: nn.Module, reference: nn.Module, share: float) -> None:
        before, name = ManagedJob.of(reference), reference_name(trainer.job.name)
        assert before is not None
        managed: ManagedJob = before
        barrier()
        if trainer.state.is_hyper_param_search:  # A trial never goes on after a restart.
            on_first_rank(lambda: _write_mixture(model, managed, share))
            return
        if managed.job.name != name:
            managed = ManagedJob.for_reading(reference, trainer._job_options(), name)

        def mix_and_save() -> str:
            _write_mixture(model, managed, share)
            job, snapshot = managed.job, f"synced-{trainer.job.step}-{secrets.token_hex(4)}"
            managed.snapshot(snapshot)
            # The previous snapshot stays, since the committed step names it.
            needed = (snapshot, self._synced and self._synced[1])
            for each in job.snapshots():
                if is_own_snapshot(each.name) and each.name not in needed:
                    job.delete_snapshot(each.name)
            return snapshot

        self._synced = (name, on_first_rank(mix_and_save))

    def _load_reference(self, trainer: Any, job: str, snapshot: str) -> None:
        """Brings back the reference of the committed step. The Trainer then repeats its sync."""
        address = cluster_address()
        if snapshot not in on_first_rank(lambda: _native.snapshot_names(address, job)):
            if trainer.state.global_step + 1 < trainer.state.max_steps:
                stop(f"job '{job}' has lost the synced reference, '{snapshot}'. {RESUME_ELSEWHERE}")
            return
        # A rank that was killed in a sync has left the job damaged, so restore before attaching.
        on_first_rank(lambda: _native.restore_snapshot(address, job, snapshot))
        for callback in _syncing_callbacks(trainer):
            options = trainer._job_options()
            ManagedJob.attach(callback.ref_model, None, options, name=job, resume=True)
        self._synced = (job, snapshot)


def generates_answers(trainer: Any) -> bool:
    """Whether the trainer generates and scores answers as it prepares a micro-batch's inputs."""
    return _is_one_of(trainer, _WITH_ANSWERS) or hasattr(trainer, "_buffered_inputs")


def _is_one_of(trainer: Any, names: set[str]) -> bool:
    return any(x.__name__ in names and x.__module__.startswith("trl.") for x in type(trainer).mro())


def _training_metrics(trainer: Any) -> Any:
    # In TRL 0.24, DPO and KTO have `_stored_metrics` instead, which a restart does not bring back.
    if _is_one_of(trainer, _WITH_METRICS) and not hasattr(trainer, "_stored_metrics"):
        return trainer._metrics["train"]
    by_mode = getattr(trainer, "_metrics", None)
    return by_mode.get("train", {}) if isinstance(by_mode, dict) else {}


def _summary(values: list[float]) -> tuple[float, int, int]:
    """TRL logs the mean, with or without the NaNs. The list itself could outgrow a step's state."""
    valid = [each for each in values if each == each]
    return float(sum(valid)) / max(len(valid), 1), len(valid), len(values) - len(valid)


def _syncing_callbacks(trainer: Any) -> list[Any]:
    callbacks = trainer.callback_handler.callbacks
    return [x for x in callbacks if hasattr(x, "sync_target_model") and ManagedJob.of(x.ref_model)]


@torch.no_grad()
def _write_mixture(model: nn.Module, reference: ManagedJob, share: float) -> None:
    def mixture(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        return old.mul(1 - share).add_(new, alpha=share)

    origin = Origin({}, {}, [])
    for old, new in zip(reference.model.parameters(), model.parameters(), strict=True):
        weight = weight_of(old)
        assert weight is not None  # TRL trains no quantized model without adapters.
        origin.values[weight.index, "weight"] = functools.partial(mixture, old, new)
    reference.write_weights(origin)


def keeps_its_dtype(input_name: object) -> bool:
    """Log-probabilities of whole answers are in the hundreds, where bfloat16 is off by one."""
    return isinstance(input_name, str) and input_name.endswith("_logps")


def attach_before_reference_passes(trainer: Any, attach: Callable[[], None]) -> None:
    """`precompute_ref_log_probs` runs the trained model before any call of train()."""

    def attaching(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if trainer.ref_model is None and job_of(trainer.model) is None:
            attach()
        return method(*args, **kwargs)

    for name in ("compute_ref_log_probs", "compute_reference_log_probs"):
        if (method := getattr(trainer, name, None)) is not None:
            setattr(trainer, name, functools.partial(attaching, method))

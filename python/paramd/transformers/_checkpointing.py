"""The part of the Trainer that saves checkpoints, and goes back to earlier weights."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import trainer as plain_module
from transformers.trainer_utils import rotate_checkpoints

from paramd._frameworks.managed_job import ManagedJob
from paramd._frameworks.ranks import on_first_rank
from paramd._frameworks.stopping import RESUME_ELSEWHERE, stop
from paramd._native import Error
from paramd._upstream.patching import replaced
from paramd.transformers import _checkpoints, _to_plain
from paramd.transformers._position import Position
from paramd.transformers._progress import scheduler_state
from paramd.transformers._start import Start

# It is typed as Any, because the private methods that are overridden here have no stable types.
PlainTrainer: Any = plain_module.Trainer

# Each result is a copy of the trained weights, and a script may call train() very often.
_RESULTS_KEPT = 4


class CheckpointingTrainer(PlainTrainer):  # type: ignore[misc]
    # These describe the call of train() that is under way.
    _begun: Start
    _managed: ManagedJob
    _position: Position
    _step_token: str  # The token of the call that committed the last step, in any launch.
    _earlier_seconds: float  # How long earlier launches spent on this call.
    # While the job shows a finished call's weights, this snapshot keeps its last step's weights.
    _latest_weights: str | None = None
    # If a finished call's weights are gone, this hook keeps the script from running the model.
    _guard: RemovableHandle | None = None

    @property
    def _has_own_loop(self) -> bool:
        """A subclass may replace train(), as TRL's PPOTrainer does. Its checkpoints are plain."""
        return not hasattr(self, "_managed")

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self._has_own_loop:
            super()._save_checkpoint(model, trial)
            return
        args, saves, record = self.args, self._managed.saves, None
        output_dir = Path(self._get_output_dir(trial=trial))
        folder = output_dir / f"checkpoint-{self.state.global_step}"
        if args.should_save:
            saves.wait()
            # What an earlier launch saved of this step stays, since it may be the only checkpoint.
            record = _checkpoints.readable_record_of(folder)
            if record is None or record.snapshot != self._snapshot_of_this_step():
                if folder.exists():
                    with self._deleting_snapshots_too(output_dir):
                        _checkpoints.clear(folder)
                name, batch = self._snapshot_name("checkpoint"), self._position.global_batch
                record = None
                if not args.save_only_model:
                    record = self._managed.begin_save(folder, name, batch)
        self._record = record
        # Trainer would delete old checkpoints before this one's snapshot is durable.
        with replaced(plain_module, "rotate_checkpoints", lambda **_: None):
            super()._save_checkpoint(model, trial)
        if args.should_save:
            best = self.state.best_model_checkpoint
            deleting = self._deleting_snapshots_too(output_dir)

            def rotate() -> None:
                if limit := args.save_total_limit:
                    with deleting:
                        rotate_checkpoints(str(output_dir), limit, best, use_mtime=True)

            saves.finish(folder, record, rotate)

    def _deleting_snapshots_too(self, output_dir: Path) -> contextlib.AbstractContextManager[None]:
        records = functools.partial(_checkpoints.records_in, output_dir)
        return self._managed.saves.deleting_snapshots_too(records)

    def _snapshot_name(self, purpose: str) -> str:
        return f"{purpose}-{self.state.global_step}-{self._step_token}-{self._begun.token}"

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._has_own_loop:
            super()._save_optimizer_and_scheduler(output_dir)
        elif self.args.should_save:
            assert self._record is not None
            torch.save(scheduler_state(self), Path(output_dir, _checkpoints.SCHEDULER_FILE))
            is_configured = self._settings is not None and self._settings.has_optimizer
            _to_plain.write_layout(self, self._managed, Path(output_dir), is_configured)
            _checkpoints.write_record(self._record, Path(output_dir))

    def _finalize_training(self, trial: Any, samples: int, start_time: float) -> Any:
        saves, state = self._managed.saves, self.state
        saves.wait()
        # Metrics and checkpoints may be on rank 0 alone, but loading the best takes every rank.
        state.best_model_checkpoint, state.best_global_step = on_first_rank(
            lambda: (state.best_model_checkpoint, state.best_global_step)
        )
        deleting = self._deleting_snapshots_too(Path(self._get_output_dir(trial)))
        with deleting if self.args.should_save else contextlib.nullcontext():
            return super()._finalize_training(trial, samples, start_time - self._earlier_seconds)

    def _load_best_model(self) -> None:
        managed, folder = self._managed, Path(self.state.best_model_checkpoint)
        if self.state.best_global_step == self.state.global_step:
            return

        def find_best() -> str | None:
            self._keep_weights_of_this_step()
            record = _checkpoints.record_of(folder)
            if record and record.job == managed.job.name and managed.has_snapshot(record.snapshot):
                return record.snapshot
            return None

        if snapshot := on_first_rank(find_best):
            managed.restore(snapshot, weights_only=True)
        else:
            managed.expect_write()
            on_first_rank(lambda: self._load_weights_of(folder))

    def _load_weights_of(self, folder: Path) -> None:
        """ZeRO-3 saves no model file unless it is told to gather one."""
        if any(folder.glob("*.safetensors")) or any(folder.glob("*_model*.bin")):
            super()._load_best_model()
        elif weights := _checkpoints.open_checkpoint(folder, self._managed.address).weights:
            self._managed.write_weights(weights)
        else:
            raise Error(f"the best checkpoint, {folder}, has no weights")

    def _keep_result_of_last_call(self, managed: ManagedJob, last: Position) -> None:
        """Saves the weights before another call trains on, since a restart may use them again."""
        name = f"last-{managed.job.step}-{self._begun.token}"

        def take() -> None:
            managed.snapshot(name, weights_only=True)
            if (old := last.call_numbered(last.call - _RESULTS_KEPT)) and old.result:
                managed.saves.delete({old.result})

        if last.call in last.calls:
            on_first_rank(take)
            last.calls[last.call] = last.calls[last.call] | {"result": name}

    def _show_result_of_finished_call(self) -> None:
        """Gives the model the weights with which this call ended in an earlier launch."""
        position = self._begun.position
        call = position and position.call_numbered(self._begun.fresh.call)
        name = call.result if call else None
        if name and on_first_rank(lambda: self._managed.has_snapshot(name)):
            self._latest_weights = on_first_rank(self._keep_weights_of_this_step)
            self._managed.restore(name, weights_only=True)
        else:
            self._guard = self.model.register_forward_pre_hook(self._check_weights_are_own)

    def _check_weights_are_own(self, *_: object) -> None:
        if self._guard is not None:
            stop(
                "the restarted script uses the model after a call of train() that had finished, "
                f"but job '{self._managed.job.name}' has trained on, and keeps the weights of "
                f"only its last {_RESULTS_KEPT} finished calls. {RESUME_ELSEWHERE}"
            )

    def _show_latest_weights(self) -> None:
        if self._guard is not None:
            self._guard.remove()
            self._guard = None
        if self._latest_weights is not None and self._managed.is_open:
            self._managed.restore(self._latest_weights, weights_only=True)
        self._latest_weights = None

    def _keep_weights_of_this_step(self) -> str:
        """Returns a snapshot of the last step's weights, from which a restart would go on."""
        if (name := self._snapshot_of_this_step()) is None:
            name = self._snapshot_name("last")
            self._managed.snapshot(name, weights_only=True)
        return name

    def _snapshot_of_this_step(self) -> str | None:
        """Goes by the token, since a job that went back to a checkpoint passes a step twice."""
        job = self._managed.job
        ours = (each for each in job.snapshots() if f"-{self._step_token}-" in each.name)
        return next((each.name for each in ours if each.step == job.step), None)

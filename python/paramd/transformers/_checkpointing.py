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

from paramd._frameworks.names import COPIED, cluster_address, snapshot_dir
from paramd._frameworks.patching import replaced
from paramd._frameworks.ranks import barrier, on_first_rank
from paramd._frameworks.rates import group_settings
from paramd._frameworks.residence import Residence
from paramd._frameworks.stopping import RESUME_ELSEWHERE, stop
from paramd._frameworks.tie import Tie
from paramd._io import notes
from paramd._native import Error
from paramd.transformers import _checkpoints, _resuming
from paramd.transformers._position import Position
from paramd.transformers._progress import scheduler_state
from paramd.transformers._start import Start

# Its private methods, which are overridden here, have no types to keep to.
PlainTrainer: Any = plain_module.Trainer

_RESULTS_KEPT = (
    4  # Each is a copy of the trained weights, and a script may call train() very often.
)


class CheckpointingTrainer(PlainTrainer):  # type: ignore[misc]
    # Of the call of train() that is under way.
    _begun: Start
    _residence: Residence
    _position: Position
    _step_token: str  # Of the call that committed the last step, perhaps before a restart.
    _earlier_seconds: float  # Spent on it before a restart.
    # While the job shows a finished call's weights: the snapshot that has those of its last step.
    _latest_weights: str | None = None
    # While it cannot show them: the hook that keeps the script from running the model.
    _guard: RemovableHandle | None = None

    @property
    def _has_own_loop(self) -> bool:
        """A subclass may replace train(), as TRL's PPOTrainer does. Its checkpoints are plain."""
        return not hasattr(self, "_residence")

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self._has_own_loop:
            super()._save_checkpoint(model, trial)
            return
        args, saver = self.args, self._residence.saver
        output_dir = Path(self._get_output_dir(trial=trial))
        folder = output_dir / f"checkpoint-{self.state.global_step}"
        tie = None if args.save_only_model else self._new_tie()
        if args.should_save:
            saver.wait()
            if self._was_saved_before_restart(folder):
                tie = _checkpoints.tie_of(folder)
            else:
                if folder.exists():
                    with self._deleting_snapshots_too(output_dir):
                        _checkpoints.clear(folder)
                if tie is not None:
                    saver.begin(folder, tie)
        self._tie = tie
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

            saver.finish(folder, tie, rotate)

    def _deleting_snapshots_too(self, output_dir: Path) -> contextlib.AbstractContextManager[None]:
        ties = functools.partial(_checkpoints.ties_in, output_dir)
        return self._residence.saver.deleting_snapshots_too(ties)

    def _was_saved_before_restart(self, folder: Path) -> bool:
        """Then it stays whole, since it may be the only checkpoint."""
        tie = _checkpoints.readable_tie_of(folder)
        return tie is not None and tie.snapshot == self._snapshot_of_this_step()

    def _new_tie(self) -> Tie:
        return Tie(
            job=self._residence.job.name,
            snapshot=self._snapshot_name("checkpoint") + COPIED,
            snapshot_dir=snapshot_dir(),
            world_size=self.args.world_size,
            global_batch=self._position.global_batch,
            groups=group_settings(self.optimizer),
        )

    def _snapshot_name(self, purpose: str) -> str:
        return f"{purpose}-{self.state.global_step}-{self._step_token}-{self._begun.token}"

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._has_own_loop:
            super()._save_optimizer_and_scheduler(output_dir)
        elif self.args.should_save:
            assert self._tie is not None
            torch.save(scheduler_state(self), Path(output_dir, _resuming.SCHEDULER_FILE))
            _checkpoints.write_tie(self._tie, Path(output_dir))

    def _finalize_training(self, trial: Any, samples: int, start_time: float) -> Any:
        saver, state = self._residence.saver, self.state
        saver.wait()
        # Metrics and checkpoints may be on rank 0 alone, but loading the best takes every rank.
        state.best_model_checkpoint, state.best_global_step = on_first_rank(
            lambda: (state.best_model_checkpoint, state.best_global_step)
        )
        deleting = self._deleting_snapshots_too(Path(self._get_output_dir(trial)))
        with deleting if self.args.should_save else contextlib.nullcontext():
            return super()._finalize_training(trial, samples, start_time - self._earlier_seconds)

    def _load_best_model(self) -> None:
        job, folder = self._residence.job, Path(self.state.best_model_checkpoint)
        if self.state.best_global_step == self.state.global_step:
            return

        def find_best() -> str | None:
            self._keep_weights_of_this_step()
            tie = _checkpoints.tie_of(folder)
            is_ours = tie is not None and tie.job == job.name
            names = {each.name for each in job.snapshots()}
            return tie.snapshot if tie and is_ours and tie.snapshot in names else None

        if snapshot := on_first_rank(find_best):
            self._residence.restore(snapshot, weights_only=True)
        else:
            barrier()
            on_first_rank(lambda: self._load_weights_of(folder))

    def _load_weights_of(self, folder: Path) -> None:
        """ZeRO-3 saves no model file unless it is told to gather one."""
        if any(folder.glob("*.safetensors")) or any(folder.glob("*_model*.bin")):
            super()._load_best_model()
        elif weights := _checkpoints.open_checkpoint(folder, cluster_address()).weights:
            self._residence.write_weights_of(weights)
        else:
            raise Error(f"the best checkpoint, {folder}, has no weights")

    def _keep_result_of_last_call(self, residence: Residence, last: Position) -> None:
        """Before another call trains on. A restarted script may use the model between them."""
        job, name = residence.job, f"last-{residence.job.step}-{self._begun.token}"

        def take() -> None:
            notes.own_snapshot(job.name, name)
            job.snapshot(name, weights_only=True)
            if (old := last.call_numbered(last.call - _RESULTS_KEPT)) and old.result:
                residence.saver.delete({old.result})

        if last.call in last.calls:
            on_first_rank(take)
            last.calls[last.call] = last.calls[last.call] | {"result": name}

    def _show_result_of_finished_call(self) -> None:
        """For a call that an earlier attempt finished, and trained on from."""
        position, job = self._begun.position, self._residence.job
        call = position and position.call_numbered(self._begun.fresh.call)
        names = on_first_rank(lambda: {each.name for each in job.snapshots()})
        if call and call.result and call.result in names:
            self._latest_weights = on_first_rank(self._keep_weights_of_this_step)
            self._residence.restore(call.result, weights_only=True)
        else:
            self._guard = self.model.register_forward_pre_hook(self._check_weights_are_own)

    def _check_weights_are_own(self, *_: object) -> None:
        if self._guard is not None:
            stop(
                "the restarted script uses the model after a call of train() that had finished, "
                f"but job '{self._residence.job.name}' has trained on, and keeps the weights of "
                f"only its last {_RESULTS_KEPT} finished calls. {RESUME_ELSEWHERE}"
            )

    def _show_latest_weights(self) -> None:
        if self._guard is not None:
            self._guard.remove()
            self._guard = None
        if self._latest_weights is not None and self._residence.is_open:
            self._residence.restore(self._latest_weights, weights_only=True)
        self._latest_weights = None

    def _keep_weights_of_this_step(self) -> str:
        """Before others replace them, since a restart goes on from these. Returns the snapshot."""
        if (name := self._snapshot_of_this_step()) is None:
            name = self._snapshot_name("last")
            notes.own_snapshot(self._residence.job.name, name)
            self._residence.job.snapshot(name, weights_only=True)
        return name

    def _snapshot_of_this_step(self) -> str | None:
        """The job may also have one of that step from before it went back to a checkpoint."""
        job = self._residence.job
        ours = (each for each in job.snapshots() if f"-{self._step_token}-" in each.name)
        return next((each.name for each in ours if each.step == job.step), None)

"""The Trainer. It overrides private methods of Transformers' own, each as little as it can."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paramd._frameworks.clipping import clip_norm
from paramd._frameworks.ledger import mark_as_trial
from paramd._frameworks.managed_job import ManagedJob
from paramd._frameworks.options import Options, check_attach_options, job_options
from paramd._frameworks.ranks import on_first_rank
from paramd._frameworks.scaling import scaler_of
from paramd._frameworks.stopping import START_AFRESH, stop
from paramd._fuse import fuse
from paramd._io.tokenizer import is_saveable
from paramd._job import Job
from paramd._tensors.loans import Scope
from paramd._upstream import check
from paramd._upstream.patching import replaced
from paramd.accelerate._accelerator import left_plain
from paramd.accelerate._loop_optimizer import unwrapped
from paramd.accelerate._state import hide_plugin
from paramd.deepspeed._config import Config
from paramd.deepspeed._settings import Settings
from paramd.transformers import (
    _accelerator,
    _arguments,
    _configured,
    _repeating,
    _resuming,
    _settings,
    _start,
    _trl,
)
from paramd.transformers._checkpointing import CheckpointingTrainer, PlainTrainer
from paramd.transformers._engine import TrainersEngine
from paramd.transformers._position import KEY
from paramd.transformers._progress import Progress

_logger = logging.getLogger("paramd")


class _OnShards(CheckpointingTrainer):
    #: More arguments for `paramd.attach`, such as `cache_bytes`.
    attach_options: Mapping[str, Any] = {}

    model_wrapped: nn.Module
    _config: Config | None = None
    _settings: Settings | None = None
    _shows_engine = False  # paramd-run sets it, since only there does unwrap_model know the engine.
    # True after a restart, if the job has trained past the point where this train() call ended.
    _has_later_weights = False

    @property
    def job(self) -> Job | None:
        """The model's job, once it has trained or been evaluated."""
        managed = ManagedJob.of(self.model)
        return None if managed is None else managed.job

    @property
    def accelerator(self) -> Any:
        return self._own_accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        # Transformers and TRL treat the model as a DeepSpeed engine if this shows a plugin.
        if accelerator is not None:
            hide_plugin(accelerator)
        self._own_accelerator = accelerator

    # Setting up

    def create_accelerator_and_postprocess(self) -> None:
        check("TRL")
        _arguments.check_supported(self.args)
        _arguments.undo_claim_of_deepspeed(self.args)
        self._config = _arguments.config_of(self.args)
        self._settings = _arguments.resolve(self._config, self.args) if self._config else None
        with left_plain():
            super().create_accelerator_and_postprocess()
        _accelerator.take_over(self, self._take_step, self._attach_to_read)
        _trl.attach_before_reference_passes(self, lambda: self._attach_to_read(self.model))
        if self._config is not None and self.args.process_index == 0:
            self._config.log()
        if self._settings is not None:
            # As under DeepSpeed, the weights themselves are 16-bit. Autocast is only on request.
            if self._settings.autocast_dtype is None:
                self.accelerator.native_amp = False
            self.accelerator.scaler = scaler_of(self._settings)

    def _build_accelerator_args(self, **kwargs: Any) -> Any:
        if self._settings is not None and self._settings.autocast_dtype is not None:
            is_half = self._settings.autocast_dtype is torch.float16
            kwargs["mixed_precision"] = "fp16" if is_half else "bf16"
        return super()._build_accelerator_args(**kwargs)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Leaves the trained model alone. Attaching moves its weights and its buffers."""
        if self.model is not None and model is not self.model:
            super()._move_model_to_device(model, device)

    def _prepare_input(self, data: Any) -> Any:
        if isinstance(data, dict) and any(map(_trl.keeps_its_dtype, data)):
            return {
                name: value.to(self.args.device)
                if _trl.keeps_its_dtype(name) and isinstance(value, Tensor)
                else self._prepare_input(value)
                for name, value in data.items()
            }
        data = super()._prepare_input(data)
        if self._dtype is not None and isinstance(data, Tensor) and data.is_floating_point():
            return data.to(self._dtype)
        return data

    @property
    def _dtype(self) -> torch.dtype | None:
        return None if self._settings is None else self._settings.compute_dtype

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        # For an 8-bit optimizer, Transformers tells the embeddings apart by their addresses.
        with torch.no_grad(), Scope():
            return super().create_optimizer(*args, **kwargs)

    def _job_options(self) -> Options:
        # Transformers saves the first of these with the model.
        own = (self.processing_class, getattr(self.data_collator, "tokenizer", None))
        return job_options(
            self._settings,
            {"tokenizer": next(filter(is_saveable, own), None), **self.attach_options},
            rank=self.args.process_index,
            world_size=self.args.world_size,
            device=self.args.device,
            dtype=self._dtype,
            timeout=self.args.ddp_timeout,
        )

    def _attach_to_read(self, model: nn.Module) -> None:
        ManagedJob.for_reading(model, self._job_options())

    # Starting to train

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        check_attach_options(self.attach_options)
        self._show_latest_weights()
        self._begun = _start.decide(
            resume_from_checkpoint,
            Path(self.args.output_dir),
            self._job_to_go_on_in(),
            is_trial=trial is not None,
            settings=lambda: _settings.settings_of(self),
        )
        if trial is not None:
            mark_as_trial(self._begun.job)
        self._has_later_weights = self._begun.is_over
        self.__dict__.pop("_managed", None)  # It would keep a replaced model's job alive.
        with contextlib.ExitStack() as self._undo, contextlib.ExitStack() as self._liger_hidden:
            self._liger_hidden.enter_context(replaced(self.args, "use_liger_kernel", False))
            # `_attach_to_train` loads the checkpoint, in the way that its kind needs.
            return super().train(None, trial, *args, **kwargs)

    def _job_to_go_on_in(self) -> str | None:
        before = ManagedJob.of(self.model) if self.model_init is None else None
        if before is None or before.optimizer is None:
            return None
        return before.job.name if before.optimizer is unwrapped(self.optimizer) else None

    def _init_training_state(
        self, max_steps: int, updates_per_epoch: int, epochs: int, _: Any, trial: Any
    ) -> tuple[int, int]:
        """Returns the epoch to start in, and how many of its batches to skip."""
        start = self._begun
        folder = start.checkpoint and str(start.checkpoint.folder)
        place: tuple[int, int] = super()._init_training_state(
            max_steps, updates_per_epoch, epochs, folder, trial
        )
        if start.checkpoint is not None:
            _resuming.check_checkpoint_batch(self, start.checkpoint, updates_per_epoch)
        if start.position is None:
            return place
        if start.is_over:
            self.state.global_step = max_steps
            return epochs, 0
        if (taken := start.position.global_step + 1) > max_steps:
            stop(
                f"job '{start.job}' is at step {taken}, past the {max_steps} that are asked for. "
                f"The job is kept. To go back, pass resume_from_checkpoint. {START_AFRESH}"
            )
        _resuming.check_global_batch(self, start.position.global_batch, f"job '{start.job}'")
        self.state.global_step = start.position.global_step
        return start.position.epoch, start.position.update * self.args.gradient_accumulation_steps

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, _: Any) -> Any:
        self._liger_hidden.close()
        if self.args.use_liger_kernel:
            options = self.args.liger_kernel_config or {}
            fuse(self.model, logits=not options.get("fused_linear_cross_entropy", True))
        if isinstance(self.model_wrapped, TrainersEngine):
            self.model_wrapped = self.model_wrapped.module
        with contextlib.ExitStack() as stack:
            if self._config is not None:
                self._settings = _arguments.resolve(self._config, self.args, max_steps)
                for name, method in _configured.methods(self, self._settings, PlainTrainer).items():
                    stack.enter_context(replaced(self, name, method))
            prepared = super()._prepare_for_training(max_steps, train_dataloader, None)
        self._attach_to_train(self._begun)
        self._progress.trl.take_over_reference_sync(self)
        if self._shows_engine and hasattr(self.args, "hf_deepspeed_config"):
            self.deepspeed = self.model_wrapped = TrainersEngine(self)
        return prepared

    @property
    def _progress(self) -> Progress:
        progress: Progress = self._managed.options["stateful"][KEY]
        return progress

    def _attach_to_train(self, start: _start.Start) -> None:
        checkpoint, optimizer = start.checkpoint, unwrapped(self.optimizer)
        managed = ManagedJob.of(self.model)
        if start.position is None and managed is not None and managed.job.name == start.job:
            self._keep_result_of_last_call(managed, managed.options["stateful"][KEY].position)
        if checkpoint is not None:
            _resuming.load_before_attaching(self, checkpoint)
        is_in_cluster = bool(checkpoint and checkpoint.record and not checkpoint.weights)
        if managed is None or managed.job.name != start.job:
            managed = ManagedJob.attach(
                self.model,
                optimizer,
                self._job_options(),
                name=start.job,
                stateful={KEY: Progress()},
                resume=start.position is not None or is_in_cluster,
                weights=checkpoint.weights if checkpoint else None,
            )
        self._managed = managed
        self._undo.callback(managed.saves.wait)
        self._undo.enter_context(_repeating.recording(self, managed))
        managed.figures.show_output_dir(self.args.output_dir)
        managed.clip_at(self._settings.max_grad_norm if self._settings else None)
        if checkpoint is not None:
            _resuming.load_after_attaching(self, managed, checkpoint, PlainTrainer)

        batch = self.get_total_train_batch_size(self.args)
        self._position = dataclasses.replace(
            start.fresh, global_batch=batch, max_steps=self.state.max_steps
        )
        self._step_token = start.position.token if start.position else start.token
        managed.expected_step = managed.job.step if start.job_step is None else start.job_step
        self._earlier_seconds = 0.0
        self._end_replay: Callable[[], None] | None = None
        if start.is_over:
            self._show_result_of_finished_call()
        elif start.position is not None:
            self._begin_replay()
        self._progress.follow(self, self._position, is_replaying=self._end_replay is not None)

    def _begin_replay(self) -> None:
        """Makes the Trainer enter the job's last step again, as _progress.py explains."""
        # The best model may have been loaded since the last step.
        if snapshot := on_first_rank(self._snapshot_of_this_step):
            self._managed.restore(snapshot, weights_only=True)
        stack = self._undo.enter_context(contextlib.ExitStack())

        def compute_nothing(model: nn.Module, *_: Any, **__: Any) -> Tensor:
            model.train()  # TRL goes by the mode in what it logs.
            return torch.zeros((), device=self.args.device)

        stack.enter_context(replaced(self, "training_step", compute_nothing))
        stack.enter_context(replaced(self.args, "ignore_data_skip", False))
        self._end_replay = stack.close

    def _run_epoch(self, **given: Any) -> None:
        start, self._position.epoch = self._begun, given["epoch"]
        is_first = given["epoch"] == given["epochs_trained"]
        skipped = given["steps_trained_in_current_epoch"] if is_first else 0
        self._position.update = skipped // self.args.gradient_accumulation_steps
        if start.checkpoint is not None or start.position is not None:
            given["resume_from_checkpoint"] = str(start.checkpoint and start.checkpoint.folder)
        self._progress.begin_epoch()
        with self._progress.loading.epoch(given["train_dataloader"], skipped):
            super()._run_epoch(**given)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._begun.checkpoint is not None:
            super()._load_rng_state(checkpoint)

    # A step

    def _clip_grad_norm(self, model: nn.Module) -> Tensor | None:
        """With a config, the step itself clips, as under DeepSpeed."""
        if self._settings is not None or self._end_replay is not None:
            return None
        self._managed.check("run the script again")
        self._managed.unscale(self.accelerator.scaler)
        return clip_norm(model.parameters(), self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        """Without a norm, it returns a tensor that the step fills in before Trainer logs it."""
        self._managed.unscale(self.accelerator.scaler)
        self._grad_norm = torch.full((), torch.nan, dtype=torch.float32, device="cpu")
        return self._grad_norm if grad_norm is None else grad_norm

    def _take_step(self) -> bool:
        """Returns whether the step counts as skipped."""
        managed, scaler = self._managed, self.accelerator.scaler
        managed.check("run the script again")
        if self._end_replay is None:
            managed.commit(scaler)
            self._step_token = self._position.token
        else:
            self._end_replay()
            self._end_replay = None
            managed.reload_trainer_state()
            self._earlier_seconds = self._progress.apply()
        self._position.update += 1
        outcome = managed.job.last
        assert outcome is not None
        self._grad_norm.copy_(torch.tensor(outcome.grad_norm, dtype=torch.float64, device="cpu"))
        return managed.conclude(outcome, scaler)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        if self._has_later_weights and any(folder.glob("*.safetensors")):
            _logger.warning("%s is kept as it was saved before the restart", folder)
        else:
            self._check_weights_are_own()
            super().save_model(output_dir, _internal_call)

    # Evaluating

    def _wrap_model(self, model: nn.Module, training: bool = True, **kwargs: Any) -> Any:
        if not training and model is self.model and self.job is None:
            self._attach_to_evaluate()  # A subclass may have an evaluation loop of its own.
        return super()._wrap_model(model, training, **kwargs)

    def _attach_to_evaluate(self) -> None:
        options = self._job_options()
        if self.args.fp16_full_eval or self.args.bf16_full_eval:
            options["dtype"] = torch.float16 if self.args.fp16_full_eval else torch.bfloat16
        managed = ManagedJob.of(self.model)
        if managed is None or not managed.has_dtype(options["dtype"]):
            ManagedJob.for_reading(self.model, options)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_in_train:
            self._attach_to_evaluate()
        # The job already has the dtype that these flags ask for, and its weights cannot be cast.
        with (
            replaced(self.args, "fp16_full_eval", False),
            replaced(self.args, "bf16_full_eval", False),
        ):
            return super().evaluation_loop(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with replaced(self.args, "use_liger_kernel", False):  # It would add Liger's own arguments.
            return super().prediction_step(*args, **kwargs)


class Trainer(_OnShards):
    """`transformers.Trainer` on paramd. Before one of its subclasses, it is a mixin:

    class MyTrainer(paramd.transformers.Trainer, Seq2SeqTrainer): ...
    """

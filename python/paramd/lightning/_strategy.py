"""The strategy. It keeps DDP's launcher, process group and samplers, but wraps no model."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.core.optimizer import _MockOptimizer
from lightning.pytorch.plugins import Precision, TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.constants import default_pg_timeout
from torch.optim import Optimizer

from paramd._frameworks.loop_restarts import EarlierLaunches
from paramd._frameworks.managed_job import ManagedJob
from paramd._frameworks.names import cluster_address
from paramd._frameworks.options import Options, check_attach_options, job_options
from paramd._frameworks.ranks import on_first_rank
from paramd._frameworks.rates import load_groups
from paramd._job import Job
from paramd._native import Error
from paramd.deepspeed._config import Config
from paramd.deepspeed._settings import Settings
from paramd.deepspeed._source import Source, name_of
from paramd.lightning import _checkpoints, _deepspeed
from paramd.lightning._checkpoints import GENERATORS, JOB, KEY, OPTIMIZER_STATES
from paramd.lightning._precision import ShardPrecision
from paramd.lightning._refusals import check_fit, refusal
from paramd.lightning._repeating import Recorder

_REMEDY = 'pass a checkpoint to fit() as ckpt_path, such as "last"'
_DDP_ARGUMENTS = (
    "accelerator",
    "parallel_devices",
    "cluster_environment",
    "checkpoint_io",
    "precision_plugin",
    "process_group_backend",
)


class Strategy(DDPStrategy):
    """Keeps the model's weights and its optimizer's state on paramd shards.

    Args:
        config: A DeepSpeed config, as a path or a dict.
        address: Shard 0's HOST:PORT. The default is $PARAMD_ADDRESS.
        single_file_checkpoints: Puts the optimizer's state into each checkpoint's file, through
            rank 0's memory, instead of into a snapshot beside it.
        attach_options: More arguments for `paramd.attach`, such as `cache_bytes`.
        timeout: How long a rank waits for the others.
        arguments: The arguments of Lightning's DeepSpeedStrategy.
    """

    strategy_name = "paramd"

    _recorder: Recorder  # `_attach_to_train` sets it.

    def __init__(
        self,
        config: Source | None = None,
        *,
        address: str | None = None,
        single_file_checkpoints: bool = False,
        attach_options: Mapping[str, Any] | None = None,
        timeout: timedelta | None = default_pg_timeout,
        **arguments: Any,
    ) -> None:
        for_ddp = {name: arguments.pop(name) for name in _DDP_ARGUMENTS if name in arguments}
        super().__init__(timeout=timeout, **for_ddp)
        self._address = address
        self._timeout_seconds = None if timeout is None else timeout.total_seconds()
        self._single_file_checkpoints = single_file_checkpoints
        self._attach_options = dict(attach_options or {})
        check_attach_options(self._attach_options)
        self._source = config
        #: The DeepSpeed config, which may be edited until the Trainer runs.
        self.config: dict[str, Any] | None = None
        self._config: Config | None = None
        self._settings: Settings | None = None
        self._loaded: tuple[str | Path, dict[str, Any]] | None = None  # `setup` uses and clears it.
        if config is not None or arguments:
            self.config = _deepspeed.config_tree(config, arguments)
            Config.read(self.config, name_of(config))  # This reports a bad config early.

    @property
    def job(self) -> Job | None:
        """The model's job, once the Trainer has run."""
        return None if self._managed is None else self._managed.job

    @property
    def precision_plugin(self) -> ShardPrecision:
        plugin = self._precision_plugin
        return plugin if isinstance(plugin, ShardPrecision) else ShardPrecision(Precision())

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        is_ready = plugin is None or isinstance(plugin, ShardPrecision)
        self._precision_plugin = plugin if plugin is None or is_ready else ShardPrecision(plugin)

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _managed(self) -> ManagedJob | None:
        return None if self.lightning_module is None else ManagedJob.of(self.lightning_module)

    # Setting up

    def setup_environment(self) -> None:
        trainer, self._loaded = self._module.trainer, None
        if trainer.state.fn == "fit":
            check_fit(trainer)
            if self._layer_sync is not None:
                raise refusal("sync_batchnorm", "each rank computes with its own statistics")
        super().setup_environment()
        self._address = on_first_rank(lambda: self._address or cluster_address())
        if self.config is not None:
            self._config = Config.read(self.config, name_of(self._source))
            self._settings = _deepspeed.resolve(self._config, trainer)
            self.precision_plugin.follow(self._settings, self.root_device)
            if self.is_global_zero and self._source is not None:
                self._config.log()

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Builds on the CPU, since the weights go to the shards and may not fit the device."""
        with self.precision_plugin.tensor_init_context():
            yield

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        if self._managed is None:
            self.precision_plugin.convert_module(self._module)
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
            for callback in trainer.callbacks:  # type: ignore[attr-defined]
                # On a resume this adds its groups again, which the checkpoint's state needs now.
                if isinstance(callback, BaseFinetuning):
                    callback.on_fit_start(trainer, self._module)
            self._attach_to_train()
        elif not self._can_stay():
            ManagedJob.for_reading(self._module, self._job_options())
        self._loaded = None
        # The parameters have their dtype and device, so these calls affect buffers and metrics.
        self.precision_plugin.convert_module(self._module)
        self.model_to_device()

    def setup_optimizers(self, trainer: Trainer) -> None:
        if self._config is None:
            super().setup_optimizers(trainer)
        else:
            built = _deepspeed.optimization(self._config, trainer)
            self.optimizers, self.lr_scheduler_configs = built
        if not self.optimizers or isinstance(self.optimizers[0], _MockOptimizer):
            raise refusal("fit() without an optimizer", "configure_optimizers() gave none")

    def _attach_to_train(self) -> None:
        module, optimizers, options = self._module, self.optimizers, self._job_options()
        # Whether the loop would begin again is known already, so stop before there is a new job.
        managed, earlier_launches = self._managed, EarlierLaunches(options["address"])
        if self._loaded is not None:
            _checkpoints.check_restart_keeps_its_place(*self._loaded)
            earlier_launches.note_checkpoint()
        earlier_launches.check(_REMEDY)
        if self._loaded is not None and _checkpoints.wants_snapshot(self._loaded[1]):
            path, checkpoint = self._loaded
            managed = _checkpoints.resume(module, optimizers, options, Path(path), checkpoint)
        elif managed is None or managed.optimizers != optimizers or not self._can_stay():
            managed = ManagedJob.for_loop(module, optimizers, options)
        self.precision_plugin.train_on(managed)
        self._recorder = Recorder(module, managed.open_step)
        # The wrapper inherits the optimizer's class, and would miss what attaching overrides.
        for wrapper, optimizer in zip(self._lightning_optimizers, optimizers, strict=True):
            for name in ("state_dict", "load_state_dict", "add_param_group"):
                setattr(wrapper, name, getattr(optimizer, name))

    def _can_stay(self) -> bool:
        """Whether the model has a job that still matches it. configure_model may build anew."""
        managed, dtype = self._managed, self.precision_plugin.dtype
        return bool(managed and managed.has_dtype(dtype) and managed.still_suits(self.root_device))

    def _job_options(self) -> Options:
        return job_options(
            self._settings,
            self._attach_options,
            rank=self.global_rank,
            world_size=self.world_size,
            device=self.root_device,
            dtype=self.precision_plugin.dtype,
            timeout=self._timeout_seconds,
            address=self._address,
        )

    # Training

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if (managed := self._managed) is not None:
            managed.check(_REMEDY)
            trainer = self._module.trainer
            managed.figures.show_output_dir(trainer.default_root_dir)
            managed.figures.steps_left = trainer.estimated_stepping_batches - trainer.global_step

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        compute = functools.partial(super().training_step, **kwargs)
        return self._recorder.training_step(compute, args)

    def teardown(self) -> None:
        """The model stays attached, and so cannot move to the CPU as it otherwise would."""
        if (managed := self._managed) is not None:
            managed.open_step.forget()
        assert self.cluster_environment is not None and self.accelerator is not None
        self.cluster_environment.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()
        self._await_checkpoints()

    # Saving

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """`save_checkpoint` decides where the state goes, once it knows the path."""
        return {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        file, managed = self._local_file(self.broadcast(filepath)), self._managed
        checkpoint, folder = dict(checkpoint), None
        if checkpoint.get(OPTIMIZER_STATES):
            if managed is None or managed.optimizer is not self.optimizers[0]:
                raise Error(
                    "this Trainer's optimizer is gone, since the model has moved to another job; "
                    "save with weights_only=True, or with the Trainer that last ran fit()"
                )
            checkpoint[JOB] = managed.job.name
            checkpoint[GENERATORS] = _checkpoints.gather_generators(self.root_device)
            if file is not None and not self._single_file_checkpoints:
                checkpoint[KEY] = _checkpoints.begin_snapshot(managed, file)
                folder = checkpoint[KEY]["folder"]
                del checkpoint[OPTIMIZER_STATES]
            elif self.is_global_zero:
                checkpoint[OPTIMIZER_STATES] = [each.state_dict() for each in self.optimizers]
        if not self.is_global_zero:
            return
        if file is not None and file.exists():
            self._await_checkpoints()  # Only a whole checkpoint may replace the old one.
        self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options=storage_options)
        if file is not None:
            _checkpoints.remove_snapshots(managed, file, keep=folder)
        if self._module.trainer.state.stage is None or self._module.trainer.interrupted:
            self._await_checkpoints()  # No teardown follows.

    def remove_checkpoint(self, filepath: str | Path) -> None:
        if (file := self._local_file(filepath)) is None:
            super().remove_checkpoint(filepath)
        elif self.is_global_zero:
            _checkpoints.remove_snapshots(self._managed, file, with_file=True)

    def _local_file(self, path: str | Path) -> Path | None:
        """Returns None if the checkpoint goes where no folder can lie beside it."""
        is_local = type(self.checkpoint_io) is TorchCheckpointIO and "://" not in str(path)
        return Path(path).absolute() if is_local else None

    def _await_checkpoints(self) -> None:
        if (managed := self._managed) is not None:
            managed.saves.wait()

    # Loading. Lightning loads the weights before `setup`, and the optimizer's state after it.

    def load_checkpoint(
        self, checkpoint_path: str | Path, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if os.path.isdir(checkpoint_path):
            raise refusal(
                f"the checkpoint folder {checkpoint_path}",
                "it loads files; if DeepSpeed wrote this one, lightning.pytorch.utilities."
                "deepspeed.convert_zero_checkpoint_to_fp32_state_dict makes a file of its weights",
            )
        checkpoint = super().load_checkpoint(checkpoint_path, weights_only)
        if KEY in checkpoint:
            checkpoint[OPTIMIZER_STATES] = _checkpoints.shown_optimizer_states(checkpoint)
        self._loaded = checkpoint_path, checkpoint
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._managed is not None and not self._can_stay():
            ManagedJob.for_reading(self._module, self._job_options())
        self.barrier()  # All ranks share an attached model's weights.
        super().load_model_state_dict(checkpoint, strict)
        self.barrier()

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if not _checkpoints.wants_snapshot(checkpoint):
            self.barrier()
            super().load_optimizer_state_dict(checkpoint)
            self.barrier()
        elif self._loaded is not None:
            raise refusal("restoring a checkpoint in mid-run", "use fit(ckpt_path=...)")
        else:
            for optimizer, state in zip(self.optimizers, checkpoint[OPTIMIZER_STATES], strict=True):
                load_groups(optimizer, state["param_groups"])
        _checkpoints.restore_generators(checkpoint, self.global_rank, self.root_device)

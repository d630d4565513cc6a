"""deepspeed.initialize, and the engine whose steps the script takes."""

from __future__ import annotations

import dataclasses
import types
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, DistributedSampler

from paramd._engine import comm
from paramd._engine.base import DeepSpeedEngine
from paramd._frameworks.managed_job import ManagedJob
from paramd._frameworks.model_calls import Recorder
from paramd._frameworks.options import job_options
from paramd._frameworks.scaling import scaler_of
from paramd._model.weights import weight_of
from paramd._native import Error
from paramd.deepspeed._config import Config
from paramd.deepspeed._settings import MICRO_BATCH, Given, Settings
from paramd.deepspeed._source import name_of, read

_REMEDY = "have the script call load_checkpoint on a folder that save_checkpoint wrote"
_LOADER_WORKERS = 2  # As in DeepSpeed.

_trained: weakref.WeakSet[LoopEngine] = weakref.WeakSet()


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int | None = None,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
) -> tuple[LoopEngine, Any, Any, Any]:
    """Returns the engine, the optimizer, the loader and the scheduler. The script's own optimizer
    and scheduler win over the config's, and without any optimizer the engine only infers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    _check_only_data_parallel(model, mpu, mesh_param)
    comm.init_distributed(dist_init_required=dist_init_required)
    source = _source_of(args, config_params if config is None else config)
    written = read(source)
    checked = Config.read(written, name_of(source))
    if comm.get_rank() == 0:
        checked.log()
    trains = optimizer is not None or "optimizer.type" in checked.values
    has_batch = any(written.get(key, "auto") != "auto" for key in ("train_batch_size", MICRO_BATCH))
    given = Given(world_size=comm.get_world_size(), micro_batch=None if trains or has_batch else 1)
    settings = checked.resolve(given)

    if trains and not isinstance(optimizer, Optimizer):
        parameters = list(model.parameters() if model_parameters is None else model_parameters)
        optimizer = (optimizer or settings.optimizer)(parameters)
    if callable(lr_scheduler):
        lr_scheduler = lr_scheduler(optimizer)
    elif lr_scheduler is None and trains and settings.has_scheduler:
        lr_scheduler = settings.scheduler(optimizer)
    engine = LoopEngine(model, written, checked.values, settings, optimizer, lr_scheduler)
    engine.collate_fn = collate_fn
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    return engine, optimizer, engine.training_dataloader, lr_scheduler


def engine_of(parameter: Tensor) -> LoopEngine | None:
    """Returns the engine that trains the parameter's model, if the script has made one."""
    if (weight := weight_of(parameter)) is not None:
        for engine in _trained:
            if (managed := ManagedJob.of(engine.module)) and managed.job._weights is weight.weights:
                return engine
    return None


def _check_only_data_parallel(model: nn.Module, mpu: Any, mesh_param: Any) -> None:
    is_pipeline = any(each.__name__ == "PipelineModule" for each in type(model).mro())
    splits_model = mpu is not None and mpu.get_data_parallel_world_size() < comm.get_world_size()
    if is_pipeline or splits_model or (mesh_param and mesh_param[1] > 1):
        raise Error(
            "paramd has no pipeline, tensor or sequence parallelism. Give deepspeed.initialize an "
            "ordinary model, whose state the shards hold, or use DeepSpeed's own launcher"
        )


def _source_of(args: Any, config: Any) -> Any:
    in_args = getattr(args, "deepspeed_config", None) or getattr(args, "deepscale_config", None)
    if (in_args is None) == (config is None):
        raise ValueError("give deepspeed.initialize either config= or --deepspeed_config")
    return config if in_args is None else in_args


class LoopEngine(DeepSpeedEngine):
    def __init__(
        self,
        module: nn.Module,
        config: dict[str, Any],
        values: Mapping[str, Any],
        settings: Settings,
        optimizer: Optimizer | None,
        lr_scheduler: Any,
    ) -> None:
        super().__init__(module)
        self.config, self.optimizer, self.lr_scheduler = config, optimizer, lr_scheduler
        self.collate_fn: Any = None
        self.training_dataloader: Any = None
        self.micro_steps = self.global_samples = 0
        # DeepSpeed's only prints the throughput.
        self.tput_timer = types.SimpleNamespace(update_epoch_count=lambda: None)
        self._values, self._settings = values, settings
        self._scaler = scaler_of(settings)
        self._boundary = None if values.get("managed_gradient_accumulation", True) else True
        self._is_stepping = self._was_applied = False
        self._begin_window()

        options = job_options(
            settings,
            {},
            rank=self.global_rank,
            world_size=self.world_size,
            device=comm.own_device(),
            dtype=settings.compute_dtype,
            timeout=None,
        )
        if optimizer is not None:
            self._go_on_in(ManagedJob.for_loop(module, optimizer, options))
            self._take_over(optimizer)
            _trained.add(self)
        elif not any(map(weight_of, module.parameters())):  # Or it is part of a trained model.
            ManagedJob.for_reading(module, options)

    def _go_on_in(self, managed: ManagedJob) -> None:
        managed.expected_step = managed.job.step
        managed.clip_at(self._settings.max_grad_norm)
        managed.open_step.forget()
        self._recorder = Recorder([self.module], managed.open_step, managed.job._layout.device)
        self._begin_window()
        self._show_scale()

    def _take_over(self, optimizer: Optimizer) -> None:
        def refuse_scaled_step(*_: object) -> None:
            if self._scaler is not None and not self._is_stepping:
                raise Error("the loss is scaled, so call the engine's step(), not the optimizer's")

        optimizer.register_step_pre_hook(refuse_scaled_step)
        for name in ("zero_grad", "offload_states", "reload_states"):
            vars(optimizer)[name] = getattr(self, name)

    def _show_scale(self, has_overflowed: bool = False) -> None:
        """Scripts read these from DeepSpeed's wrapper of the optimizer."""
        scale = 1.0 if self._scaler is None else self._scaler.get_scale()
        vars(self.optimizer).update(cur_scale=scale, loss_scale=scale, overflow=has_overflowed)

    def _begin_window(self) -> None:
        """A window is the micro-batches of one step."""
        self._sent: int | None = None  # A digest of the gradients after the last backward().
        self._is_scaled_by_script = False
        self._has_accumulated = False

    # A micro-batch

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.fp16_enabled() and self._values.get("fp16.auto_cast"):
            args = tree_map_only(Tensor, lambda x: x.half() if x.is_floating_point() else x, args)
        if (dtype := self._settings.autocast_dtype) is None:
            return super().forward(*args, **kwargs)
        with torch.autocast(self.device.type, dtype):
            return super().forward(*args, **kwargs)

    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        managed = self._managed_to_train()
        self._check_window(managed, is_mixed=self._has_direct_gradients())
        managed.job._gradients.items = None
        if len(_trained) > 1:
            managed.open_step.rule_out("the script trains several engines")
        elif retain_graph:
            managed.open_step.rule_out("backward() is given retain_graph")
        share = loss / self._settings.accumulation if scale_wrt_gas else loss
        with self._recorder.backward(loss):
            self._scaled(share).backward(retain_graph=retain_graph)
        self._sent = managed.job._gradients.digest
        managed.figures.add_loss(share)
        return share

    def scale(self, loss: Tensor) -> Tensor:
        self._is_scaled_by_script = True
        return self._scaled(loss)

    def _scaled(self, loss: Tensor) -> Tensor:
        return loss if self._scaler is None else self._scaler.scale(loss)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """From stage 2 on, DeepSpeed keeps what backward() has accumulated until the step."""
        is_pending = self._sent is not None and self._managed.has_gradients()
        if self._settings.stage < 2 or not (self._has_accumulated or is_pending):
            self._clear_gradients()

    def _clear_gradients(self) -> None:
        self.module.zero_grad()
        if self.optimizer is not None:
            type(self.optimizer).zero_grad(self.optimizer)
        self._begin_window()

    def _drop_open_step(self) -> None:
        self._clear_gradients()
        self.micro_steps -= self.micro_steps % self._settings.accumulation

    def _has_direct_gradients(self) -> bool:
        """Whether the script has called loss.backward(), and not the engine's."""
        return self._sent is None and self._managed.has_gradients()

    def _average_direct_gradients(self) -> None:
        """The engine's backward() divides the loss instead."""
        if self._has_direct_gradients():
            self._managed.job._gradients.items = self._settings.accumulation

    def _managed_to_train(self) -> ManagedJob:
        if self.optimizer is None:
            raise Error("the engine has no optimizer; give one to initialize, or in the config")
        return self._managed

    def _check_window(self, managed: ManagedJob, is_mixed: bool = False) -> None:
        if self._has_accumulated and self._settings.stage >= 2 and not managed.has_gradients():
            raise Error(
                "the module's gradients were cleared in mid-accumulation. DeepSpeed would have "
                "kept them, but the shards have not; call the engine's zero_grad(), or none"
            )
        is_mixed |= self._sent not in (None, managed.job._gradients.digest)
        if is_mixed and self._settings.accumulation > 1 and len(_trained) == 1:
            raise Error(
                "this step has gradients both from the engine's backward() and from elsewhere, "
                "and paramd cannot average them apart; use engine.backward(loss) throughout"
            )

    # A step

    def is_gradient_accumulation_boundary(self) -> bool:
        if self._boundary is not None:
            return self._boundary
        return (self.micro_steps + 1) % self._settings.accumulation == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._boundary = is_boundary

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        managed = self._managed_to_train()
        self._check_window(managed)
        self._average_direct_gradients()
        self._was_applied = False
        if self.is_gradient_accumulation_boundary():
            self._take_step(managed, lr_kwargs or {})
        else:
            self._has_accumulated = managed.has_gradients()
        self.micro_steps += 1

    def _take_step(self, managed: ManagedJob, lr_kwargs: Mapping[str, Any]) -> None:
        managed.check(_REMEDY)
        needs_scaling = self._scaler is not None and not self._is_scaled_by_script
        if needs_scaling and self._has_direct_gradients():
            raise Error("in float16, call engine.backward(loss) or engine.scale(loss).backward()")
        self._is_stepping = True
        try:
            outcome = managed.commit(self._scaler)
        finally:
            self._is_stepping = False
        self._was_applied = not managed.conclude(outcome, self._scaler)
        self._clear_gradients()
        self._show_scale(has_overflowed=not self._was_applied)
        self.global_samples += self.train_batch_size()
        if not self._was_applied:
            self.skipped_steps += 1
        elif self.lr_scheduler is not None:
            self.lr_scheduler.step(**lr_kwargs)

    def was_step_applied(self) -> bool:
        return self._was_applied

    # Batches

    def steps_per_print(self) -> int | None:
        return self.config.get("steps_per_print")

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        self._settings = dataclasses.replace(self._settings, micro_batch=micro_batch_size)

    def set_train_batch_size(self, train_batch_size: int) -> None:
        size = self._settings.micro_batch * self.world_size
        if train_batch_size <= 0 or train_batch_size % size:
            raise ValueError(f"the batch size must be a multiple of {size}, not {train_batch_size}")
        self._settings = dataclasses.replace(self._settings, accumulation=train_batch_size // size)

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Any = None,
        num_local_io_workers: int | None = None,
    ) -> DataLoader[Any]:
        if data_sampler is None:
            is_shuffled = route not in ("eval", "predict")
            data_sampler = DistributedSampler(
                dataset, self.world_size, self.global_rank, is_shuffled
            )
        loader = DataLoader(
            dataset,
            batch_size or self._settings.micro_batch,
            sampler=data_sampler,
            num_workers=_LOADER_WORKERS if num_local_io_workers is None else num_local_io_workers,
            collate_fn=collate_fn or self.collate_fn,
            pin_memory=pin_memory and self.device.type == "cuda",
            drop_last=self._values.get("dataloader_drop_last", False),
        )
        vars(loader)["data_sampler"] = data_sampler
        return loader

    def compile(self, backend: Any = "inductor", compile_kwargs: Any = None) -> None:
        self.module.compile(**{"backend": backend, **(compile_kwargs or {})})

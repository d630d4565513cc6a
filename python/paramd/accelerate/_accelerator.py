"""Accelerate's Accelerator, with the prepared models' weights and optimizers on the shards."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from accelerate import accelerator as plain_module
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import AcceleratorState
from accelerate.utils import DeepSpeedPlugin
from accelerate.utils.deepspeed import DeepSpeedSchedulerWrapper, DummyOptim, DummyScheduler
from torch import Tensor, nn
from torch.utils.data import DataLoader

from paramd._frameworks.clipping import clip_norm
from paramd._frameworks.managed_job import ManagedJob
from paramd._frameworks.model_calls import note_prepared
from paramd._frameworks.options import Options, job_options
from paramd._frameworks.scaling import scaler_of
from paramd._job import Job, job_of
from paramd._native import Error
from paramd.accelerate import _checkpoints, _deepspeed, _jobs, _state
from paramd.accelerate._engine import PreparedEngine
from paramd.accelerate._loop_optimizer import LoopOptimizer, unwrapped

PlainAccelerator: Any = plain_module.Accelerator
_Method = TypeVar("_Method", bound=Callable[..., Any])

# Each refused argument has its name for messages, and the variable that also asks for it.
_REFUSED_PLUGINS = {
    "fsdp_plugin": ("FSDP", "ACCELERATE_USE_FSDP"),
    "megatron_lm_plugin": ("Megatron-LM", "ACCELERATE_USE_MEGATRON_LM"),
    "parallelism_config": ("parallelism_config", "ACCELERATE_USE_PARALLELISM_CONFIG"),
    "torch_tp_plugin": ("tensor parallelism", ""),
}
_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16", None: "no"}

_is_left_plain = ContextVar("paramd_accelerator_is_left_plain", default=False)


@contextlib.contextmanager
def left_plain() -> Iterator[None]:
    """An Accelerator created inside acts as Accelerate's own, since the caller manages the job.

    It ignores $ACCELERATE_USE_DEEPSPEED; see `_deepspeed.config_in_environment`.
    """
    token = _is_left_plain.set(True)
    try:
        with _state.deepspeed_not_asked_for():
            yield
    finally:
        _is_left_plain.reset(token)


def _unless_plain(method: _Method) -> _Method:
    plain = getattr(PlainAccelerator, method.__name__)

    @functools.wraps(method)
    def choose(self: Accelerator, *args: Any, **kwargs: Any) -> Any:
        return (plain if self._is_plain else method)(self, *args, **kwargs)

    return cast(_Method, choose)


class Accelerator(PlainAccelerator):  # type: ignore[misc]
    """`accelerate.Accelerator` on the cluster at $PARAMD_ADDRESS. See docs/frameworks.md."""

    _shows_engine = False  # paramd-run sets it, since only there does unwrap_model know the engine.
    deepspeed_engine_wrapped: Any = None

    #: More arguments for `paramd.attach`, such as `cache_bytes`.
    attach_options: Mapping[str, Any] = {}

    @functools.wraps(PlainAccelerator.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._is_plain = _is_left_plain.get()
        if self._is_plain:
            super().__init__(*args, **kwargs)
            return
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        precision = given.get("mixed_precision") or os.environ.get(
            "ACCELERATE_MIXED_PRECISION", "no"
        )
        _check_supported(given, str(precision))
        new_plugins = _take_plugins(given)
        if new_plugins is not None or _state.shown_plugins() is not None:
            given["mixed_precision"] = "no"  # The config decides the precision.
            if AcceleratorState._shared_state:
                AcceleratorState._shared_state["_mixed_precision"] = "no"
        if _state.has_only_cpu_ranks():
            given["cpu"] = True
        with _state.deepspeed_not_asked_for():
            super().__init__(**given)
        if self.num_processes < _state.launched_ranks():
            raise Error(
                f"{_state.launched_ranks()} ranks were started, but Accelerate's state knows of "
                f"{self.num_processes}; without a GPU, create it with cpu=True"
            )
        self._is_preparing = False
        self._new_models: dict[nn.Module, Options] = {}
        self._made_of_dummies: dict[DummyOptim, LoopOptimizer] = {}
        if new_plugins is not None:
            _state.show_plugins(self.state, new_plugins)
            for each in new_plugins.values() if isinstance(new_plugins, dict) else [new_plugins]:
                _deepspeed.check(each, str(precision), is_logged=self.is_main_process)
        if self._plugin is not None:
            self._take_precision_from_config()

    def job_of(self, model: nn.Module) -> Job | None:
        """Returns the job that holds a prepared model. `load_state` may give it another job."""
        return job_of(model)

    @property
    def _plugin(self) -> Any:
        return _state.selected_plugin(self.state)

    def _take_precision_from_config(self) -> None:
        """As under DeepSpeed, the weights themselves are 16-bit. Autocast is only on request."""
        settings = _deepspeed.precision_settings(self._plugin)
        self.state._mixed_precision = _PRECISIONS[settings.autocast_dtype or settings.dtype]
        self.native_amp = settings.autocast_dtype is not None
        self.scaler = scaler_of(settings)

    # Preparing

    @_unless_plain
    def prepare(self, *args: Any, device_placement: list[bool] | None = None) -> Any:
        with self._attaching_afterwards():
            for_an_engine = (nn.Module, torch.optim.Optimizer, DummyOptim)
            if self._plugin is not None and any(isinstance(x, for_an_engine) for x in args):
                loaders = [x for x in args if isinstance(x, DataLoader)]
                _deepspeed.settle_batch(self, self._plugin, loaders)
            objects = [self.prepare_optimizer(x) if isinstance(x, DummyOptim) else x for x in args]
            result = super().prepare(*objects, device_placement=device_placement)
            prepared = [
                self.prepare_scheduler(x) if isinstance(x, DummyScheduler) else x
                for x in (result if len(args) > 1 else [result])
            ]
        return tuple(prepared) if len(args) > 1 else prepared[0]

    @_unless_plain
    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if isinstance(model, PreparedEngine):
            return model
        if self.verify_device_map(model):
            raise Error("paramd does not support a device_map with several devices; leave it out")
        is_placed = self.device_placement if device_placement is None else device_placement
        with self._attaching_afterwards():
            options = self._job_options(None if evaluation_mode else self._plugin)
            self._new_models[model] = options | ({} if is_placed else {"device": None})
            if self._plugin is not None and not evaluation_mode:
                _deepspeed.cast_inputs_if_asked(model, self._plugin)
            # In evaluation mode, Accelerate adds no DDP.
            prepared = super().prepare_model(model, device_placement=False, evaluation_mode=True)
            note_prepared(model, prepared)
        if not self._shows_engine or self._plugin is None or evaluation_mode:
            return prepared
        engine = PreparedEngine(prepared, self, self._plugin)
        self.deepspeed_engine_wrapped = self.deepspeed_engine_wrapped or types.SimpleNamespace(
            engine=engine, get_global_grad_norm=engine.get_global_grad_norm
        )
        return engine

    @_unless_plain
    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        with self._attaching_afterwards():
            known = [x for x in self._optimizers if x.optimizer is optimizer]
            if known or isinstance(optimizer, AcceleratedOptimizer):
                return super().prepare_optimizer(known[0] if known else optimizer)
            inner = _deepspeed.optimizer_for(optimizer, self._plugin, self.num_processes)
            prepared = LoopOptimizer(inner, self.scaler, self._plugin)
            if inner is not optimizer:
                self._made_of_dummies[optimizer] = prepared
            return super().prepare_optimizer(prepared)

    @_unless_plain
    def prepare_scheduler(self, scheduler: Any) -> Any:
        if not isinstance(scheduler, DummyScheduler):
            _deepspeed.check_own_scheduler(self._plugin)
            return super().prepare_scheduler(scheduler)
        inner = unwrapped(self._made_of_dummies.get(scheduler.optimizer, scheduler.optimizer))
        for optimizer in self._optimizers:
            if optimizer.optimizer is inner:
                return self._give_schedule(optimizer, scheduler)
        raise Error("prepare a DummyScheduler's optimizer before it, or in the same call")

    def _give_schedule(self, optimizer: LoopOptimizer, dummy: DummyScheduler | None) -> Any:
        optimizer.schedule = _deepspeed.scheduler_for(
            dummy, optimizer.optimizer, optimizer.plugin, self
        )
        self._schedulers.append(DeepSpeedSchedulerWrapper(optimizer.schedule, optimizer))
        return self._schedulers[-1]

    def _give_schedules_that_nobody_asked_for(self) -> None:
        """DeepSpeed follows a config's scheduler even without a DummyScheduler."""
        for optimizer in self._sharded_optimizers():
            if optimizer.schedule is None and _deepspeed.has_scheduler(optimizer.plugin):
                self._give_schedule(optimizer, None)

    @contextlib.contextmanager
    def _attaching_afterwards(self) -> Iterator[None]:
        """Attaches when the outermost call ends, so that a model meets an optimizer after it."""
        if self._is_preparing:
            yield
            return
        self._is_preparing = True
        try:
            yield
            self._attach_prepared()
        finally:
            self._is_preparing = False
            self._new_models.clear()

    def _attach_prepared(self) -> None:
        for optimizer in self._sharded_optimizers():
            optimizer.wait_again_for(self._new_models)
        waiting = [x for x in self._optimizers if isinstance(x, LoopOptimizer) and not x.managed]
        all_trained = []
        for optimizers, models in _jobs.teams_of(waiting, self._models):
            plugin = optimizers[0].plugin
            managed = _jobs.attach_trained(models, optimizers, self._job_options(plugin))
            settings = plugin and _deepspeed.settings_of(plugin, self.num_processes)
            for optimizer in optimizers:
                optimizer.begin_in(managed, models, settings)
            all_trained += models
        for model, options in self._new_models.items():
            if model not in all_trained:
                _jobs.attach_untrained(model, options)

    def _job_options(self, plugin: Any) -> Options:
        settings = plugin and _deepspeed.settings_of(plugin, self.num_processes)
        timeout = self.init_handler and self.init_handler.timeout
        return job_options(
            settings,
            self.attach_options,
            rank=self.process_index,
            world_size=self.num_processes,
            device=self.device if self.device_placement else None,
            dtype=settings.dtype if settings else None,
            timeout=None if timeout is None else timeout.total_seconds(),
        )

    def _sharded_optimizers(self) -> list[LoopOptimizer]:
        return [x for x in self._optimizers if isinstance(x, LoopOptimizer) and x.is_sharded]

    # A step

    @_unless_plain
    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        self._give_schedules_that_nobody_asked_for()
        # With several optimizers, there is no telling which of them this pass is for.
        if len(optimizers := self._sharded_optimizers()) == 1:
            optimizers[0].check_steps_are_taken()
        with contextlib.ExitStack() as stack:
            for optimizer in optimizers:
                optimizer.note_backward()
                assert optimizer.managed is not None and optimizer.recorder is not None
                if len(optimizers) > 1:
                    optimizer.managed.open_step.rule_out("the loop has several optimizers")
                elif kwargs:
                    optimizer.managed.open_step.rule_out(f"backward() is given {', '.join(kwargs)}")
                stack.enter_context(optimizer.recorder.backward(loss))
                figures = optimizer.managed.figures
                figures.show_output_dir(self.project_dir)
                if len(optimizers) == 1:
                    figures.add_loss(loss.detach() / self.gradient_accumulation_steps)
            super().backward(loss, **kwargs)

    @_unless_plain
    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Any:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        given = set(map(id, listed))
        for optimizer in self._sharded_optimizers():
            if optimizer.plugin is not None and not given.isdisjoint(
                map(id, optimizer.parameters())
            ):
                return optimizer.norm_under_config(float(max_norm))
        self.unscale_gradients()
        return clip_norm(listed, float(max_norm), float(norm_type))

    @_unless_plain
    def unscale_gradients(self, optimizer: Any = None) -> None:
        asked = self._optimizers if optimizer is None else optimizer
        sharded = {unwrapped(each): each.managed for each in self._sharded_optimizers()}
        for each in asked if isinstance(asked, list | tuple) else [asked]:
            if (managed := sharded.get(unwrapped(each))) is not None:
                managed.unscale(self.scaler)
            else:
                super().unscale_gradients(each)

    @_unless_plain
    def join_uneven_inputs(self, *args: Any, **kwargs: Any) -> Any:
        if self.use_distributed:
            raise Error("paramd does not support join_uneven_inputs; keep even_batches=True")
        return super().join_uneven_inputs(*args, **kwargs)

    # Saving, loading and ending

    @_unless_plain
    def save_state(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        self._give_schedules_that_nobody_asked_for()
        plain = super().save_state
        return _checkpoints.save(self, output_dir, lambda into: plain(into, *args, **kwargs))

    @_unless_plain
    def load_state(self, input_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        self._give_schedules_that_nobody_asked_for()
        # The files are on their way to the shards, and would not fit on a GPU.
        plain, kwargs = super().load_state, kwargs | {"map_location": "cpu"}
        _checkpoints.load(self, input_dir, lambda folder: plain(folder, *args, **kwargs))

    @_unless_plain
    def save_model(self, *args: Any, **kwargs: Any) -> None:
        on_each_node = self.project_configuration.save_on_each_node
        # The other ranks would fetch a whole copy, and write nothing.
        if self.is_local_main_process if on_each_node else self.is_main_process:
            super().save_model(*args, **kwargs)

    @_unless_plain
    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """With a config, rank 0 gets a copy, which later steps leave alone, as under DeepSpeed."""
        model = model.module if isinstance(model, PreparedEngine) else model
        managed = ManagedJob.of(model)
        if self._plugin is not None and self.is_main_process and managed and managed.model is model:
            return managed.job.state_dict()
        return super().get_state_dict(model, unwrap)

    @_unless_plain
    def free_memory(self, *objects: Any) -> Any:
        self._made_of_dummies.clear()
        return super().free_memory(*objects)


def _check_supported(given: Mapping[str, Any], precision: str) -> None:
    for argument, (name, variable) in _REFUSED_PLUGINS.items():
        if given.get(argument) is not None or _state.is_on(variable):
            raise Error(f"paramd's Accelerator does not support {name}")
    if precision.lower() == "fp8":
        raise Error("paramd's Accelerator does not support fp8; use bf16")


def _take_plugins(given: dict[str, Any]) -> Any:
    """Removes the plugins from the arguments. Returns None if this Accelerator has no new ones."""
    named = [given.pop(name, None) for name in ("deepspeed_plugin", "deepspeed_plugins")]
    if None not in named:
        raise ValueError("pass either deepspeed_plugin or deepspeed_plugins, not both")
    plugins = named[0] or named[1]
    if plugins is None and _state.is_deepspeed_asked_for() and _state.shown_plugins() is None:
        return DeepSpeedPlugin()
    return plugins

"""The part of DeepSpeed's engine that does not depend on who takes the steps."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from paramd._engine import checkpoints, comm
from paramd._engine.generators import generators
from paramd._frameworks.managed_job import ManagedJob
from paramd._frameworks.scaling import Scaler
from paramd._native import Error
from paramd.deepspeed._settings import Settings

_Folder = str | os.PathLike[str]


class DeepSpeedEngine(nn.Module):
    """Has DeepSpeed's names and signatures. Any other attribute is the module's."""

    # A subclass gives these, as attributes or as properties.
    config: dict[str, Any]
    optimizer: Any
    lr_scheduler: Any
    _settings: Settings
    _scaler: Scaler | None

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.training = module.training
        self.global_rank, self.local_rank = comm.get_rank(), comm.get_local_rank()
        self.world_size = self.dp_world_size = comm.get_world_size()
        self.skipped_steps = 0
        self._steps_before_job = 0  # A checkpoint may bring its count without its optimizer.

    def __getattr__(self, name: str) -> Any:
        if (module := vars(self).get("_modules", {}).get("module")) is None:
            raise AttributeError(name)  # The engine is being built or copied.
        if name == "module":
            return module
        try:
            return getattr(module, name)
        except AttributeError:
            raise AttributeError(
                f"neither {type(module).__name__} nor paramd's stand-in for DeepSpeed's engine has "
                f"'{name}'. Remove its use, or run this script with DeepSpeed's own launcher"
            ) from None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        generators.before_forward(self.device)
        return self.module(*args, **kwargs)

    @property
    def _managed(self) -> ManagedJob:
        if (managed := ManagedJob.of(self.module)) is None:
            raise Error("the engine's model has left its job")
        return managed

    def _drop_open_step(self) -> None:
        """Comes before a checkpoint is loaded."""
        self.module.zero_grad()

    def _go_on_in(self, managed: ManagedJob) -> None:
        """Comes after a checkpoint was loaded, perhaps into a new job."""
        raise NotImplementedError

    # Settings

    @property
    def device(self) -> torch.device:
        return self._managed.job._layout.device

    @property
    def data_parallel_group(self) -> Any:
        return dist.group.WORLD

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._settings.micro_batch

    def gradient_accumulation_steps(self) -> int:
        return self._settings.accumulation

    def train_batch_size(self) -> int:
        return self._settings.micro_batch * self._settings.accumulation * self.world_size

    def gradient_clipping(self) -> float:
        return self._settings.max_grad_norm

    def zero_optimization_stage(self) -> int:
        return self._settings.stage

    def zero_optimization(self) -> bool:
        return self._settings.stage > 0

    def zero_optimization_partition_weights(self) -> bool:
        return self._settings.stage == 3

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return True

    def fp16_enabled(self) -> bool:
        return self._settings.dtype is torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._settings.dtype is torch.bfloat16

    # Progress

    @property
    def global_steps(self) -> int:
        return self._steps_before_job + self._managed.job.step

    @global_steps.setter
    def global_steps(self, count: int) -> None:
        self._steps_before_job = count - self._managed.job.step

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def get_global_grad_norm(self) -> Tensor | None:
        last = self._managed.job.last
        return None if last is None else torch.tensor(last.grad_norm, device=self.device)

    # Saving and loading

    def save_checkpoint(
        self,
        save_dir: _Folder,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Every rank must call it. Frozen weights are always saved, as links where possible."""
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        checkpoints.save(self, Path(save_dir), name, client_state or {}, save_latest)
        return True

    def load_checkpoint(
        self,
        load_dir: _Folder,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: None = None,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Every rank must call it. With its optimizer, a checkpoint must have every weight."""
        if custom_load_fn is not None:
            raise Error(
                "paramd does not support custom_load_fn; pass what "
                "get_fp32_state_dict_from_zero_checkpoint returns to module.load_state_dict"
            )
        wanted = checkpoints.Wanted(
            every_weight=load_module_strict,
            progress=not load_module_only and self.optimizer is not None,
            optimizer=load_optimizer_states,
            schedule=load_lr_scheduler_states,
        )
        return checkpoints.load(self, Path(load_dir), tag, wanted)

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """Rank 0 gets copies on the CPU, and the others get None."""
        if self.global_rank != 0:
            return None
        model, job = getattr(self.module, "_orig_mod", self.module), self._managed.job
        frozen = {
            name
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if exclude_frozen_parameters and not parameter.requires_grad
        }
        if frozen or job._layout.model is not model:  # These cases need only a part of the job.
            state = model.state_dict()
            return {k: _host_copy(v) for k, v in state.items() if k not in frozen}
        return job.state_dict()

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict

    def save_16bit_model(
        self,
        save_dir: _Folder,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        if (state := self._consolidated_16bit_state_dict(exclude_frozen_parameters)) is not None:
            Path(save_dir).mkdir(parents=True, exist_ok=True)
            torch.save(state, Path(save_dir, save_filename))
        return True

    save_fp16_model = save_16bit_model

    # These hold already: no rank has partitions or optimizer state, and backward never waits.

    def empty_partition_cache(self) -> None: ...

    def offload_states(self, *args: object, **kwargs: object) -> None: ...

    def reload_states(self, *args: object, **kwargs: object) -> None: ...

    def destroy(self) -> None: ...

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        yield


class FrameworksEngine(DeepSpeedEngine):
    """The engine that a script reaches through a framework, which takes the steps itself.

    The framework's own code knows only the module, so the state dict has the module's keys.
    """

    def __init__(self, module: nn.Module, accelerator: Any) -> None:
        super().__init__(module)
        self._accelerator = accelerator

    @property
    def _scaler(self) -> Any:  # type: ignore[override]
        return self._accelerator.scaler

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_modules(*args, **kwargs)

    def __getitem__(self, key: object) -> Any:
        return self.module[key]  # type: ignore[index]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _itself, (self.module,)  # A copy has no job, and so is no engine.

    def step(self, lr_kwargs: object = None) -> None:
        raise Error(
            "under paramd, this engine's steps are its framework's; call step() on the optimizer "
            "that prepare() returned, or make the engine with deepspeed.initialize"
        )


def _itself(module: nn.Module) -> nn.Module:
    return module


def _host_copy(value: object) -> object:
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value

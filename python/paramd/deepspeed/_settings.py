"""Joins a config with what the training framework says."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT

from paramd._native import Error
from paramd.deepspeed import _optimizers, _schedulers
from paramd.deepspeed._keys import OPTIMIZER_DEVICE, RULES, WEIGHTS_DEVICE, Choice, Honoured
from paramd.deepspeed._review import AUTO
from paramd.deepspeed._scaler import LossScaler

_logger = logging.getLogger("paramd")

MICRO_BATCH = "train_micro_batch_size_per_gpu"
ACCUMULATION = "gradient_accumulation_steps"
_DEFAULT_CLIPPING = 1.0
# DeepSpeed leaves float16 autocast to torch's GradScaler, which has these settings.
_AUTOCAST_SCALING = {"loss_scale_window": 2000, "hysteresis": 1}


@dataclass(frozen=True, kw_only=True)
class Given:
    """The framework's settings. None leaves a setting open; `max_grad_norm=0` forbids clipping."""

    micro_batch: int | None = None
    accumulation: int | None = None
    world_size: int | None = None
    max_grad_norm: float | None = None
    lr: float | None = None
    betas: tuple[float, float] | None = None
    eps: float | None = None
    weight_decay: float | None = None
    total_steps: int | None = None
    warmup_steps: int | None = None
    fp16: bool | None = None
    bf16: bool | None = None
    names: Mapping[str, str] = field(default_factory=dict)  # What messages call these fields.


@dataclass(frozen=True)
class _Component:
    """The optimizer or the scheduler that a config asks for."""

    type: str
    parameters: dict[str, Any]
    unfilled: list[str]  # An error message for each "auto" that the framework leaves open.
    warnings: list[str]


@dataclass(frozen=True, kw_only=True)
class Settings:
    stage: int
    micro_batch: int
    accumulation: int
    max_grad_norm: float  # 0 for no clipping.
    dtype: torch.dtype | None  # None if neither fp16 nor bf16 is on.
    autocast_dtype: torch.dtype | None
    offload_weights: bool
    offload_optimizer: bool
    log_timing: bool
    _optimizer: _Component | None
    _scheduler: _Component | None
    _scaling: dict[str, Any] | None

    @property
    def compute_dtype(self) -> torch.dtype | None:
        """What the weights are converted to. Under autocast alone they stay as they are."""
        return self.dtype or (torch.float32 if self.autocast_dtype is None else None)

    @property
    def has_optimizer(self) -> bool:
        return self._optimizer is not None

    @property
    def has_scheduler(self) -> bool:
        return self._scheduler is not None

    def optimizer(self, params: ParamsT) -> Optimizer:
        """A group's own settings override the config's."""
        component = _ready(self._optimizer, "optimizer")
        return _optimizers.build(component.type, params, component.parameters)

    def scheduler(self, optimizer: Optimizer) -> _schedulers.Scheduler:
        """Sets the first update's rates at once. Step it after each update that is applied."""
        component = _ready(self._scheduler, "scheduler")
        return _schedulers.TYPES[component.type](optimizer, **component.parameters)

    def loss_scaler(self) -> LossScaler | None:
        """Returns a new scaler if anything computes in float16, even if only under autocast."""
        return None if self._scaling is None else LossScaler(**self._scaling)


def _ready(component: _Component | None, block: str) -> _Component:
    if component is None:
        raise Error(f"the DeepSpeed config has no {block}")
    if component.unfilled:
        raise Error("\n".join(component.unfilled))
    for warning in component.warnings:
        _logger.warning("%s", warning)
    return component


class Resolver:
    """Compares a config's values with the framework's, and collects every conflict."""

    def __init__(self, name: str, values: Mapping[str, Any], given: Given) -> None:
        self._name = name
        self._values = values
        self._given = given
        self._conflicts: list[str] = []

    def settings(self) -> Settings:
        micro_batch, accumulation = self._batch()
        clipping = self._agree("gradient_clipping", "max_grad_norm")
        dtype = self._dtype()
        autocast_dtype = None
        if self._values.get("torch_autocast.enabled"):
            autocast_dtype = getattr(torch, self._values["torch_autocast.dtype"])
        scaling = None
        if dtype == torch.float16:
            scaling = self._under("fp16.")
            scaling.pop("enabled", None)
            scaling.pop("auto_cast", None)
        elif autocast_dtype == torch.float16:
            scaling = dict(_AUTOCAST_SCALING)
        optimizer, scheduler = self._component("optimizer"), self._component("scheduler")
        if self._conflicts:
            heading = f'{self._name} does not fit the run; "auto" takes the trainer\'s value:'
            raise Error("\n  ".join([heading, *self._conflicts]))
        return Settings(
            stage=int(self._values.get("zero_optimization.stage", 0)),
            micro_batch=micro_batch,
            accumulation=accumulation,
            max_grad_norm=_DEFAULT_CLIPPING if clipping is None else float(clipping),
            dtype=dtype,
            autocast_dtype=autocast_dtype,
            offload_weights=self._values.get(WEIGHTS_DEVICE, "none") != "none",
            offload_optimizer=self._values.get(OPTIMIZER_DEVICE, "none") != "none",
            log_timing=bool(self._values.get("wall_clock_breakdown")),
            _optimizer=optimizer,
            _scheduler=scheduler,
            _scaling=scaling,
        )

    def _name_of(self, given_field: str) -> str:
        return self._given.names.get(given_field, given_field)

    def _given_value(self, given_field: str) -> Any:
        value = getattr(self._given, given_field)
        return tuple(value) if isinstance(value, list) else value

    def _under(self, prefix: str) -> dict[str, Any]:
        return {
            path.removeprefix(prefix): value
            for path, value in self._values.items()
            if path.startswith(prefix)
        }

    def _agree(self, path: str, given_field: str) -> Any:
        """Returns the config's value, else the framework's, else None. Notes any conflict."""
        written, theirs = self._values.get(path, AUTO), self._given_value(given_field)
        if written == AUTO:
            return theirs
        if theirs is not None and written != theirs:
            # Transformers writes no warm-up as 1.
            if given_field == "warmup_steps" and {written, theirs} == {0, 1}:
                return written
            self._conflicts.append(
                f"{path} is {written}, but {self._name_of(given_field)} is {theirs}"
            )
        return written

    def _batch(self) -> tuple[int, int]:
        """Returns the micro-batch's size and the accumulation. Notes any conflict."""
        micro_batch = self._agree(MICRO_BATCH, "micro_batch")
        accumulation = self._agree(ACCUMULATION, "accumulation")
        batch = self._values.get("train_batch_size", AUTO)
        if batch == AUTO:
            if micro_batch is None:
                self._conflicts.append(
                    f"nothing gives the batch size: set {MICRO_BATCH}, train_batch_size or "
                    + self._name_of("micro_batch")
                )
            return micro_batch, accumulation or 1
        ranks = self._given.world_size or 1
        if micro_batch is None:
            micro_batch = max(1, batch // (ranks * (accumulation or 1)))
        if accumulation is None:
            accumulation = max(1, batch // (ranks * micro_batch))
        # The framework's own factors come first, so that one round of fixes is enough.
        factors = {
            "micro_batch": self._given.micro_batch or micro_batch,
            "accumulation": self._given.accumulation or accumulation,
        }
        per_rank = factors["micro_batch"] * factors["accumulation"]
        if self._given.world_size is None:
            ranks = max(1, batch // per_rank)
        if batch != per_rank * ranks:
            factors["world_size"] = ranks
            product = " x ".join(f"{self._name_of(name)} {n}" for name, n in factors.items())
            self._conflicts.append(
                f"train_batch_size is {batch}, but {product} is {per_rank * ranks}"
            )
        return micro_batch, accumulation

    def _dtype(self) -> torch.dtype | None:
        earlier = len(self._conflicts)
        fp16, bf16 = self._agree("fp16.enabled", "fp16"), self._agree("bf16.enabled", "bf16")
        if fp16 and bf16 and len(self._conflicts) == earlier:
            sides = [
                f"{name}.enabled"
                if self._values.get(f"{name}.enabled") is True
                else self._name_of(name)
                for name in ("fp16", "bf16")
            ]
            self._conflicts.append(f"{sides[0]} and {sides[1]} are both on")
        name = "float16" if fp16 else "bfloat16" if bf16 else "float32"
        if (written := self._values.get("data_types.param_dtype", name)) != name:
            self._conflicts.append(
                f"data_types.param_dtype is {written}, but fp16 and bf16 select {name}"
            )
        return torch.float16 if fp16 else torch.bfloat16 if bf16 else None

    def _component(self, block: str) -> _Component | None:
        if (name := self._values.get(f"{block}.type")) is None:
            return None
        choice = RULES[block]
        assert isinstance(choice, Choice)
        written = self._under(f"{block}.params.")
        defaults = (
            _optimizers.defaults(name, written)
            if block == "optimizer"
            else _schedulers.TYPES[name].defaults
        )
        component = _Component(name, {**defaults, **written}, [], [])
        for key, rule in choice.types[name].items():
            if not (isinstance(rule, Honoured) and rule.auto):
                continue
            path, theirs = f"{block}.params.{key}", self._given_value(rule.auto)
            if key in written:
                component.parameters[key] = self._agree(path, rule.auto)
                if component.parameters[key] is None:
                    component.unfilled.append(
                        f'{self._name}: {path} is "auto", but {self._name_of(rule.auto)} is unset'
                    )
            elif defaults.get(key) is not None and theirs not in (None, defaults[key]):
                component.warnings.append(
                    f"{self._name} has no {path}, so it is {defaults[key]} as in DeepSpeed, though "
                    f'{self._name_of(rule.auto)} is {theirs}; write "auto" to use that'
                )
        return component

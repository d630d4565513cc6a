"""The optimizer classes that the shards' kernels stand in for, and how each names things.

The rest of the package knows only torch's names for settings and state.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from paramd import _upstream

if TYPE_CHECKING:
    from paramd._native import _Optimizer

States = Mapping[Tensor, Mapping[str, Any]]  # By parameter.

_OPTIONS_FOR_TRAINERS = ("amsgrad", "maximize", "dampening", "differentiable")


class Dialect:
    """Uses torch's names as they are. A subclass translates those of another library."""

    bypassed_methods: tuple[str, ...] = ("step",)  # The kernels run in their place.

    def __init__(self, optimizer: Any, kind: _Optimizer) -> None:
        self.optimizer = optimizer
        self.kind = kind

    def options(self, group: dict[str, Any]) -> Mapping[str, Any]:
        return group

    def states_to_torch(self, states: States) -> States:
        return states

    def state_from_torch(self, state: dict[str, Any], steps: int) -> dict[str, Any]:
        """Takes the moments of a parameter that has been updated `steps` times."""
        if self.kind in ("adam", "adagrad"):
            return {"step": torch.tensor(steps, dtype=torch.float32)} | state
        return state

    def complete(self, state_dict: dict[str, Any]) -> None:
        """Adds what the optimizer's own step would have left in its groups."""

    def notice(self) -> str | None:
        """Says how the shards differ from the optimizer, if a user should know."""
        return None

    def missing_option(self, group: dict[str, Any]) -> str | None:
        """Names an option of the group that the kernels lack."""
        return next((option for option in _OPTIONS_FOR_TRAINERS if group.get(option)), None)


class _CpuAdam(Dialect):
    """DeepSpeedCPUAdam has its kind of weight decay in an attribute, and not in its groups."""

    def options(self, group: dict[str, Any]) -> Mapping[str, Any]:
        return group | {"decoupled_weight_decay": self.optimizer.adam_w_mode}

    def missing_option(self, group: dict[str, Any]) -> str | None:
        has_correction = group["bias_correction"]
        return super().missing_option(group) if has_correction else "bias_correction=False"

    def state_from_torch(self, state: dict[str, Any], steps: int) -> dict[str, Any]:
        return {"step": steps} | state


class _FusedAdam(_CpuAdam):
    """One count of steps serves a group. DeepSpeed keeps it with the last parameter."""

    def states_to_torch(self, states: States) -> States:
        result: dict[Tensor, Mapping[str, Any]] = {}
        for group in self.optimizer.param_groups:
            own = {each: states[each] for each in group["params"] if states.get(each)}
            steps = max(int(each.get("step", 0)) for each in (group, *own.values()))
            result |= {each: {**state, "step": steps} for each, state in own.items()}
        return result


class _ApexAdam(_FusedAdam):
    """apex keeps a group's count of steps in the group itself."""

    def complete(self, state_dict: dict[str, Any]) -> None:
        state = state_dict["state"]
        for group in state_dict["param_groups"]:
            if steps := [state[key]["step"] for key in group["params"] if key in state]:
                group["step"] = max(steps)


class _BitsAndBytes(Dialect):
    """bitsandbytes' Adam decays weights as AdamW does. The shards neither page nor quantise."""

    bypassed_methods = ("step", "init_state", "update_step", "get_config")
    _NAMES = (("exp_avg", "1"), ("exp_avg_sq", "2"))
    _BLOCK_SIZE = 256
    _STORAGE_OPTIONS = frozenset(("optim_bits", "min_8bit_size", "block_wise"))

    def options(self, group: dict[str, Any]) -> Mapping[str, Any]:
        return group | {"decoupled_weight_decay": True}

    def missing_option(self, group: dict[str, Any]) -> str | None:
        if self.optimizer.optimizer_name != self.kind:
            return str(self.optimizer.optimizer_name)
        for option, default in (("max_unorm", 0), ("skip_zeros", 0), ("percentile_clipping", 100)):
            if getattr(self.optimizer.args, option, default) != default:
                return option
        manager = self.optimizer.mng
        overrides = manager.pid2config | {
            id(getattr(module, name)): config
            for module, name, config in manager.module_weight_config_triple
        }
        for parameter in group["params"] if overrides else ():
            if others := overrides.get(id(parameter), {}).keys() - self._STORAGE_OPTIONS:
                return f"an override of {min(others)}"
        return super().missing_option(group)

    def states_to_torch(self, states: States) -> States:
        return {each: self._dequantised(state) for each, state in states.items() if state}

    def _dequantised(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        state = {**state, **state.get("__bnb_optimizer_quant_state__", {})}
        for name, number in self._NAMES:
            moment = state.get(f"state{number}")
            if moment is not None and moment.dtype is torch.uint8:
                moment = sys.modules["bitsandbytes.functional"].dequantize_blockwise(
                    moment,
                    absmax=state[f"absmax{number}"],
                    code=state[f"qmap{number}"],
                    blocksize=self._BLOCK_SIZE,
                )
            state[name] = moment
        return state

    def state_from_torch(self, state: dict[str, Any], steps: int) -> dict[str, Any]:
        moments = {f"state{number}": state[name] for name, number in self._NAMES if name in state}
        return {"step": steps} | moments

    def notice(self) -> str | None:
        if self.optimizer.args.optim_bits != 8:
            return None
        return "the shards keep an 8-bit optimizer's state in float32"


_CLASSES: dict[str, tuple[type[Dialect], _Optimizer]] = {
    "torch.optim:Adam": (Dialect, "adam"),
    "torch.optim:Adagrad": (Dialect, "adagrad"),
    "torch.optim:SGD": (Dialect, "sgd"),
    "paramd.optim:Lion": (Dialect, "lion"),
    "bitsandbytes.optim.optimizer:Optimizer2State": (_BitsAndBytes, "adam"),
    "bitsandbytes.optim.optimizer:Optimizer1State": (_BitsAndBytes, "lion"),
    "deepspeed.ops.adam:FusedAdam": (_FusedAdam, "adam"),
    "deepspeed.ops.adam:DeepSpeedCPUAdam": (_CpuAdam, "adam"),
    "apex.optimizers:FusedAdam": (_ApexAdam, "adam"),
}


def dialect_of(optimizer: Optimizer) -> Dialect | None:
    """Returns None unless the shards' kernels do what the optimizer's step would."""
    groups = optimizer.param_groups
    for owner, (make, kind) in _CLASSES.items():
        if (base := _upstream.find(owner)) is None or not isinstance(optimizer, base):
            continue
        if any(is_replaced(optimizer, base, method) for method in make.bypassed_methods):
            return None
        has_momentum = kind == "sgd" and any(group["momentum"] for group in groups)
        dialect = make(optimizer, "sgd_momentum" if has_momentum else kind)
        return None if any(map(dialect.missing_option, groups)) else dialect
    return None


def is_replaced(optimizer: Optimizer, base: type, method: str) -> bool:
    own = vars(optimizer).get(method)
    if own is not None and not hasattr(own, "_wrapped_by_lr_sched"):
        return True
    actual, known = (inspect.unwrap(getattr(each, method)) for each in (type(optimizer), base))
    return actual is not known

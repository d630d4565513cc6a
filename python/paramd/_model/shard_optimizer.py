"""An optimizer whose step the shards' kernels take. This translates its settings and state."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from paramd import _native
from paramd._model.dialects import Dialect, States
from paramd._model.layout import Entry, Layout, for_upload
from paramd._model.optimizer import AttachedOptimizer
from paramd._native import Error

if TYPE_CHECKING:
    from paramd._native import _Optimizer, _Part, _TensorData

MOMENTS: dict[_Optimizer, dict[str, _Part]] = {
    "by_trainers": {},
    "sgd": {},
    "sgd_momentum": {"momentum_buffer": "first_moment"},
    "adam": {"exp_avg": "first_moment", "exp_avg_sq": "second_moment"},
    "lion": {"exp_avg": "first_moment"},
    "adagrad": {"sum": "first_moment"},
}


class ShardOptimizer(AttachedOptimizer):
    def __init__(self, dialect: Dialect, layout: Layout) -> None:
        super().__init__(dialect.optimizer, layout)
        self.dialect = dialect
        self.kind = dialect.kind

    def settings(self, number: int, group: dict[str, Any]) -> _native.Group:
        if (option := self.dialect.missing_option(group)) is not None:
            raise Error(
                f"group {number} of {type(self.optimizer).__name__} now has {option}, but its job "
                "was created without; set that before paramd.attach"
            )
        return self._translate(number, self.dialect.options(group))

    def uploads(self) -> tuple[list[_TensorData], dict[int, int]]:
        return self._uploads_of(self.optimizer.state)

    def _uploads_of(self, state: States) -> tuple[list[_TensorData], dict[int, int]]:
        moments: list[_TensorData] = []
        steps = dict.fromkeys(self.entries(), 0)
        state = self.dialect.states_to_torch(state)
        for index, entry in self.entries().items():
            if not (saved := state.get(entry.parameter)):
                continue
            if self.kind.startswith("sgd") and saved.get("momentum_buffer") is None:
                continue
            for key, part in MOMENTS[self.kind].items():
                if getattr(saved.get(key), "shape", None) != entry.parameter.shape:
                    raise Error(
                        f"the optimizer state of '{entry.name}' needs a tensor '{key}' of shape "
                        f"{tuple(entry.parameter.shape)}"
                    )
                if saved[key].is_meta:
                    moments.append((index, part, self._in_place_of_meta(entry, saved)))
                else:
                    moments.append((index, part, for_upload(saved[key], torch.float32)))
            steps[index] = int(saved.get("step", 1))
        return moments, steps

    def _in_place_of_meta(self, entry: Entry, saved: Mapping[str, Any]) -> Tensor:
        """Returns Adagrad's initial state, which it made on the meta device, using no memory."""
        if self.kind != "adagrad" or int(saved["step"]) != 0:
            raise Error(
                f"the optimizer state of '{entry.name}' is on the meta device, and has no values; "
                "load it after paramd.attach"
            )
        initial = self.optimizer.defaults["initial_accumulator_value"]
        return torch.tensor(float(initial), device="cpu").expand(entry.parameter.shape)

    def _translate(self, index: int, group: Mapping[str, Any]) -> _native.Group:
        settings = _native.Group()
        settings.lr = float(group["lr"])
        settings.weight_decay = float(group["weight_decay"])
        if self.kind == "adam":
            settings.beta1, settings.beta2 = map(float, group["betas"])
            settings.eps = float(group["eps"])
            settings.decoupled_decay = bool(group["decoupled_weight_decay"])
        elif self.kind == "lion":
            settings.beta1, settings.beta2 = map(float, group["betas"])
        elif self.kind == "adagrad":
            settings.eps, settings.lr_decay = float(group["eps"]), float(group["lr_decay"])
        elif group["momentum"] != 0:
            if self.kind == "sgd":
                raise Error(
                    f"group {index} has momentum, but the job was created without momentum "
                    "buffers; set the momentum, or build its scheduler, before paramd.attach"
                )
            settings.momentum = float(group["momentum"])
            settings.nesterov = bool(group["nesterov"])
        return settings

    def _state_dict(self) -> Any:
        result = super()._state_dict()
        self.dialect.complete(result)
        return result

    def _with_state(self, use: Callable[[], Any]) -> Any:
        self.optimizer.state = self.gradients.weights.while_held(self._read_state)
        try:
            return use()
        finally:
            self.optimizer.state = self._remote_state

    def _read_state(self) -> defaultdict[Tensor, Any]:
        native, state = self.gradients.weights.native, defaultdict[Tensor, Any](dict)
        assert self._layout.groups is not None
        groups, steps = self._layout.groups.param_groups, native.read_state().tensor_steps
        into: list[_TensorData] = []
        for index, entry in self.entries().items():
            # Adagrad alone has its state from the start.
            if entry.group is None or (steps[index] == 0 and self.kind != "adagrad"):
                continue
            if self.kind.startswith("sgd") and groups[entry.group]["momentum"] == 0:
                continue
            moments = {}
            for key, part in MOMENTS[self.kind].items():
                moments[key] = torch.empty(entry.parameter.shape, dtype=torch.float32, device="cpu")
                into.append((index, part, moments[key]))
            state[entry.parameter] = self.dialect.state_from_torch(moments, steps[index])
        native.read(into)
        return state

    def _load_state_dict(self, state_dict: dict[str, Any]) -> None:
        optimizer = self.optimizer
        groups = optimizer.param_groups
        try:
            # Torch would round the moments to each parameter's dtype, so it gets only the groups.
            type(optimizer).load_state_dict(optimizer, {**state_dict, "state": {}})
            for number, group in enumerate(optimizer.param_groups):
                self.settings(number, group)
            state = {
                parameter: state_dict["state"].get(key, {})
                for group, saved in zip(groups, state_dict["param_groups"], strict=True)
                for parameter, key in zip(group["params"], saved["params"], strict=True)
            }
            self._train_all_of(state)
            moments, steps = self._uploads_of(state)
            loaded = {index for index, _, _ in moments}
            moments += [
                (index, part, torch.zeros(entry.parameter.shape, dtype=torch.float32, device="cpu"))
                for index, entry in self.entries().items()
                if index not in loaded
                for part in MOMENTS[self.kind].values()
            ]
            others = self.gradients.weights.native.read_state().tensor_steps
            counts = [steps.get(index, count) for index, count in enumerate(others)]
            self._write(_native.Contents(moments, {}, counts))
        except BaseException:
            optimizer.param_groups = groups
            raise
        finally:
            optimizer.state = self._remote_state

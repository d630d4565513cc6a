"""Translates a torch optimizer's settings and state, and hands its step to the shards."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from types import MethodType
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim import Optimizer

from paramd import _native
from paramd._model.dialects import States, dialect_of
from paramd._model.holding import while_held
from paramd._model.layout import Entry, Layout, for_upload
from paramd._native import Error

if TYPE_CHECKING:
    from paramd._native import _Optimizer, _Part, _TensorData

_REFUSED_OPTIONS = ("amsgrad", "maximize", "dampening", "differentiable")
MOMENTS: dict[_Optimizer, dict[str, _Part]] = {
    "sgd": {},
    "sgd_momentum": {"momentum_buffer": "first_moment"},
    "adam": {"exp_avg": "first_moment", "exp_avg_sq": "second_moment"},
    "lion": {"exp_avg": "first_moment"},
    "adagrad": {"sum": "first_moment"},
}


class OptimizerAdapter:
    """Creating it checks the optimizer, and changes nothing."""

    def __init__(self, optimizer: Optimizer, layout: Layout) -> None:
        self.optimizer = optimizer
        self.dialect = dialect_of(optimizer)
        self.kind = self.dialect.kind
        self._entries = layout.entries
        self._members = self._current_members()
        members = {each for ids in self._members for each in ids}
        self._frozen = [
            (name, parameter)
            for name, parameter in layout.model.named_parameters()
            if not parameter.requires_grad and id(parameter) in members
        ]
        self._no_state = _StateIsRemote()
        self.settings()

    def settings(self) -> list[_native.Group]:
        groups = map(self.dialect.options, self.optimizer.param_groups)
        return [self._translate(index, group) for index, group in enumerate(groups)]

    def check_unchanged(self) -> None:
        if self._current_members() != self._members:
            raise _regrouping_error()
        if self.optimizer.state is not self._no_state:
            _StateIsRemote.refuse()
        for name, parameter in self._frozen:
            if parameter.grad is not None:
                raise Error(
                    f"parameter '{name}' has a gradient, but it was frozen when the job was "
                    "created. Attach with requires_grad=True on all that will ever be trained; "
                    "you may switch it off and on afterwards"
                )

    def uploads(self, state: States) -> tuple[list[_TensorData], list[int]]:
        """Returns the moments in `state`, and every tensor's step count."""
        moments: list[_TensorData] = []
        steps = [0] * len(self._entries)
        state = self.dialect.states_to_torch(state)
        for index, entry in enumerate(self._entries):
            if entry.group is None or not (saved := state.get(entry.parameter)):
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

    def take_over(
        self,
        native: _native.Job,
        step: Callable[[], None],
        write: Callable[[_native.Contents], None],
    ) -> None:
        """Overrides the methods of this one optimizer object."""
        optimizer: Any = self.optimizer
        plain: Any = type(optimizer)

        def step_with_closure(_: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
            optimizer._opt_called = True  # Schedulers warn without it.
            with torch.enable_grad():
                loss = None if closure is None else closure()
            step()
            return loss

        def state_dict() -> Any:
            optimizer.state = self._read_state(native)
            try:
                result = plain.state_dict(optimizer)
            finally:
                optimizer.state = self._no_state
            self.dialect.complete(result)
            return result

        def add_param_group(param_group: dict[str, Any]) -> NoReturn:
            raise _regrouping_error()

        hooked: Any = _disable_dynamo(Optimizer.profile_hook_step(step_with_closure))
        hooked._wrapped_by_lr_sched = True
        vars(optimizer).update(
            state=self._no_state,
            step=MethodType(hooked, optimizer),
            state_dict=state_dict,
            load_state_dict=lambda state_dict: self._load_state_dict(state_dict, write),
            add_param_group=add_param_group,
            __getstate__=lambda: (
                plain.__getstate__(optimizer) | {"state": self._read_state(native)}
            ),
            # GradScaler then leaves unscaling and skipping to step().
            _step_supports_amp_scaling=True,
        )

    def _current_members(self) -> list[set[int]]:
        return [set(map(id, group["params"])) for group in self.optimizer.param_groups]

    def _translate(self, index: int, group: Mapping[str, Any]) -> _native.Group:
        for option in _REFUSED_OPTIONS:
            if group.get(option):
                raise self.dialect.refuse(f"{option} (set in group {index})")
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

    def _read_state(self, native: _native.Job) -> dict[Tensor, dict[str, Tensor]]:
        state: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)

        def read() -> None:
            into: list[_TensorData] = []
            for index, steps in enumerate(native.read_state().tensor_steps):
                entry = self._entries[index]
                # Adagrad alone has its state from the start.
                if entry.group is None or (steps == 0 and self.kind != "adagrad"):
                    continue
                group = self.optimizer.param_groups[entry.group]
                if self.kind.startswith("sgd") and group["momentum"] == 0:
                    continue
                moments = {}
                for key, part in MOMENTS[self.kind].items():
                    shape = entry.parameter.shape
                    moments[key] = torch.empty(shape, dtype=torch.float32, device="cpu")
                    into.append((index, part, moments[key]))
                state[entry.parameter] = self.dialect.state_from_torch(moments, steps)
            native.read(into)

        while_held(native, read)
        return state

    def _load_state_dict(
        self, state_dict: dict[str, Any], write: Callable[[_native.Contents], None]
    ) -> None:
        optimizer = self.optimizer
        groups = optimizer.param_groups
        try:
            # Torch would round the moments to each parameter's dtype, so it gets only the groups.
            type(optimizer).load_state_dict(optimizer, {**state_dict, "state": {}})
            self.settings()
            state = {
                parameter: state_dict["state"].get(key, {})
                for group, saved in zip(groups, state_dict["param_groups"], strict=True)
                for parameter, key in zip(group["params"], saved["params"], strict=True)
            }
            moments, steps = self.uploads(state)
            loaded = {index for index, _, _ in moments}
            moments += [
                (index, part, torch.zeros(entry.parameter.shape, dtype=torch.float32, device="cpu"))
                for index, entry in enumerate(self._entries)
                if entry.group is not None and index not in loaded
                for part in MOMENTS[self.kind].values()
            ]
            write(_native.Contents(moments, {}, steps))
        except BaseException:
            optimizer.param_groups = groups
            raise
        finally:
            optimizer.state = self._no_state


class _StateIsRemote(defaultdict[Tensor, Any]):
    """An attached optimizer's `state`: empty, and it cannot be filled."""

    @staticmethod
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise Error(
            "the optimizer's state is on the paramd shards; read it with optimizer.state_dict(), "
            "and change it with optimizer.load_state_dict()"
        )

    __missing__ = __setitem__ = __delitem__ = clear = pop = setdefault = update = refuse


def is_attached(optimizer: Optimizer) -> bool:
    """Also True once the optimizer's job has been closed."""
    return isinstance(optimizer.state, _StateIsRemote)


def _regrouping_error() -> Error:
    return Error(
        "the optimizer's parameter groups are fixed once it is attached; call add_param_group "
        "before paramd.attach, and set requires_grad=False on what should not train yet"
    )

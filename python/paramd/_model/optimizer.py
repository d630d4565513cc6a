"""What attaching does to a torch optimizer, wherever its updates are computed."""

from __future__ import annotations

import abc
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from types import MethodType
from typing import TYPE_CHECKING, Any, NoReturn

from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from paramd import _native
from paramd._model.gradients import Gradients
from paramd._model.layout import Entry, Layout
from paramd._model.weights import weight_of
from paramd._native import Error

if TYPE_CHECKING:
    from paramd._native import _TensorData

Closure = Callable[[], Any]


class StateIsRemote(defaultdict[Any, Any]):
    """An attached optimizer's `state`: empty, and it cannot be filled."""

    @staticmethod
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise Error(
            "the optimizer's state is on the paramd shards; read it with optimizer.state_dict(), "
            "and change it with optimizer.load_state_dict()"
        )

    __missing__ = __setitem__ = __delitem__ = clear = pop = setdefault = update = refuse


class AttachedOptimizer(abc.ABC):
    """Creating it changes nothing. Tensors are known by their indices in the job."""

    # `take_over` sets these.
    gradients: Gradients
    _write: Callable[[_native.Contents], None]
    _grow: Callable[[Collection[Tensor]], None]  # It also trains the frozen ones that are given.

    def __init__(self, optimizer: Optimizer, layout: Layout) -> None:
        self.optimizer = optimizer
        self._layout = layout
        self._remote_state = StateIsRemote()

    def entries(self) -> dict[int, Entry]:
        """The tensors that it trains."""
        assert self._layout.groups is not None
        own = {n for n, (x, _) in enumerate(self._layout.groups.places()) if x is self.optimizer}
        return {n: entry for n, entry in enumerate(self._layout.entries) if entry.group in own}

    @abc.abstractmethod
    def settings(self, number: int, group: dict[str, Any]) -> _native.Group:
        """Translates the options of its group `number`."""

    @abc.abstractmethod
    def uploads(self) -> tuple[list[_TensorData], dict[int, int]]:
        """Returns the state that it has before attaching, and its tensors' counts of updates."""

    @abc.abstractmethod
    def _with_state(self, use: Callable[[], Any]) -> Any:
        """Calls `use` while the optimizer has a copy of its state."""

    @abc.abstractmethod
    def _load_state_dict(self, state_dict: dict[str, Any]) -> None: ...

    def _train_all_of(self, state: Mapping[Tensor, Any]) -> None:
        """Makes room for the state of a parameter that was trained once, and is frozen for now."""
        trained = {id(entry.parameter) for entry in self.entries().values()}
        # Adagrad gives frozen parameters a state too.
        used = [
            x for x, own in state.items() if own and own.get("step", 1) and id(x) not in trained
        ]
        if used:
            self._grow(used)

    def _state_dict(self) -> Any:
        return self._with_state(lambda: type(self.optimizer).state_dict(self.optimizer))

    def check_state_is_remote(self) -> None:
        if self.optimizer.state is not self._remote_state:
            StateIsRemote.refuse()

    def take_over(
        self,
        gradients: Gradients,
        step: Callable[[AttachedOptimizer, Closure | None], Any],
        write: Callable[[_native.Contents], None],
        grow: Callable[[Collection[Tensor]], None],
    ) -> None:
        """Overrides the methods of this one optimizer object."""
        self.gradients, self._write, self._grow = gradients, write, grow
        optimizer: Any = self.optimizer
        plain: Any = type(optimizer)

        def step_with_closure(_: Optimizer, closure: Closure | None = None) -> Any:
            optimizer._opt_called = True  # Schedulers warn without it.
            return step(self, closure)

        def add_param_group(param_group: Mapping[str, Any]) -> None:
            plain.add_param_group(optimizer, param_group)
            try:
                grow(())
            except Error:
                optimizer.param_groups.pop()
                raise

        def after_any_owed_step(use: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                gradients.weights.finish_any_owed_step()
                return use(*args, **kwargs)

            return call

        hooked: Any = _disable_dynamo(Optimizer.profile_hook_step(step_with_closure))
        hooked._wrapped_by_lr_sched = True
        vars(optimizer).update(
            state=self._remote_state,
            step=MethodType(hooked, optimizer),
            state_dict=after_any_owed_step(self._state_dict),
            load_state_dict=after_any_owed_step(self._load_state_dict),
            add_param_group=after_any_owed_step(add_param_group),
            __getstate__=lambda: self._with_state(lambda: plain.__getstate__(optimizer)),
            # GradScaler then leaves unscaling and skipping to step().
            _step_supports_amp_scaling=True,
        )


def is_attached(optimizer: Optimizer) -> bool:
    """Also True once the optimizer's job has been closed."""
    return isinstance(optimizer.state, StateIsRemote)


@functools.cache
def refuse_unattached_steps() -> None:
    """Such a step would only write to the weights. The job would take no step, and a crash would
    lose all of them."""

    @register_optimizer_step_pre_hook
    def check(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        # An attached optimizer whose state was replaced has a better error of its own.
        if is_attached(optimizer) or "__getstate__" in vars(optimizer):
            return
        for group in optimizer.param_groups:
            for each in group["params"]:
                if weight_of(each) and each.grad is not None:
                    if any(map(is_attached, wrapped_by(optimizer))):
                        return
                    raise Error(
                        f"parameter '{each._source.name}' is attached, but its optimizer is not. "
                        "Give paramd.attach each optimizer whose step() the loop calls, or pass "
                        "the optimizer to prepare()"
                    )


def wrapped_by(optimizer: Optimizer) -> list[Optimizer]:
    """Finds the optimizers that one steps in turn, as Lookahead or a pair with Muon does."""
    found: list[Optimizer] = []
    for value in vars(optimizer).values():
        inside = value.values() if isinstance(value, dict) else value
        for each in inside if isinstance(value, dict | list | tuple) else [value]:
            if isinstance(each, Optimizer) and each not in found:
                found += [each, *wrapped_by(each)]
    return found

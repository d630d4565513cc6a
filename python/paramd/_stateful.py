"""The trainer's own state, which commits with each step: schedulers, data loaders, scalers."""

from __future__ import annotations

import io
import logging
import pickle
import warnings
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from paramd import _native
from paramd._native import Error

_logger = logging.getLogger("paramd")


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state_dict: Any, /) -> Any: ...


class TrainerState:
    """State is saved inside optimizer.step(), before the loop steps its scheduler and updates its
    scaler. Loading therefore makes those two calls, as the loop would have."""

    def __init__(self, objects: Mapping[str, Stateful], optimizer: Optimizer | None) -> None:
        for name, value in objects.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise TypeError(f"stateful['{name}'] needs state_dict() and load_state_dict()")
            if isinstance(value, Optimizer):
                raise ValueError(f"stateful['{name}'] is an optimizer; the job keeps that state")
        self._objects = dict(objects)
        self._optimizer = optimizer
        self._schedulers = {
            name: value
            for name, value in objects.items()
            if isinstance(value, LRScheduler) and not isinstance(value, ReduceLROnPlateau)
        }
        # The loop's habits: after which kinds of step each scheduler has been seen to stand still.
        self._pauses: dict[str, set[str]] = {name: set() for name in self._schedulers}
        self._positions: dict[str, int] = {}  # Each scheduler's, at the last step.
        self._last_kind = "applied"
        self._initial = self.save()
        self._initial_rates = self.rates()

    def save(self) -> bytes:
        if not self._objects:
            return b""
        for name, position in self._positions.items():
            if self._schedulers[name].last_epoch == position:
                self._pauses[name].add(self._last_kind)
        states = {name: value.state_dict() for name, value in self._objects.items()}
        try:
            return _encode({"states": states, "pauses": self._pauses})
        except Error:
            for name, state in states.items():
                _encode(state, f"stateful['{name}']")
            raise

    def mark_committed(self, skipped: bool) -> None:
        self._positions = {name: value.last_epoch for name, value in self._schedulers.items()}
        self._last_kind = "skipped" if skipped else "applied"

    def load(self, state: _native.JobState, skipped: bool) -> None:
        """Puts the objects and the rates where they were when the loop began step `state.step`."""
        encoded = state.trainer_state if state.step > 0 else self._initial
        saved = _decode(encoded) if encoded and self._objects else {"states": {}, "pauses": {}}
        self._positions = {}
        for name, value in self._objects.items():
            if name in saved["states"]:
                own = saved["states"][name]
                if isinstance(value, GradScaler) and own and state.step > 0:
                    _update_scale(own, skipped)
                value.load_state_dict(own)
            elif name not in self._schedulers:
                _logger.warning("the job has no state for stateful['%s']; it is left as is", name)

        self.set_rates([group.lr for group in state.groups] or self._initial_rates)
        if state.step == 0:
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*`lr_scheduler.step\\(\\)`")
            self._advance_schedulers(saved["pauses"], state.step, skipped)

    def may_choose_data(self) -> bool:
        return not all(isinstance(x, LRScheduler | GradScaler) for x in self._objects.values())

    def rates(self) -> list[float]:
        groups = self._optimizer.param_groups if self._optimizer else []
        return [float(group["lr"]) for group in groups]

    def set_rates(self, rates: list[float]) -> None:
        if self._optimizer is None:
            return
        for group, rate in zip(self._optimizer.param_groups, rates, strict=True):
            if float(group["lr"]) == rate:
                continue
            # A scheduler built later must start from the rate that the user gave.
            group.setdefault("initial_lr", float(group["lr"]))
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def _advance_schedulers(self, pauses: dict[str, set[str]], step: int, skipped: bool) -> None:
        for name, scheduler in self._schedulers.items():
            self._pauses[name] = pauses.get(name, set())
            if name not in pauses:
                # The job has never seen this scheduler: replay it from the start.
                scheduler.load_state_dict(_decode(self._initial)["states"][name])
                self.set_rates(self._initial_rates)
                for _ in range(step - scheduler.last_epoch):
                    scheduler.step()
            elif not pauses[name] & ({"applied", "skipped"} if skipped else {"applied"}):
                scheduler.step()


def _encode(state: object, what: str = "the trainer state") -> bytes:
    """Also loads the result, so that a state which cannot come back fails now, not at a resume."""
    file = io.BytesIO()
    try:
        torch.save(state, file)
        _decode(file.getvalue())
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise Error(
            f"{what} cannot be loaded without running code; make its state_dict() return only "
            "tensors, numbers, strings, lists and dicts"
        ) from error
    return file.getvalue()


def _decode(encoded: bytes) -> Any:
    return torch.load(io.BytesIO(encoded), weights_only=True)


def _update_scale(state: dict[str, Any], overflowed: bool) -> None:
    """GradScaler.update(), on its state dict."""
    scale = torch.tensor(state["scale"], dtype=torch.float32)
    clean_steps = torch.tensor(state["_growth_tracker"], dtype=torch.int32)
    torch._amp_update_scale_(
        scale,
        clean_steps,
        torch.tensor(overflowed, dtype=torch.float32),
        state["growth_factor"],
        state["backoff_factor"],
        state["growth_interval"],
    )
    state.update(scale=scale.item(), _growth_tracker=clean_steps.item())

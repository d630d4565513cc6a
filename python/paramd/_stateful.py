"""The trainer's own state, which commits with each step: schedulers, loaders, scalers, RNGs."""

from __future__ import annotations

import copy
import gc
import io
import logging
import pickle
import struct
import warnings
from collections.abc import Mapping
from typing import Any, Protocol, TypeGuard

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, ReduceLROnPlateau

from paramd import _native, _randomness
from paramd._native import Error, StepOutcome

_logger = logging.getLogger("paramd")

# A state starts with this mark, the rank and the size of the generators' states. Those follow, and
# then the objects', as torch.save writes them. Snapshots keep it, so it is part of their format.
_MARK = b"pd01"
_HEADER = struct.Struct("<4sII")


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state_dict: Any, /) -> Any: ...


class TrainerState:
    """State is saved inside optimizer.step(), before the loop steps its scheduler and updates its
    scaler. Loading therefore makes those two calls, as the loop would have."""

    def __init__(
        self,
        objects: Mapping[str, Stateful],
        optimizer: Optimizer | None,
        rank: int,
        device: torch.device,
    ) -> None:
        for name, value in objects.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise TypeError(f"stateful['{name}'] needs state_dict() and load_state_dict()")
            if isinstance(value, Optimizer):
                raise ValueError(f"stateful['{name}'] is an optimizer; the job keeps that state")
        self._objects = dict(objects)
        self._optimizer = optimizer
        self._rank = rank
        self._device = device
        self._schedulers = {name: value for name, value in objects.items() if _is_schedule(value)}
        # The loop's habits: after which kinds of step each scheduler has been seen to stand still.
        self._pauses: dict[str, set[str]] = {name: set() for name in self._schedulers}
        self._positions: dict[str, int] = {}  # Each scheduler's, at the last step.
        self._last_kind = "applied"
        self._initial = self.save()
        self._initial_seed = torch.initial_seed()
        self._initial_rates = self.rates()
        # Some schedulers also cycle these.
        self._initial_momenta: list[dict[str, Any]] = [
            {key: copy.deepcopy(group[key]) for key in ("betas", "momentum") if key in group}
            for group in self._groups()
        ]
        # The step and the committed state that the objects are up to date with, if any.
        self._stands_at: tuple[int, bytes] | None = (0, b"")
        self._has_checked_slots = False

    def save(self, with_generators: bool = True) -> bytes:
        generators = _randomness.save(self._device) if with_generators else b""
        return _HEADER.pack(_MARK, self._rank, len(generators)) + generators + self._save_objects()

    def _save_objects(self) -> bytes:
        if not self._objects:
            return b""
        for name, position in self._positions.items():
            if _position_of(self._schedulers[name]) == position:
                self._pauses[name].add(self._last_kind)
        states = {name: value.state_dict() for name, value in self._objects.items()}
        try:
            return _encode({"states": states, "pauses": self._pauses})
        except Error:
            for name, state in states.items():
                _encode(state, f"stateful['{name}']")
            raise

    def mark_committed(self, outcome: StepOutcome, saved: bytes) -> None:
        self._stands_at = (outcome.step, saved)
        self._positions = self.scheduler_positions()
        self._last_kind = "skipped" if outcome.skipped else "applied"

    def mark_aborted(self) -> None:
        """A scaler forgets an unscale_() only in update(), which an aborted step never reaches."""
        for scaler in self._scalers():
            if scaler.is_enabled():
                scaler._per_optimizer_states.pop(id(self._optimizer), None)

    def begin_slot(self, step: int) -> None:
        if self._stands_at is not None and self._stands_at[0] != step:
            self._stands_at = None

    def warn_of_what_slots_miss(self) -> None:
        """The body of a slots() loop steps nothing, so these would go wrong without a sign."""
        if self._has_checked_slots:
            return
        self._has_checked_slots = True
        for name, value in self._objects.items():
            if hasattr(value, "step") and not isinstance(value, LRScheduler | GradScaler):
                _logger.warning("job.slots() does not step stateful['%s']: no LRScheduler", name)
        if not self._scalers() and any(map(_is_scaler_in_use, gc.get_objects())):
            _logger.warning(
                "a GradScaler is in use but not in stateful=, so job.slots() cannot undo its scale"
            )

    def scheduler_positions(self) -> dict[str, int]:
        return {name: _position_of(value) for name, value in self._schedulers.items()}

    def load(self, state: _native.JobState, last: StepOutcome | None) -> None:
        """Puts everything where it was when the loop began step `state.step`."""
        self._load(self._objects, state, last, with_rates=True, in_slots=False)
        self.rewind_generators(state)

    def follow(self, state: _native.JobState, last: StepOutcome | None, everything: bool) -> None:
        """For slots: the same for the schedulers and scalers, or for all objects. What the loop has
        changed since the last step stays, and so do rates that no scheduler sets."""
        if self._stands_at == (state.step, state.trainer_state):
            return
        objects = {name: x for name, x in self._objects.items() if everything or _follows_steps(x)}
        with_rates = everything or bool(self._schedulers)
        self._load(objects, state, last, with_rates=with_rates, in_slots=True)

    def follows_steps(self) -> bool:
        return any(map(_follows_steps, self._objects.values()))

    def loss_scale(self) -> float:
        return next((scaler.get_scale() for scaler in self._scalers()), 1.0)

    def _scalers(self) -> list[GradScaler]:
        return [value for value in self._objects.values() if isinstance(value, GradScaler)]

    def _groups(self) -> list[dict[str, Any]]:
        return self._optimizer.param_groups if self._optimizer else []

    def rewind_generators(self, state: _native.JobState) -> None:
        """A rank that is new to the job keeps its own, or it would repeat rank 0's dropout."""
        has_stepped = state.step > state.first_step
        if not has_stepped and torch.initial_seed() != self._initial_seed:
            torch.manual_seed(torch.initial_seed())  # The loop seeded after attaching.
            return
        rank, generators, _ = _split(state.trainer_state if has_stepped else self._initial)
        if generators and rank == self._rank and self._optimizer is not None:
            _randomness.load(generators, self._device)

    def _load(
        self,
        objects: Mapping[str, Stateful],
        state: _native.JobState,
        last: StepOutcome | None,
        with_rates: bool,
        in_slots: bool,
    ) -> None:
        self._stands_at = (state.step, state.trainer_state)
        skipped = last is not None and last.skipped
        has_stepped = state.step > state.first_step
        _, _, encoded = _split(state.trainer_state if has_stepped else self._initial)
        saved = _decode(encoded) if encoded and objects else {"states": {}, "pauses": {}}
        self._positions = {}
        for name, value in objects.items():
            if name in saved["states"]:
                own = saved["states"][name]
                if isinstance(value, GradScaler) and own and has_stepped:
                    update_scale(own, skipped)
                value.load_state_dict(own)
            elif name not in self._schedulers:
                _logger.warning("the job has no state for stateful['%s']; it is left as is", name)

        if with_rates:
            self.set_rates([group.lr for group in state.groups] or self._initial_rates)
        if not has_stepped:
            for group, momenta in zip(self._groups(), self._initial_momenta, strict=True):
                group.update(copy.deepcopy(momenta))
            if state.step > 0:
                self._start_schedulers_at(state.step)
            return
        # Slots step every scheduler, whatever a loop's habits were.
        pauses: dict[str, set[str]] = {
            name: set() if in_slots else kinds for name, kinds in saved["pauses"].items()
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*`lr_scheduler.step\\(\\)`")
            self._advance_schedulers(pauses, state.step, skipped)
        for name, value in objects.items():
            if isinstance(value, ReduceLROnPlateau) or "applied" in pauses.get(name, ()):
                _logger.warning(
                    "stateful['%s'] is as it was during step %d; if the loop stepped it after "
                    "that, as at an epoch's end, it must do so again",
                    name,
                    state.step,
                )

    def may_choose_data(self) -> bool:
        return not all(isinstance(x, LRScheduler | GradScaler) for x in self._objects.values())

    def rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._groups()]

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

    def _start_schedulers_at(self, step: int) -> None:
        """For a job made from a checkpoint. One that the script has loaded is left where it is."""
        fresh = []
        for scheduler in self._schedulers.values():
            if _position_of(scheduler) > 0:
                self.set_rates([float(rate) for rate in scheduler.get_last_lr()])
            else:
                fresh.append(scheduler)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*`lr_scheduler.step\\(\\)`")
            for _ in range(step if fresh else 0):
                for scheduler in fresh:
                    scheduler.step()

    def _advance_schedulers(self, pauses: dict[str, set[str]], step: int, skipped: bool) -> None:
        for name, scheduler in self._schedulers.items():
            self._pauses[name] = pauses.get(name, set())
            if name not in pauses:
                # The job has never seen this scheduler: replay it from the start.
                scheduler.load_state_dict(_decode(_split(self._initial)[2])["states"][name])
                self.set_rates(self._initial_rates)
                for _ in range(step - _position_of(scheduler)):
                    scheduler.step()
            elif not pauses[name] & ({"applied", "skipped"} if skipped else {"applied"}):
                scheduler.step()


def saved_objects(state: _native.JobState) -> dict[str, Any]:
    """The states of the `stateful` objects that committed with the job's last step."""
    _, _, encoded = _split(state.trainer_state)
    return dict(_decode(encoded)["states"]) if encoded else {}


def _is_schedule(value: Stateful) -> TypeGuard[LRScheduler]:
    """A scheduler whose rates depend on the step alone."""
    return isinstance(value, LRScheduler) and not isinstance(value, ReduceLROnPlateau)


def _position_of(scheduler: LRScheduler) -> int:
    """How often it has been stepped. A chain keeps no count of its own."""
    if isinstance(scheduler, ChainedScheduler):
        return _position_of(scheduler._schedulers[0])
    return scheduler.last_epoch


def _follows_steps(value: Stateful) -> bool:
    return _is_schedule(value) or isinstance(value, GradScaler)


def _is_scaler_in_use(value: Any) -> bool:
    # Unlike isinstance, this runs no code of a proxy's.
    return issubclass(type(value), GradScaler) and vars(value).get("_scale") is not None


def _split(state: bytes) -> tuple[int, bytes, bytes]:
    """The rank, the generators and the objects. A C++ trainer's state has none of them."""
    if not state.startswith(_MARK):
        return 0, b"", b""
    _, rank, size = _HEADER.unpack_from(state)
    return rank, state[_HEADER.size : _HEADER.size + size], state[_HEADER.size + size :]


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


def update_scale(state: dict[str, Any], overflowed: bool) -> None:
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

"""The trainer's own state, which commits with each step: schedulers, loaders, scalers, RNGs."""

from __future__ import annotations

import copy
import io
import logging
import math
import pickle
import struct
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paramd import _native
from paramd._model.groups import Groups
from paramd._native import Error, StepOutcome
from paramd._step import randomness
from paramd._step.extra_state import ExtraState
from paramd._step.own_schedulers import OwnSchedulers
from paramd._step.schedulers import (
    Schedulers,
    is_schedule,
    position_of,
    rates_of,
    set_rates,
    stepping_quietly,
)
from paramd._step.unlisted import unlisted_schedulers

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
        model: nn.Module,
        groups: Groups | None,
        rank: int,
        device: torch.device,
    ) -> None:
        for name, value in objects.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise TypeError(f"stateful['{name}'] needs state_dict() and load_state_dict()")
            if isinstance(value, Optimizer):
                raise ValueError(f"stateful['{name}'] is an optimizer; the job keeps that state")
        self._objects = dict(objects)
        values = list(objects.values())
        self._scalers = [each for each in values if isinstance(each, GradScaler)]
        self.follows_steps = any(map(_follows_steps, values))
        self.may_choose_data = not all(isinstance(x, LRScheduler | GradScaler) for x in values)
        self.extra = ExtraState(model, _encode)
        self._job_groups = groups
        self._rank = rank
        self._device = device
        self.schedulers = Schedulers(objects, groups)
        self._initial = self.save()
        self._own = OwnSchedulers(objects, groups)
        self._initial_seed = torch.initial_seed()
        # Some schedulers also cycle the momenta.
        self._initial_momenta: list[dict[str, Any]] = [
            {key: copy.deepcopy(group[key]) for key in ("betas", "momentum") if key in group}
            for group in self._groups()
        ]
        # The step and the encoded state that the objects were last loaded from or saved as.
        self._stands_at: tuple[int, bytes] | None = (0, b"")
        self._first_step = 0
        self._has_committed = False
        self._has_checked_slots = False
        # This is set from a load until the next step. It has the position that each scheduler
        # outside `stateful` had before the load, by its id. A missing one had never been stepped.
        self._unlisted_positions: dict[int, int] | None = None

    def save(self, with_generators: bool = True) -> bytes:
        generators = randomness.save(self._device) if with_generators else b""
        self._saved_positions = self.schedulers.positions()
        return _HEADER.pack(_MARK, self._rank, len(generators)) + generators + self._save_objects()

    def _save_objects(self) -> bytes:
        if not self._objects and not self.extra:
            return b""
        habits = self.schedulers.habits()
        states = {name: value.state_dict() for name, value in self._objects.items()}
        try:
            return _encode({"states": states, **self.extra.save(), **habits})
        except Error:
            for name, state in states.items():
                _encode(state, f"stateful['{name}']")
            raise

    def mark_committed(self, outcome: StepOutcome, saved: bytes) -> None:
        self._stands_at = (outcome.step, saved)
        self.schedulers.mark_committed(
            outcome.step - self._first_step, outcome.skipped, self._saved_positions
        )
        self._has_committed, self._unlisted_positions = True, None

    def take_amendment(self, is_final: bool, by_hand: bool) -> bytes:
        """Returns what to store as the job's `after_step`, which may be empty. See Schedulers."""
        amendment = self.schedulers.take_amendment(is_final, by_hand)
        return b"" if amendment is None else _encode(amendment)

    def mark_aborted(self) -> None:
        """A scaler forgets an unscale_() only in update(), which an aborted step never reaches."""
        for scaler in self._scalers:
            if scaler.is_enabled():
                for optimizer in self._optimizers():
                    scaler._per_optimizer_states.pop(id(optimizer), None)

    def begin_slot(self, step: int) -> None:
        self.schedulers.forget_commit()
        if self._stands_at is not None and self._stands_at[0] != step:
            self._stands_at = None

    def check_nothing_was_left_behind(self) -> None:
        """Refuses a step if a scheduler outside `stateful` has not followed a load."""
        if self._unlisted_positions is None:
            return
        for scheduler in self._unlisted():
            if position_of(scheduler) == self._unlisted_positions.get(id(scheduler), 0):
                raise Error(
                    f"the optimizer's {type(scheduler).__name__} has not followed the job to its "
                    "present step, so the rates would be wrong; pass it to paramd.attach as "
                    "stateful={'scheduler': scheduler}, or step it to its place yourself"
                )

    def check_slots_can_follow(self) -> None:
        """The body of a slots() loop steps nothing, so the iterator must be able to."""
        if self._has_checked_slots:
            return
        for name, value in self._objects.items():
            has_step = callable(getattr(value, "step", None))
            if has_step and not isinstance(value, LRScheduler | GradScaler):
                raise Error(
                    f"job.slots() cannot step stateful['{name}'], which is no LRScheduler; use "
                    "one, or leave it out and set what it controls from slot.step"
                )
        if unlisted := self._unlisted():
            raise Error(
                f"job.slots() would not step the optimizer's {type(unlisted[0]).__name__}; pass "
                "it to paramd.attach as stateful={'scheduler': scheduler}"
            )
        self._has_checked_slots = True

    def check_scalers_are_listed(self, used: set[GradScaler]) -> None:
        if used.difference(self._scalers):
            raise Error(
                "job.slots() cannot undo the scale of a GradScaler that it does not know; pass it "
                "to paramd.attach as stateful={'scaler': scaler}"
            )

    def _unlisted(self) -> list[LRScheduler]:
        listed = self._objects.values()
        return [x for each in self._optimizers() for x in unlisted_schedulers(each, listed)]

    def _optimizers(self) -> list[Optimizer]:
        return self._job_groups.optimizers if self._job_groups else []

    def scheduler_positions(self) -> dict[str, int]:
        return {name: position_of(x) for name, x in self.schedulers.schedules.items()}

    def join(self, state: _native.JobState, last: StepOutcome | None) -> None:
        """Must be called first, with the state that the job was found in."""
        self._first_step = state.first_step
        if state.step > 0:
            self.load(state, last)

    def load(self, state: _native.JobState, last: StepOutcome | None) -> None:
        """Puts everything where it was when the loop began step `state.step`."""
        if not self._has_committed:
            self._unlisted_positions = {} if state.step > state.first_step else None
        elif self._stands_at is None or self._stands_at[0] != state.step:
            # A scheduler that the loop has never stepped is in its place at any step.
            self._unlisted_positions = {id(x): position_of(x) or -1 for x in self._unlisted()}
        self._load(self._objects, state, last, with_rates=True, in_slots=False)
        self._load_extra_state(state)
        self.rewind_generators(state)

    def follow(self, state: _native.JobState, last: StepOutcome | None, everything: bool) -> None:
        """Loads the schedulers and scalers, or all objects, as elastic slots need them. What the
        loop has changed since the last step stays, and so do rates that no scheduler sets."""
        if self._stands_at == (state.step, state.trainer_state):
            return
        objects = {name: x for name, x in self._objects.items() if everything or _follows_steps(x)}
        with_rates = everything or bool(self.schedulers.schedules)
        self._load(objects, state, last, with_rates=with_rates, in_slots=True)
        if everything:
            self._load_extra_state(state)

    def loss_scale(self) -> float:
        return next((scaler.get_scale() for scaler in self._scalers), 1.0)

    def _groups(self) -> list[dict[str, Any]]:
        return self._job_groups.param_groups if self._job_groups else []

    def rates_and_generators(self) -> tuple[list[float], bytes]:
        return rates_of(self._job_groups), randomness.save(self._device)

    def rewind_generators(self, state: _native.JobState) -> None:
        """A rank that is new to the job keeps its own, or it would repeat rank 0's dropout."""
        if state.step <= state.first_step and torch.initial_seed() != self._initial_seed:
            torch.manual_seed(torch.initial_seed())  # The loop seeded after attaching.
            return
        rank, generators, _ = self._split_saved(state)
        if generators and rank == self._rank and self._job_groups is not None:
            randomness.load(generators, self._device)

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
        _, _, encoded = self._split_saved(state)
        saved = _decode(encoded) if encoded and objects else {"states": {}, "pauses": {}}
        self.schedulers.forget_commit()
        is_fork = state.is_new_fork and has_stepped
        self._check_none_is_renamed(saved["states"], self.schedulers.schedules if is_fork else ())
        amendment = _decode(state.after_step) if state.after_step and not in_slots else None
        for stored in filter(None, (saved, amendment)) if is_fork else ():
            self._own.put_into(stored["states"])
        for name, value in objects.items():
            if name in saved["states"]:
                own = saved["states"][name]
                if isinstance(value, GradScaler) and own and has_stepped:
                    update_scale(own, skipped)
                value.load_state_dict(own)
            elif not is_schedule(value):
                _logger.warning("stateful['%s'] is new to the job, and starts as it is", name)

        if with_rates:
            rates = [] if is_fork else [group.lr for group in state.groups]
            set_rates(self._job_groups, rates or self._own.rates)
        if not has_stepped:
            for group, momenta in zip(self._groups(), self._initial_momenta, strict=False):
                group.update(copy.deepcopy(momenta))
            if state.step > 0:
                self._start_schedulers_at(state.step)
            return
        for name in self.schedulers.schedules.keys() - saved["states"].keys():
            self._replay(name, state)
        if in_slots:  # Slots step every scheduler, whatever a loop's habits were.
            with stepping_quietly():
                for name, scheduler in self.schedulers.schedules.items():
                    if name in saved["states"]:
                        scheduler.step()
            if is_fork and with_rates:
                self._own.set_rates()
        else:
            steps, set_own_rates = state.step - state.first_step, self._own.set_rates
            self.schedulers.go_on(
                saved, amendment, steps, skipped, set_own_rates if is_fork else None
            )

    def _load_extra_state(self, state: _native.JobState) -> None:
        _, _, encoded = self._split_saved(state)
        if encoded and self.extra:
            self.extra.load(_decode(encoded))

    def _split_saved(self, state: _native.JobState) -> tuple[int, bytes, bytes]:
        """Before the job's first step, the state to go back to is this trainer's initial one."""
        return _split(state.trainer_state if state.step > state.first_step else self._initial)

    def _check_none_is_renamed(self, saved: Mapping[str, Any], exempt: Iterable[str]) -> None:
        """The next step would drop the state under the old name, and keep a fresh one."""
        old, new = saved.keys() - self._objects.keys(), self._objects.keys() - saved.keys()
        if old and (new := new.difference(exempt)):
            raise Error(
                f"the job has state for stateful['{min(old)}'], and none for "
                f"stateful['{min(new)}']; give each object the name that it had"
            )

    def _start_schedulers_at(self, step: int) -> None:
        """Steps fresh schedulers to a checkpoint's step, and leaves those that were loaded."""
        fresh = []
        for scheduler in self.schedulers.schedules.values():
            if position_of(scheduler) > 0:
                set_rates(Groups([scheduler.optimizer]), list(map(float, scheduler.get_last_lr())))
            else:
                fresh.append(scheduler)
        with stepping_quietly():
            for _ in range(step if fresh else 0):
                for scheduler in fresh:
                    scheduler.step()

    def _replay(self, name: str, state: _native.JobState) -> None:
        """Steps a scheduler that the job has never seen once for each of the job's steps.

        If the script had stepped it before attaching, it stays where it was then.
        """
        scheduler = self.schedulers.schedules[name]
        self._own.rewind(name)
        set_rates(self._job_groups, self._own.rates)
        if position_of(scheduler) > 0:
            return
        with stepping_quietly():
            for _ in range(state.step - 1):
                scheduler.step()
            last_rates = zip(rates_of(self._job_groups), state.groups, strict=False)
            must_match = len(self.schedulers.schedules) == 1 and not state.is_new_fork
            if must_match and not all(math.isclose(own, group.lr) for own, group in last_rates):
                self._own.rewind(name)
                raise Error(
                    f"the job has no state for stateful['{name}'], and stepping it once for each "
                    "of the job's steps does not give the job's rates; step it to its place "
                    "before paramd.attach"
                )
            scheduler.step()


def saved_objects(state: _native.JobState) -> dict[str, Any]:
    """Returns the states of the `stateful` objects that committed with the job's last step."""
    _, _, encoded = _split(state.trainer_state)
    return dict(_decode(encoded)["states"]) if encoded else {}


def _follows_steps(value: Stateful) -> bool:
    return is_schedule(value) or isinstance(value, GradScaler)


def _split(state: bytes) -> tuple[int, bytes, bytes]:
    """Returns the rank, the generators and the objects. A C++ trainer's state has none."""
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
    """Does GradScaler.update() to the scaler's state dict."""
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

"""Puts the schedulers in `stateful` where an unbroken run would have them.

State commits inside optimizer.step(), before the loop steps its schedulers. Loading it therefore
has to make up for the loop's calls, and learns from the loop when those come.
"""

from __future__ import annotations

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, ReduceLROnPlateau

from paramd._model.groups import Groups
from paramd._native import Error

_IRREGULAR = 0


class Schedulers:
    """A scheduler is occasional if the loop does not step it after every step, or gives it a
    metric. Steps are counted from the one that the job was created at."""

    def __init__(self, objects: Mapping[str, object], groups: Groups | None) -> None:
        self._all = {name: x for name, x in objects.items() if isinstance(x, LRScheduler)}
        # A schedule is a scheduler whose rates depend on its position alone.
        self.schedules = {name: x for name, x in self._all.items() if is_schedule(x)}
        self._groups = groups
        # The kinds of step, "applied" or "skipped", after which the loop has not stepped each one.
        self._pauses: dict[str, set[str]] = {name: set() for name in self._all}
        self._periods: dict[str, int] = {}  # How many steps lie between the calls of each one.
        # These describe the last commit: its step count and kind, the positions, and the rates.
        self._steps = 0
        self._kind = "applied"
        self._positions: dict[str, int] = {}
        self._rates: list[float] | None = None
        self._is_amended = False
        # These last from a load until the next commit. The load has stepped the schedulers in
        # `_made_up` on the loop's behalf, and could not step those in `_owed` for want of a metric.
        self._made_up: dict[str, tuple[int, dict[str, Any]]] = {}
        self._made_up_rates: list[float] = []
        self._owed: set[str] = set()

    def habits(self) -> dict[str, Any]:
        """Notes the loop's calls since the last commit, and returns its habits for saving."""
        self.undo_repeats()
        for name, position in self._positions.items():
            has_moved = position_of(self._all[name]) != position
            if not has_moved and name in self._owed:
                raise Error(
                    f"stateful['{name}'] was to be stepped with a metric after the step that the "
                    "job has returned to, and that call is lost; make it again before the next step"
                )
            if not has_moved:
                self._pauses[name].add(self._kind)
            if name not in self._periods:
                if has_moved:
                    self._periods[name] = self._steps
            elif has_moved != self._is_due(name):
                self._periods[name] = _IRREGULAR
        return {"pauses": self._pauses, "periods": self._periods}

    def positions(self) -> dict[str, int]:
        return {name: position_of(each) for name, each in self._all.items()}

    def mark_committed(
        self, steps: int, skipped: bool, positions: dict[str, int] | None = None
    ) -> None:
        """`positions` are those in the committed state, if some have moved since it was saved."""
        self._steps, self._kind = steps, "skipped" if skipped else "applied"
        self._positions = positions or self.positions()
        self._rates, self._made_up_rates = rates_of(self._groups), []
        self._is_amended = False
        self._made_up, self._owed = {}, set()

    def forget_commit(self) -> None:
        self._positions, self._rates, self._made_up, self._owed = {}, None, {}, set()

    def take_amendment(self, is_final: bool, by_hand: bool) -> dict[str, Any] | None:
        """Returns, once, what the loop has done since the commit and `go_on` would not repeat.

        `is_final` says that the loop has had its chance to step its schedulers. `by_hand` says that
        rates which no listed scheduler sets count too.
        """
        if self._repeated():  # The job has the first call, and `undo_repeats` undoes this one.
            return None
        states = {}
        for name, position in self._positions.items():
            if position_of(self._all[name]) != position:
                is_news = self._is_occasional(name)
            else:  # After the first step, no habit is known.
                is_news = is_final and self._steps == 1 and not self._is_occasional(name)
            if is_news:
                states[name] = self._all[name].state_dict()
        rates = rates_of(self._groups)
        were_set = by_hand and not self._all and self._rates not in (None, rates)
        if self._is_amended or not (states or were_set):
            return None
        self._is_amended = True
        return {"states": states, "rates": rates}

    def go_on(
        self,
        saved: dict[str, Any],
        amendment: dict[str, Any] | None,
        steps: int,
        skipped: bool,
        set_other_rates: Callable[[], None] | None,
    ) -> None:
        """Makes the calls that followed a commit, whose states have been loaded.

        Any `set_other_rates` then replaces the rates that the job had.
        """
        self.mark_committed(steps, skipped)
        self._is_amended = amendment is not None
        self._positions = {
            name: x for name, x in self._positions.items() if name in saved["states"]
        }
        self._pauses = {name: saved["pauses"].get(name, set()) for name in self._all}
        # After a rollback, this process knows more than the job does.
        self._periods = saved.get("periods", {}) | self._periods
        amended = amendment["states"] if amendment else {}
        with stepping_quietly():
            for name in self._positions:
                scheduler = self._all[name]
                if name in amended:
                    scheduler.load_state_dict(amended[name])
                elif not self._is_occasional(name):
                    if self._kind not in self._pauses[name]:
                        scheduler.step()
                elif self._is_due(name):
                    if is_schedule(scheduler):
                        scheduler.step()
                    else:
                        self._owed.add(name)
        if set_other_rates is not None:
            set_other_rates()
        elif amendment:
            set_rates(self._groups, amendment["rates"])
        self._made_up_rates = rates_of(self._groups)
        for name, position in self._positions.items():
            scheduler = self._all[name]
            if self._is_occasional(name) and position_of(scheduler) != position:
                self._made_up[name] = position_of(scheduler), copy.deepcopy(scheduler.state_dict())

    def undo_repeats(self) -> None:
        """Undoes a call that the loop has made at an epoch's end, if `go_on` had made it too."""
        for name in self._repeated():
            self._all[name].load_state_dict(copy.deepcopy(self._made_up[name][1]))
            set_rates(self._groups, self._made_up_rates)
        # A loop that scales its rates by hand before the forward pass does so again as it goes on.
        if not self._all and self._rates and self._made_up_rates not in ([], self._rates):
            changes = zip(self._rates, self._made_up_rates, rates_of(self._groups), strict=False)
            if all(math.isclose(now * old, new * new) for old, new, now in changes):
                set_rates(self._groups, self._made_up_rates)

    def _repeated(self) -> list[str]:
        made_up = self._made_up.items()
        return [name for name, (position, _) in made_up if position_of(self._all[name]) != position]

    def _is_occasional(self, name: str) -> bool:
        return name not in self.schedules or "applied" in self._pauses[name]

    def _is_due(self, name: str) -> bool:
        period = self._periods.get(name, _IRREGULAR)
        return period != _IRREGULAR and self._steps % period == 0


def is_schedule(value: object) -> bool:
    return isinstance(value, LRScheduler) and not isinstance(value, ReduceLROnPlateau)


def position_of(scheduler: LRScheduler) -> int:
    """Returns how often it has been stepped. A chain keeps no count of its own."""
    if isinstance(scheduler, ChainedScheduler):
        return position_of(scheduler._schedulers[0])
    return scheduler.last_epoch


@contextlib.contextmanager
def stepping_quietly() -> Iterator[None]:
    """Torch warns if a scheduler is stepped before its optimizer."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*`lr_scheduler.step\\(\\)`")
        yield


def rates_of(groups: Groups | None) -> list[float]:
    """A group that has no rate counts as 0."""
    return [float(group.get("lr") or 0) for group in groups.param_groups] if groups else []


def set_rates(groups: Groups | None, rates: list[float]) -> None:
    """Either side may have groups that were added since."""
    for group, rate in zip(groups.param_groups if groups else [], rates, strict=False):
        if group.get("lr") is None or float(group["lr"]) == rate:
            continue
        # A scheduler built later must start from the rate that the user gave.
        group.setdefault("initial_lr", float(group["lr"]))
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate

"""The rates and the schedulers as the script has attached them. They take the places of the
source's in a new fork, and are where a scheduler starts that the job has no state for."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from paramd._model.groups import Groups
from paramd._step.schedulers import is_schedule, position_of, rates_of, set_rates, stepping_quietly

# What a ReduceLROnPlateau has seen, as against how it was set up.
_PLATEAU_PROGRESS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


class OwnSchedulers:
    def __init__(self, objects: Mapping[str, object], groups: Groups | None) -> None:
        self._groups = groups
        self.rates = rates_of(groups)
        self._all = {name: x for name, x in objects.items() if isinstance(x, LRScheduler)}
        self._states = {name: copy.deepcopy(x.state_dict()) for name, x in self._all.items()}

    def put_into(self, states: dict[str, Any]) -> None:
        """Replaces the source's state of each scheduler by that of the trainer's own, as far on."""
        for name in self._all.keys() & states.keys():
            if is_schedule(scheduler := self._all[name]):
                self._start_over({name: _position_in(states[name])})
                states[name] = copy.deepcopy(scheduler.state_dict())
            else:
                progress = {key: x for key, x in states[name].items() if key in _PLATEAU_PROGRESS}
                states[name] = self._states[name] | progress

    def set_rates(self) -> None:
        """Sets the rates that the schedules lead to from the script's own, where they now stand."""
        self._start_over({name: position_of(x) for name, x in self._all.items() if is_schedule(x)})

    def rewind(self, name: str) -> None:
        self._all[name].load_state_dict(copy.deepcopy(self._states[name]))

    def _start_over(self, positions: Mapping[str, int]) -> None:
        set_rates(self._groups, self.rates)
        for name in positions:
            self.rewind(name)
        with stepping_quietly():
            for name, position in positions.items():
                for _ in range(position - position_of(self._all[name])):
                    self._all[name].step()


def _position_in(state: Mapping[str, Any]) -> int:
    """Is `position_of` for a state dict."""
    return state["last_epoch"] if "last_epoch" in state else _position_in(state["_schedulers"][0])

"""DeepSpeed's learning-rate schedules, as torch schedulers.

Each is a function of the number of updates applied so far, which is `last_epoch`.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paramd._native import Error

_logger = logging.getLogger("paramd")


class Scheduler(LRScheduler):
    """Its state is only its position, so a resumed run follows the present config."""

    defaults: ClassVar[Mapping[str, Any]]
    _peak: ClassVar[str | None] = None  # The parameter that replaces the optimizer's rates.

    def __init__(self, optimizer: Optimizer, **parameters: Any) -> None:
        """Takes a config's `params`. A tuple has one value for each parameter group."""
        parameters = {**self.defaults, **parameters}
        groups = optimizer.param_groups
        for name, value in parameters.items():
            if isinstance(value, tuple) and len(value) != len(groups):
                raise Error(
                    f"scheduler.params.{name} has {len(value)} values, but the optimizer has "
                    f"{len(groups)} parameter groups"
                )
        rates = [float(group.get("initial_lr", group["lr"])) for group in groups]
        if len(set(rates)) > 1 and isinstance(parameters.get(self._peak or ""), float):
            _logger.warning(
                "the parameter groups have the rates %s, but scheduler.params.%s gives them all "
                "the same one, as in DeepSpeed; a list there keeps them apart",
                rates,
                self._peak,
            )
        self._by_group = [
            {name: x[index] if isinstance(x, tuple) else x for name, x in parameters.items()}
            | {"lr": rate}
            for index, rate in enumerate(rates)
        ]
        super().__init__(optimizer)

    def _rate(self, updates: int, options: Mapping[str, Any]) -> float:
        """The rate of the update that follows `updates` others."""
        raise NotImplementedError

    def _betas(self, updates: int, options: Mapping[str, Any]) -> tuple[float, float] | None:
        return None

    def get_lr(self) -> list[float | Tensor]:
        return [self._rate(self.last_epoch, options) for options in self._by_group]

    def step(self, epoch: int | None = None) -> None:
        self.seek(self.last_epoch + 1 if epoch is None else epoch)

    def seek(self, updates: int) -> None:
        """Sets the scheduler and the optimizer as they are after so many applied updates."""
        if updates < 0:
            raise ValueError(f"updates must not be negative: {updates}")
        self.last_epoch = updates
        self._last_lr = self.get_lr()
        groups = self.optimizer.param_groups
        for group, options, rate in zip(groups, self._by_group, self._last_lr, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate
            if "betas" in group and (betas := self._betas(updates, options)):
                group["betas"] = betas

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seek(state_dict["last_epoch"])


_WARMUP = {"warmup_num_steps": 1000, "warmup_type": "log"}


def _warmup(updates: int, options: Mapping[str, Any]) -> tuple[int, int, float]:
    """The position, the warm-up's length, and how far it has come, from 0 to 1.

    DeepSpeed's position lags by one, so the first two updates both have the lowest rate.
    """
    position, length = max(0, updates - 1), max(2, options["warmup_num_steps"])
    if position >= length:
        return position, length, 1.0
    if options["warmup_type"] == "linear":
        return position, length, position / length
    return position, length, 1 / math.log(length) * math.log(position + 1)


def _between(start: float, end: float, share: float) -> float:
    return start + (end - start) * share


class WarmupLR(Scheduler):
    defaults: ClassVar = {**_WARMUP, "warmup_min_lr": 0.0, "warmup_max_lr": None}
    _peak = "warmup_max_lr"

    def _rate(self, updates: int, options: Mapping[str, Any]) -> float:
        peak = options["lr"] if options["warmup_max_lr"] is None else options["warmup_max_lr"]
        return _between(options["warmup_min_lr"], peak, _warmup(updates, options)[2])


class WarmupDecayLR(Scheduler):
    defaults: ClassVar = {**_WARMUP, "warmup_min_lr": 0.0, "warmup_max_lr": 1e-3}
    _peak = "warmup_max_lr"

    def _rate(self, updates: int, options: Mapping[str, Any]) -> float:
        position, length, share = _warmup(updates, options)
        if position >= length:
            total = options["total_num_steps"]
            share = max(0, total - position) / max(1, total - length)
        return _between(options["warmup_min_lr"], options["warmup_max_lr"], share)


class WarmupCosineLR(Scheduler):
    defaults: ClassVar = {**_WARMUP, "warmup_min_ratio": 0.0, "cos_min_ratio": 1e-4}

    def _rate(self, updates: int, options: Mapping[str, Any]) -> float:
        if updates == 0:
            return 0.0  # DeepSpeed starts at 0, whatever warmup_min_ratio is.
        position, length, share = _warmup(updates, options)
        lowest = options["warmup_min_ratio"]
        if position >= length:
            progress = min(1, (updates - length) / max(1, options["total_num_steps"] - length))
            lowest, share = options["cos_min_ratio"], (1 + math.cos(math.pi * progress)) / 2
        return float(options["lr"] * _between(lowest, 1.0, share))


class OneCycle(Scheduler):
    defaults: ClassVar = {
        "cycle_first_step_size": 2000,
        "cycle_first_stair_count": 0,
        "cycle_momentum": True,
        "cycle_min_mom": 0.8,
        "cycle_max_mom": 0.9,
        "decay_step_size": 0,
        "decay_lr_rate": 0.0,
        "decay_mom_rate": 0.0,
    }
    _peak = "cycle_max_lr"
    _BETA2 = 0.99

    @staticmethod
    def _phase(updates: int, options: Mapping[str, Any]) -> tuple[float, float]:
        """The height in the cycle, from 0 to 1, and the units of decay since its end."""
        rise, stairs = options["cycle_first_step_size"], options["cycle_first_stair_count"]
        fall = options.get("cycle_second_step_size", rise)
        if updates >= rise + fall:
            unit = options["decay_step_size"]
            return 0.0, (updates - rise - fall) / unit if unit else 0.0
        distance, length = updates, rise
        if updates > rise:
            distance, length = rise + fall - updates, fall
            stairs = options.get("cycle_second_stair_count", stairs)
        return (distance * stairs // length) / stairs if stairs else distance / length, 0.0

    def _rate(self, updates: int, options: Mapping[str, Any]) -> float:
        height, decay = self._phase(updates, options)
        rate = _between(options["cycle_min_lr"], options["cycle_max_lr"], height)
        return float(rate / (1 + options["decay_lr_rate"] * decay))

    def _betas(self, updates: int, options: Mapping[str, Any]) -> tuple[float, float] | None:
        if not options["cycle_momentum"]:
            return None
        if updates == 0:
            # DeepSpeed starts at the lowest beta1, then jumps to nearly the highest.
            return options["cycle_min_mom"], self._BETA2
        height, decay = self._phase(updates, options)
        beta1 = _between(options["cycle_max_mom"], options["cycle_min_mom"], height)
        beta1 *= 1 + options["decay_mom_rate"] * decay
        if beta1 >= 1:
            raise Error(
                f"scheduler.params.decay_mom_rate has raised beta1 to {beta1:g} after {updates} "
                "updates, but it must stay below 1"
            )
        return beta1, self._BETA2


class LRRangeTest(Scheduler):
    defaults: ClassVar = {
        "lr_range_test_min_lr": 1e-3,
        "lr_range_test_step_size": 2000,
        "lr_range_test_step_rate": 1.0,
        "lr_range_test_staircase": False,
    }
    _peak = "lr_range_test_min_lr"

    def _rate(self, updates: int, options: Mapping[str, Any]) -> float:
        size = options["lr_range_test_step_size"]
        units = updates // size if options["lr_range_test_staircase"] else updates / size
        growth = 1 + options["lr_range_test_step_rate"] * units
        return float(options["lr_range_test_min_lr"] * growth)


TYPES: dict[str, type[Scheduler]] = {
    kind.__name__: kind for kind in (WarmupLR, WarmupDecayLR, WarmupCosineLR, OneCycle, LRRangeTest)
}

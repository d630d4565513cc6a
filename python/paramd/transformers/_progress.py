"""Where a Trainer stands, which commits with each step so that a restarted one can go on.

The commit comes in the middle of Trainer's step N, before it logs, evaluates and saves. A restarted
Trainer therefore enters step N again and computes nothing. Where the update would be, it takes this
state, and then does the rest as the first one did, or would have.
"""

from __future__ import annotations

import dataclasses
import json
import logging
import time
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils._pytree import tree_map_only
from transformers.trainer_callback import ExportableState, TrainerState
from transformers.trainer_utils import get_last_checkpoint

from paramd import _native
from paramd._frameworks.rates import group_settings, set_group_settings
from paramd._stateful import saved_objects
from paramd.transformers import _trl

_logger = logging.getLogger("paramd")

KEY = "trainer"
_LOG_BYTES = 256 << 10  # A trainer's whole state must fit in 1 MiB.
_COUNTERS = (
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "current_flos",
    *_trl.COUNTERS,
)
_OWN_TO_A_RANK = ("is_local_process_zero", "is_world_process_zero")
_SET_BY_ARGUMENTS = (
    "max_steps",
    "num_train_epochs",
    "train_batch_size",
    "logging_steps",
    "eval_steps",
    "save_steps",
)


@dataclasses.dataclass
class Position:
    """Of the step that is being taken."""

    series: str  # Names the calls of train() that a run makes for one output folder.
    call: int
    token: str  # Of the call that commits the step.
    global_batch: int
    epoch: int = 0
    update: int = 0  # In the epoch.
    global_step: int = 0  # Steps before this one.


def position_in(state: _native.JobState) -> Position | None:
    saved = saved_objects(state).get(KEY)
    return Position(**saved["position"]) if saved else None


class Progress:
    """A job's `stateful` object. `follow` names the Trainer whose state it is."""

    def __init__(self) -> None:
        self._trainer: Any = None
        self.position: Position | None = None
        self._loaded: dict[str, Any] = {}
        self._log = _Log()
        self._started = 0.0

    def follow(self, trainer: Any, position: Position) -> None:
        self._trainer, self.position = trainer, position
        self._log = _Log()
        self._started = time.time()

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        if self.position is None:
            return {}
        self.position.global_step = trainer.state.global_step
        left_out = ("log_history", *_OWN_TO_A_RANK, *_SET_BY_ARGUMENTS)
        fields = (field.name for field in dataclasses.fields(trainer.state))
        state = {name: getattr(trainer.state, name) for name in fields if name not in left_out}
        scaler = trainer.accelerator.scaler
        return {
            "position": dataclasses.asdict(self.position),
            # As JSON, like Trainer's own files, which takes NumPy's floats too.
            "state": json.dumps(state),
            "callbacks": json.dumps([each.state() for each in _exportable(trainer)]),
            "log": self._log.tail(trainer.state.log_history),
            "counters": {name: vars(trainer)[name] for name in _COUNTERS if name in vars(trainer)},
            "loss": trainer._tr_loss.item(),
            "seconds": time.time() - self._started,
            "groups": group_settings(trainer.optimizer),
            "scheduler": scheduler_state(trainer),
            "scaler": None if scaler is None else scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state

    def apply(self) -> float:
        """Gives the Trainer what was last loaded. Returns how long it had been training."""
        trainer, saved = self._trainer, self._loaded
        vars(trainer.state).update(json.loads(saved["state"]))
        left_out, tail = saved["log"]
        trainer.state.log_history = _whole_log(left_out, tail, Path(trainer.args.output_dir))
        for callback, state in zip(
            _exportable(trainer), json.loads(saved["callbacks"]), strict=True
        ):
            vars(callback).update(state.get("attributes", {}))
        vars(trainer).update(saved["counters"])
        trainer._tr_loss.fill_(saved["loss"])
        set_group_settings(trainer.optimizer, saved["groups"])
        trainer.lr_scheduler.load_state_dict(saved["scheduler"])
        if saved["scaler"] is not None:
            trainer.accelerator.scaler.load_state_dict(saved["scaler"])
        seconds: float = saved["seconds"]
        self._started = time.time() - seconds
        return seconds


def scheduler_state(trainer: Any) -> Any:
    """Without NumPy's scalars, which could not be loaded again."""
    return tree_map_only(np.generic, lambda x: x.item(), trainer.lr_scheduler.state_dict())


def _exportable(trainer: Any) -> list[Any]:
    return [x for x in trainer.callback_handler.callbacks if isinstance(x, ExportableState)]


class _Log:
    """Encodes each entry of a growing log once, and keeps the latest that fit."""

    def __init__(self) -> None:
        self._entries: deque[str] = deque()
        self._bytes = 0
        self._seen = 0

    def tail(self, history: list[dict[str, Any]]) -> tuple[int, str]:
        """How many entries are left out, and the others as JSON."""
        if len(history) < self._seen:  # Someone has cleared it.
            self._entries.clear()
            self._bytes = self._seen = 0
        for entry in history[self._seen :]:
            self._entries.append(json.dumps(entry, default=repr))
            self._bytes += len(self._entries[-1])
        self._seen = len(history)
        while self._bytes > _LOG_BYTES:
            self._bytes -= len(self._entries.popleft())
        return self._seen - len(self._entries), f"[{','.join(self._entries)}]"


def _whole_log(left_out: int, tail: str, output_dir: Path) -> list[dict[str, Any]]:
    head: list[dict[str, Any]] = []
    if left_out > 0 and output_dir.is_dir() and (last := get_last_checkpoint(output_dir)):
        try:
            head = TrainerState.load_from_json(f"{last}/trainer_state.json").log_history[:left_out]
        except (OSError, ValueError):
            head = []
    if len(head) < left_out:
        _logger.warning("the restart dropped %d old entries of log_history", left_out - len(head))
    return [*head, *json.loads(tail)]

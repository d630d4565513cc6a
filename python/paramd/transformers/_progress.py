"""Where a Trainer stands, which commits with each step so that a restarted one can go on.

The commit comes in the middle of Trainer's step N, before it logs, evaluates and saves. A restarted
Trainer therefore enters step N again and computes nothing. In place of the update, it loads this
state. It then logs, evaluates and saves as the earlier launch did, or would have done.
"""

from __future__ import annotations

import dataclasses
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from packaging.version import Version
from torch.utils._pytree import tree_map_only
from transformers.trainer_callback import ExportableState

from paramd._frameworks.rates import group_settings, set_group_settings
from paramd._frameworks.stopping import RESUME_ELSEWHERE, stop
from paramd.transformers import _log_history
from paramd.transformers._attributes import Attributes
from paramd.transformers._loading import Loading
from paramd.transformers._position import Position
from paramd.transformers._trl import TrlState

_LOG_BYTES = 256 << 10  # A trainer's whole state must fit in 1 MiB.
_IS_RECENT = Version(transformers.__version__) >= Version("5.27")
_OWN_TO_A_RANK = ("is_local_process_zero", "is_world_process_zero")
_SET_BY_ARGUMENTS = (
    "max_steps",
    "num_train_epochs",
    "train_batch_size",
    "logging_steps",
    "eval_steps",
    "save_steps",
)


class Progress:
    """A job's `stateful` object. `follow` names the Trainer whose state it is."""

    loading: Loading

    def __init__(self) -> None:
        self._trainer: Any = None
        self.position: Position | None = None
        self.trl = TrlState()
        self._attributes: Attributes | None = None
        self._loaded: dict[str, Any] = {}
        self._started = 0.0

    def follow(self, trainer: Any, position: Position, is_replaying: bool) -> None:
        if self.position is not None:
            position.calls = self.position.calls | position.calls
        if trainer is not self._trainer:
            self._attributes = None
        self._trainer, self.position = trainer, position
        file = _log_file(position) if trainer.args.should_save else None
        self._log = _log_history.LogHistory(file, _LOG_BYTES)
        self.loading = Loading(trainer)
        if is_replaying and self._loaded.get("loading"):
            self.loading.replay(self._loaded["loading"])
        self._started = time.time()

    def begin_epoch(self) -> None:
        """Starts to watch attributes. What on_train_begin has set belongs to one process."""
        self._attributes = self._attributes or Attributes(self._trainer)

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        if self.position is None or self._attributes is None:
            return {}
        self.position.global_step = trainer.state.global_step
        left_out = ("log_history", *_OWN_TO_A_RANK, *_SET_BY_ARGUMENTS)
        fields = (field.name for field in dataclasses.fields(trainer.state))
        state = {name: getattr(trainer.state, name) for name in fields if name not in left_out}
        scaler = trainer.accelerator.scaler
        return {
            "position": vars(self.position) | {"settings": json.dumps(self.position.settings)},
            # JSON accepts NumPy's floats, as it does in Trainer's own files.
            "state": json.dumps(state),
            "callbacks": json.dumps([each.state() for each in _exportable(trainer)]),
            "log": self._log.tail(trainer.state.log_history),
            "counters": _counters(trainer),
            "attributes": self._attributes.state_dict(),
            "loading": self.loading.state_dict(),
            "trl": self.trl.save(trainer, _side_file(self.position, "answers")),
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
        assert self._attributes is not None
        vars(trainer.state).update(json.loads(saved["state"]))
        trainer.state.log_history = self._whole_log()
        for callback, state in zip(
            _exportable(trainer), json.loads(saved["callbacks"]), strict=True
        ):
            vars(callback).update(state.get("attributes", {}))
        if "attributes" in saved:  # A job that an older release stored may lack these.
            self._attributes.load_state_dict(saved["attributes"])
            self.trl.load(trainer, saved["trl"])
        vars(trainer).update(saved["counters"])
        trainer._tr_loss.fill_(saved["loss"])
        set_group_settings(trainer.optimizer, saved["groups"])
        trainer.lr_scheduler.load_state_dict(saved["scheduler"])
        if saved["scaler"] is not None:
            trainer.accelerator.scaler.load_state_dict(saved["scaler"])
        seconds: float = saved["seconds"]
        self._started = time.time() - seconds
        return seconds

    def _whole_log(self) -> list[dict[str, Any]]:
        before, (count, tail) = Position.of(self._loaded["position"]), self._loaded["log"]
        file, folder = _log_file(before), Path(before.folder or self._trainer.args.output_dir)
        older = _log_history.older_entries(count, file, folder)
        if len(older) < count and self._trainer.args.should_save:
            stop(
                f"{count - len(older)} old entries of log_history are in {file}, which rank 0 "
                f"cannot find; put it back. {RESUME_ELSEWHERE}"
            )
        return [*older, *json.loads(tail)]


def _counters(trainer: Any) -> dict[str, Any]:
    counters = {
        "_total_loss_scalar": trainer._total_loss_scalar,
        "_globalstep_last_logged": trainer._globalstep_last_logged,
        "current_flos": trainer.current_flos,
    }
    if _IS_RECENT or hasattr(trainer, "_initial_global_step"):  # Transformers 5.6 lacks it.
        counters["_initial_global_step"] = trainer._initial_global_step
    return counters


def _side_file(position: Position, kind: str) -> Path:
    """Names a file for what is too large to commit. Uploads to the Hub leave out `_paramd`."""
    return Path(position.folder, "_paramd", f"{kind}-{position.series[-8:]}-{position.call}")


def _log_file(position: Position) -> Path:
    return _side_file(position, "log").with_suffix(".jsonl")


def scheduler_state(trainer: Any) -> Any:
    """Returns the state with plain numbers, since NumPy's scalars could not be loaded again."""
    return tree_map_only(np.generic, lambda x: x.item(), trainer.lr_scheduler.state_dict())


def _exportable(trainer: Any) -> list[Any]:
    return [x for x in trainer.callback_handler.callbacks if isinstance(x, ExportableState)]

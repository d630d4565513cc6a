"""What a Trainer may ask for that cannot give the plain result on the shards."""

from __future__ import annotations

from lightning.pytorch import Trainer, callbacks

from paramd._native import Error

_REWINDS = "it rewinds a run under way; tune with a plain Trainer first"
_CALLBACKS = {
    "ModelPruning": "it replaces parameters",
    "LearningRateFinder": _REWINDS,
    "BatchSizeFinder": _REWINDS,
}


def refusal(what: str, reason: str) -> Error:
    return Error(f"paramd's Strategy does not support {what}: {reason}")


def check_fit(trainer: Trainer) -> None:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for name, reason in _CALLBACKS.items():
            if isinstance(callback, getattr(callbacks, name, ())):
                raise refusal(type(callback).__name__, reason)

"""What a Trainer may ask for that cannot give the plain result on the shards."""

from __future__ import annotations

from lightning.pytorch import Trainer, callbacks

from paramd._native import Error

_WRITES_WEIGHTS = "it changes weights in place"
_REWINDS = "it rewinds a run under way; tune with a plain Trainer first"
_CALLBACKS = {
    "StochasticWeightAveraging": _WRITES_WEIGHTS,
    "WeightAveraging": _WRITES_WEIGHTS,
    "ModelPruning": "it replaces parameters",
    "BaseFinetuning": (
        "it adds parameter groups while training; give the optimizer all of them, and switch "
        "requires_grad off in on_train_start"
    ),
    "LearningRateFinder": _REWINDS,
    "BatchSizeFinder": _REWINDS,
}


def refusal(what: str, reason: str) -> Error:
    return Error(f"paramd's Strategy does not support {what}: {reason}")


def clipping_by_value() -> Error:
    return refusal("gradient_clip_algorithm='value'", "the shards clip by norm")


def check_fit(trainer: Trainer) -> None:
    if trainer.gradient_clip_algorithm == "value" and trainer.gradient_clip_val:
        raise clipping_by_value()
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for name, reason in _CALLBACKS.items():
            if isinstance(callback, getattr(callbacks, name, ())):
                raise refusal(type(callback).__name__, reason)

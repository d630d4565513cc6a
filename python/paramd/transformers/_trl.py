"""The few places where TRL's trainers reach past Trainer. None of this imports TRL."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from paramd._job import job_of


def keeps_its_dtype(input_name: object) -> bool:
    """Log-probabilities of whole answers are in the hundreds, where bfloat16 is off by one."""
    return isinstance(input_name, str) and input_name.endswith("_logps")


def attach_before_reference_passes(trainer: Any, attach: Callable[[], None]) -> None:
    """`precompute_ref_log_probs` runs the trained model before any call of train()."""

    def attaching(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if trainer.ref_model is None and job_of(trainer.model) is None:
            attach()
        return method(*args, **kwargs)

    for name in ("compute_ref_log_probs", "compute_reference_log_probs"):
        if (method := getattr(trainer, name, None)) is not None:
            setattr(trainer, name, functools.partial(attaching, method))

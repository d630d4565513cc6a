"""The few places where TRL's trainers reach past Trainer. None of this imports TRL."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from paramd._frameworks.ranks import barrier, on_first_rank
from paramd._frameworks.residence import residence_of
from paramd._job import job_of
from paramd._origins.origin import Origin
from paramd._weights import weight_of

_logger = logging.getLogger("paramd")

# Attributes of its trainers that a restarted one needs.
COUNTERS = ("_total_train_tokens", "entropy_coef", "_last_world_entropy")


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


def take_over_reference_sync(trainer: Any, is_restarted: bool) -> None:
    """TRL's callback would change the reference's weights in place, on every rank."""
    for callback in trainer.callback_handler.callbacks:
        if hasattr(callback, "sync_target_model") and residence_of(callback.ref_model):
            callback.sync_target_model = _mix_into
            if is_restarted:
                _logger.warning("the restart undoes sync_ref_model's changes, as a resume does")


def _mix_into(model: nn.Module, reference: nn.Module, share: float) -> None:
    barrier()
    on_first_rank(lambda: _write_mixture(model, reference, share))


@torch.no_grad()
def _write_mixture(model: nn.Module, reference: nn.Module, share: float) -> None:
    def mixture(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        return old.mul(1 - share).add_(new, alpha=share)

    origin = Origin({}, {}, [])
    for old, new in zip(reference.parameters(), model.parameters(), strict=True):
        weight = weight_of(old)
        assert weight is not None  # TRL trains no quantized model without adapters.
        origin.values[weight.index, "weight"] = functools.partial(mixture, old, new)
    residence = residence_of(reference)
    assert residence is not None
    residence.write(origin)

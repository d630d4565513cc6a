"""Puts prepared models in jobs: one for each optimizer, and a read-only one for each other model.

Every rank must call these, in the same order.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from paramd._frameworks.residence import Residence, move_in_to_loop, move_in_to_read, residence_of
from paramd._model.layout import is_storable
from paramd._model.weights import weight_of
from paramd.accelerate._loop_optimizer import LoopOptimizer

_logger = logging.getLogger("paramd")


def models_of(optimizer: LoopOptimizer, prepared: Sequence[nn.Module]) -> list[nn.Module]:
    """Those that it trains. None yet, if some of its parameters are in no prepared model."""
    missing, models = _ids(optimizer.parameters()), []
    # Largest first, so that a part which was prepared beside its whole is left out.
    for model in sorted(prepared, key=lambda model: -len(_ids(model.parameters()))):
        if found := missing & _ids(model.parameters()):
            missing -= found
            models.append(model)
    return [] if missing else [model for model in prepared if model in models]


def move_in_to_train(
    models: list[nn.Module], optimizer: LoopOptimizer, **options: Any
) -> Residence:
    """The models bring their weights along from any earlier jobs, which are deleted."""
    holder = models[0] if len(models) == 1 else nn.ModuleList(models)
    earlier = {each.job.name: each for each in map(residence_of, models) if each is not None}
    for each in earlier.values():
        if not _ids(each.model.parameters()) <= _ids(holder.parameters()):
            _logger.warning(
                "a model that was prepared earlier shares parameters with this one, and cannot be "
                "used any more. To keep it, prepare it after this one"
            )
    first = residence_of(holder)  # The only one that move_in sees to.
    with contextlib.ExitStack() as stack:
        for each in earlier.values():
            if each is not first:
                stack.enter_context(each.handing_over())
        residence = move_in_to_loop(holder, optimizer.optimizer, **options)
    for each in earlier.values():
        if each.optimizer is not None or each is not first:
            each.retire()
    return residence


def move_in_untrained(model: nn.Module, **options: Any) -> None:
    """A model stays in this process if it has nothing for the shards, or shares with another."""
    parameters = list(model.parameters())
    if not any(map(weight_of, parameters)) and any(is_storable(x, x.dtype) for x in parameters):
        move_in_to_read(model, **options)
    elif options["device"] is not None:
        model.to(options["device"])


def stands_apart(model: nn.Module, trained: nn.Module | None) -> bool:
    """Whether it has parameters, and none of the trained model's: each can be in one job only."""
    own = _ids(model.parameters())
    return bool(own) and (trained is None or own.isdisjoint(_ids(trained.parameters())))


def _ids(parameters: Iterable[Tensor]) -> set[int]:
    return set(map(id, parameters))

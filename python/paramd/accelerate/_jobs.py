"""Puts prepared models in jobs: one for each optimizer, and a read-only one for each other model.

Every rank must call these functions, in the same order.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from paramd._frameworks.managed_job import ManagedJob
from paramd._frameworks.options import Options
from paramd._model.layout import is_storable
from paramd._model.weights import weight_of
from paramd.accelerate._loop_optimizer import LoopOptimizer

_logger = logging.getLogger("paramd")


def models_of(optimizer: LoopOptimizer, prepared: Sequence[nn.Module]) -> list[nn.Module]:
    """Returns the models that the optimizer trains, or [] until all of them are prepared."""
    missing, models = _ids(optimizer.parameters()), []
    # The largest come first, so that a part which was prepared beside its whole is left out.
    for model in sorted(prepared, key=lambda model: -len(_ids(model.parameters()))):
        if found := missing & _ids(model.parameters()):
            missing -= found
            models.append(model)
    return [] if missing else [model for model in prepared if model in models]


def attach_trained(
    models: list[nn.Module], optimizer: LoopOptimizer, options: Options
) -> ManagedJob:
    """Puts the models in one new job. They bring their weights along from any earlier jobs."""
    holder = models[0] if len(models) == 1 else nn.ModuleList(models)
    for earlier in filter(None, map(ManagedJob.of, models)):
        if not _ids(earlier.model.parameters()) <= _ids(holder.parameters()):
            _logger.warning(
                "a model that was prepared earlier shares parameters with this one, and cannot be "
                "used any more. To keep it, prepare it after this one"
            )
    return ManagedJob.for_loop(holder, optimizer.optimizer, options, models)


def attach_untrained(model: nn.Module, options: Options) -> None:
    """Gives the model a read-only job, unless it has no weights to store or some are attached."""
    parameters = list(model.parameters())
    if not any(map(weight_of, parameters)) and any(is_storable(x, x.dtype) for x in parameters):
        ManagedJob.for_reading(model, options)
    elif options["device"] is not None:
        model.to(options["device"])


def stands_apart(model: nn.Module, trained: nn.Module | None) -> bool:
    """Whether the model has parameters, and shares none. A parameter can be in one job only."""
    own = _ids(model.parameters())
    return bool(own) and (trained is None or own.isdisjoint(_ids(trained.parameters())))


def _ids(parameters: Iterable[Tensor]) -> set[int]:
    return set(map(id, parameters))

"""Puts prepared models in jobs: one for the models that are trained together, and a read-only one
for each other model.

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


def teams_of(
    optimizers: Sequence[LoopOptimizer], prepared: Sequence[nn.Module]
) -> list[tuple[list[LoopOptimizer], list[nn.Module]]]:
    """Groups the optimizers that share a model. One that has no prepared model is left out."""
    teams: list[tuple[set[LoopOptimizer], set[nn.Module]]] = []
    for optimizer in optimizers:
        members, models = {optimizer}, _models_of(optimizer, prepared)
        for team in [each for each in teams if each[1] & models]:
            teams.remove(team)
            members, models = members | team[0], models | team[1]
        if models:
            teams.append((members, models))
    return [
        ([x for x in optimizers if x in members], [x for x in prepared if x in models])
        for members, models in teams
    ]


def _models_of(optimizer: LoopOptimizer, prepared: Sequence[nn.Module]) -> set[nn.Module]:
    missing, models = _ids(optimizer.parameters()), set()
    # The largest come first, so that a part which was prepared beside its whole is left out.
    for model in sorted(prepared, key=lambda model: -len(_ids(model.parameters()))):
        if found := missing & _ids(model.parameters()):
            missing -= found
            models.add(model)
    return models


def attach_trained(
    models: list[nn.Module], optimizers: list[LoopOptimizer], options: Options
) -> ManagedJob:
    """Puts the models in one new job. They bring their weights along from any earlier jobs."""
    holder = models[0] if len(models) == 1 else nn.ModuleList(models)
    for earlier in filter(None, map(ManagedJob.of, models)):
        if not _ids(earlier.model.parameters()) <= _ids(holder.parameters()):
            _logger.warning(
                "a model that was prepared earlier shares parameters with this one, and cannot be "
                "used any more. To keep it, prepare it after this one"
            )
    return ManagedJob.for_loop(holder, [each.optimizer for each in optimizers], options, models)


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

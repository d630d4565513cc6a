"""The values that the model and its optimizer hold themselves."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from paramd._io.origin import Origin
from paramd._model.buffers import Buffers
from paramd._model.layout import Layout
from paramd._model.optimizer import OptimizerAdapter
from paramd._model.weights import weight_of
from paramd._tensors.lazy import LazyTensor


def of_model(layout: Layout, optimizer: OptimizerAdapter | None) -> Origin:
    """It leaves out whatever has no values. Joining a job needs none."""
    origin = Origin({}, {}, [])
    for index, entry in enumerate(layout.entries):
        if has_values(entry.parameter):
            origin.values[index, "weight"] = _given(entry.parameter)
    for key, buffer in Buffers(layout).items():
        if not buffer.is_meta:
            origin.buffers[key] = buffer.detach().cpu().contiguous()
    if optimizer is not None:
        moments, origin.tensor_steps = optimizer.uploads(optimizer.optimizer.state)
        origin.values.update({(index, part): _given(values) for index, part, values in moments})
    return origin


def has_values(parameter: Tensor) -> bool:
    if (weight := weight_of(parameter)) is not None:
        return weight.weights.is_handed_over
    return not parameter.is_meta and not isinstance(parameter, LazyTensor)


def _given(values: Tensor) -> Callable[[], Tensor]:
    return lambda: values

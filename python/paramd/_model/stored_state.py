"""How the state of an optimizer that runs in the trainers is stored: as one STATE for each tensor.

That is what torch.save makes of a dict. Snapshots keep it, so it is part of their format. Under
"states" it has the tensor's entry in `optimizer.state`, and then those in any optimizers that this
one wraps. The optimizer's first tensor also has "loose": what its step changes anywhere else.
"""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from paramd._model.layout import Entry
from paramd._native import Error


def encode(stored: dict[str, Any], entry: Entry, checks: bool) -> Tensor:
    """With `checks`, a state that cannot come back fails now, and not at the next step."""
    file = io.BytesIO()
    try:
        torch.save(tree_map_only(Tensor, lambda each: _alone(each, entry), stored), file)
        if checks:
            torch.load(io.BytesIO(file.getbuffer()), "meta", weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise Error(
            f"the optimizer's state for '{entry.name}' cannot be loaded without running code; keep "
            "only tensors, numbers, strings, lists and dicts in it, or pass its classes to "
            "torch.serialization.add_safe_globals()"
        ) from error
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def load(encoded: Tensor) -> dict[str, Any]:
    return torch.load(io.BytesIO(encoded.numpy().data), "cpu", weights_only=True)  # type: ignore[no-any-return]


def decode(encoded: Tensor, entry: Entry, device: torch.device) -> dict[str, Any]:
    stored = load(encoded)

    def place(values: Tensor) -> Tensor:
        # Torch's optimizers keep counts and other single numbers on the CPU.
        return values if values.dim() == 0 < entry.parameter.dim() else values.to(device)

    for state in stored["states"] if device.type != "cpu" else ():
        state.update({k: tree_map_only(Tensor, place, v) for k, v in state.items() if k != "step"})
    return stored


def widened(state: dict[str, Any], entry: Entry) -> dict[str, Any]:
    """Converts state that was made for a 16-bit parameter to suit its master."""

    def widen(values: Tensor) -> Tensor:
        return values.float() if values.dtype is entry.parameter.dtype else values

    return tree_map_only(Tensor, widen, state)  # type: ignore[no-any-return]


def _alone(values: Tensor, entry: Entry) -> Tensor:
    """torch.save would write all of the memory that a view is part of."""
    if values.is_meta:
        raise Error(
            f"the optimizer state of '{entry.name}' is on the meta device, and has no values; load "
            "it after paramd.attach"
        )
    values = values.detach().cpu()
    is_view = values.layout is torch.strided and values.nbytes < values.untyped_storage().nbytes()
    return values.clone() if is_view or type(values) is not Tensor else values

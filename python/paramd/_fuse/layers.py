"""The fused norms and feed-forward layers. Their parameters are named as in Transformers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from paramd import ops
from paramd._fuse.patch import LeftAlone, is_observed, patch
from paramd.ops._tensors import supports

_GATED_UNITS: dict[str, Callable[..., Tensor]] = {
    "torch.nn.modules.activation.SiLU": ops.swiglu,
    "transformers.activations.SiLUActivation": ops.swiglu,
    "transformers.activations.GELUTanh": ops.geglu,
    "transformers.activations.NewGELUActivation": ops.geglu,
}


def patch_norm(norm: nn.Module, gemma: bool) -> str:
    patch(norm, _gemma_norm if gemma else _llama_norm)
    return "rms_norm"


def _llama_norm(norm: Any, hidden_states: Tensor) -> Any:
    if not supports(hidden_states, norm.weight):
        return NotImplemented
    return ops.rms_norm(hidden_states, norm.weight, norm.variance_epsilon)


def _gemma_norm(norm: Any, x: Tensor) -> Any:
    if not supports(x, norm.weight):
        return NotImplemented
    return ops.rms_norm(x, norm.weight, norm.eps, gemma=True)


def _unit_for(activation: object) -> Callable[..., Tensor] | None:
    return _GATED_UNITS.get(f"{type(activation).__module__}.{type(activation).__name__}")


def _name_of_unit(activation: object) -> str:
    if (unit := _unit_for(activation)) is None:
        raise LeftAlone(f"its activation, {type(activation).__name__}, is not SiLU or tanh GELU")
    return unit.__name__


def _gated(activation: nn.Module, *halves: Tensor) -> Tensor:
    """Takes the gate and the up projection, or the two as one tensor."""
    if (unit := _unit_for(activation)) and not is_observed(activation) and supports(*halves):
        return unit(*halves)
    gate, up = halves if len(halves) == 2 else halves[0].chunk(2, dim=-1)
    product: Tensor = activation(gate) * up
    return product


def patch_mlp(mlp: nn.Module, packed: bool = False) -> str:
    """A `packed` layer has one projection for both the gate and the up half."""
    name = _name_of_unit(mlp.activation_fn if packed else mlp.act_fn)
    patch(mlp, _packed_mlp if packed else _mlp)
    return name


def _mlp(mlp: Any, x: Tensor) -> Any:
    return mlp.down_proj(_gated(mlp.act_fn, mlp.gate_proj(x), mlp.up_proj(x)))


def _packed_mlp(mlp: Any, hidden_states: Tensor) -> Any:
    return mlp.down_proj(_gated(mlp.activation_fn, mlp.gate_up_proj(hidden_states)))


def patch_experts(experts: Any) -> str:
    name = _name_of_unit(experts.act_fn)
    if experts.config._experts_implementation == "eager":
        raise LeftAlone("the 'eager' implementation of experts has no gate to replace")
    patch(experts, _experts_gate, "_apply_gate")
    return name


def _experts_gate(experts: Any, gate_up_out: Tensor) -> Tensor:
    return _gated(experts.act_fn, gate_up_out)

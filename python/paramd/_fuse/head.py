"""Sees a language model's head, under PEFT too, as matrices that the fused loss can use."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from paramd._fuse.patch import is_observed
from paramd.ops._tensors import supports

_SAVED_COPY = "peft.utils.other.ModulesToSaveWrapper"
_LORA = "peft.tuners.lora.layer.Linear"


@dataclass(frozen=True)
class Head:
    linear: nn.Linear
    lora: Any = None
    adapters: tuple[str, ...] = ()  # The active PEFT adapters of `lora`.

    def operands(self, hidden: Tensor) -> list[Any]:
        """Returns the bias or None, then an input and a weight for the head and each adapter."""
        operands = [self.linear.bias, hidden, self.linear.weight]
        for name in self.adapters:
            down = self.lora.lora_A[name]
            hidden = self.lora._cast_input_dtype(hidden, down.weight.dtype)
            reduced = down(self.lora.lora_dropout[name](hidden)) * self.lora.scaling[name]
            operands += [reduced, self.lora.lora_B[name].weight]
        return operands


def logits_of(operands: list[Any], softcap: float | None) -> Tensor:
    bias, hidden, weight, *rest = operands
    logits = F.linear(hidden, weight, bias)
    for reduced, up in zip(rest[::2], rest[1::2], strict=True):
        logits = (logits + F.linear(reduced, up)).to(logits.dtype)
    return logits if softcap is None else (logits / softcap).tanh() * softcap


def see_through(module: Any) -> Head | None:
    """Returns None if the module is hooked, or is now more than a linear layer with LoRA."""
    if is_observed(module):
        return None
    if type(module) is nn.Linear:
        return Head(module) if supports(module.weight) else None
    kind = f"{type(module).__module__}.{type(module).__name__}"
    if kind == _SAVED_COPY:
        active = module.active_adapters
        has_copies = active and set(active) <= module.modules_to_save.keys()
        if module.disable_adapters or not has_copies:
            return see_through(module.original_module)
        return see_through(module.modules_to_save[active[0]])
    if kind != _LORA or module.merged or not (base := see_through(module.base_layer)) or base.lora:
        return None
    adapters = [] if module.disable_adapters else module.active_adapters
    adapters = [name for name in adapters if name in module.lora_A]
    for name in adapters:
        up = see_through(module.lora_B[name])
        if name in module.lora_variant or not up or up.linear.bias is not None:
            return None
    return Head(base.linear, module, tuple(adapters))

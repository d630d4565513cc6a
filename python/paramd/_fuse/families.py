"""The classes that fuse knows. Subclasses and namesakes may differ, so they are left alone."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

from torch import nn

from paramd._fuse import layers, rope
from paramd._fuse.loss import patch_loss
from paramd._fuse.patch import LeftAlone

Patcher = Callable[[nn.Module], str]  # It returns the op's name, or raises LeftAlone.

_FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3", "Phi3")

_LAYERS: dict[tuple[str, str], Patcher] = {
    **{
        (family, "RMSNorm"): partial(layers.patch_norm, gemma="Gemma" in family)
        for family in _FAMILIES
    },
    **{(family, "MLP"): layers.patch_mlp for family in _FAMILIES},
    **{(family, "Attention"): rope.patch_attention for family in _FAMILIES},
    ("Phi3", "MLP"): partial(layers.patch_mlp, packed=True),
    ("Mixtral", "Experts"): layers.patch_experts,
}

# The value says whether the model caps its logits.
_LANGUAGE_MODELS = {
    **{(family, "ForCausalLM"): family in ("Gemma2", "Gemma3") for family in _FAMILIES},
    ("Gemma3", "ForConditionalGeneration"): False,
    ("GPT2", "LMHeadModel"): False,
}

_KIND = re.compile(
    r"(.*?)(RMSNorm|MLP|Attention|Experts|ForCausalLM|ForConditionalGeneration|LMHeadModel)"
)


def patcher_for(module: nn.Module, logits: bool) -> Patcher | None:
    """Returns None for a kind of module that fuse never changes."""
    kind = type(module)
    if not (match := _KIND.fullmatch(kind.__name__)) or kind.__module__.startswith("peft."):
        return None
    key = (family, _) = match[1], match[2]
    if kind.__module__ == f"transformers.models.{family.lower()}.modeling_{family.lower()}":
        if key in _LAYERS:
            return _LAYERS[key]
        if key in _LANGUAGE_MODELS:
            return partial(patch_loss, capped=_LANGUAGE_MODELS[key], logits=logits)
    raise LeftAlone(f"fuse does not know {kind.__module__}.{kind.__name__}")

"""paramd.fuse: puts the fused ops into one Transformers model."""

from __future__ import annotations

import warnings
from collections import defaultdict
from dataclasses import dataclass, field

from torch import nn

from paramd._fuse.families import patcher_for
from paramd._fuse.patch import LeftAlone
from paramd._upstream import check


@dataclass(frozen=True)
class Fusion:
    """What `fuse` did, by module name. The model's own name is the empty string."""

    fused: dict[str, str] = field(default_factory=dict)  # The op that each module now uses.
    left_alone: dict[str, str] = field(default_factory=dict)  # Why each was not fused.

    def __str__(self) -> str:
        names = defaultdict(list)
        for name, op in self.fused.items():
            names[f"fused with {op}"].append(name)
        for name, reason in self.left_alone.items():
            names[f"left alone, since {reason}"].append(name)
        lines = [
            f"{first or 'the model'}{f' and {len(rest)} more' if rest else ''}: {outcome}"
            for outcome, (first, *rest) in names.items()
        ]
        return "\n".join(lines) or "the model has no module that fuse knows"


def fuse(model: nn.Module, *, logits: bool = False) -> Fusion:
    """Makes this one model use `paramd.ops`, before or after `attach` or PEFT. No weight changes.

    A training pass that is given labels computes its logits only if they are read before its
    backward pass. With `logits`, it always does.

    Under torch.compile, RoPE is left to the compiler, and leaving out the logits costs one graph
    break at the model's entry. With fullgraph=True they are computed. A head that is hooked,
    quantized or has DoRA is called as usual, and only its cross-entropy is fused.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse takes a torch.nn.Module, not a {type(model).__name__}")
    check("fuse")
    fusion = Fusion()
    for name, module in model.named_modules():
        try:
            if patcher := patcher_for(module, logits):
                fusion.fused[name] = patcher(module)
        except LeftAlone as reason:
            fusion.left_alone[name] = str(reason)
    if not fusion.fused:
        warnings.warn(f"paramd.fuse fused nothing:\n{fusion}", stacklevel=2)
    elif any(hasattr(model.get_submodule(name), "lm_head") for name in fusion.left_alone):
        warnings.warn(f"paramd.fuse did not fuse the loss:\n{fusion}", stacklevel=2)
    return fusion

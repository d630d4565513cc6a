"""Fuses RoPE, which an attention layer calls as a global function of its file.

Changing that global would change every model, and a rewritten forward would fall behind
Transformers' own. So the layer gets its class's own code, over other globals.
"""

from __future__ import annotations

import functools
import inspect
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from paramd import ops
from paramd._fuse.patch import LeftAlone, patch
from paramd.ops._rope import shape_objection
from paramd.ops._tensors import supports

_ROPE = "apply_rotary_pos_emb"


def patch_attention(attention: nn.Module) -> str:
    innermost = inspect.unwrap(type(attention).forward)
    if _ROPE not in innermost.__code__.co_names or not _is_our_rope(innermost.__globals__[_ROPE]):
        raise LeftAlone(f"its {_ROPE} is not the rotation that paramd.ops.rope makes")
    _with_fused_rope(type(attention).forward)
    patch(attention, _attend)
    return "rope"


def _attend(attention: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():  # Dynamo cannot trace over `_Globals`, and fuses RoPE itself.
        return NotImplemented
    return _with_fused_rope(type(attention).forward)(attention, *args, **kwargs)


@functools.cache
def _is_our_rope(function: Any) -> bool:
    numbers = torch.arange(144, dtype=torch.float32, device="cpu").sin()
    (q, k), (cos, sin) = numbers[:96].view(2, 1, 2, 3, 8), numbers[96:].view(2, 1, 3, 8)
    try:
        theirs = function(q.clone(), k.clone(), cos, sin)
    except Exception:  # It may be another library's kernel, which needs a GPU.
        return False
    pairs = zip(theirs, ops.rope(q, k, cos, sin), strict=True)
    return all(torch.allclose(one, other, atol=1e-6) for one, other in pairs)


class _Globals(dict[str, Any]):
    """A live view of a file's globals, in which only RoPE is replaced."""

    def __init__(self, originals: dict[str, Any]) -> None:
        # The interpreter reads its own names without calling __missing__.
        super().__init__({key: value for key, value in originals.items() if key.startswith("__")})
        self[_ROPE] = functools.partial(_rope, originals)
        self._originals = originals

    def __missing__(self, name: str) -> Any:
        return self._originals[name]


@functools.cache
def _with_fused_rope(function: Any) -> FunctionType:
    """Returns a copy of the function and its decorators that calls the fused RoPE."""
    namespace, closure = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        namespace = _Globals(namespace)
    elif any(cell.cell_contents is inner for cell in closure or ()):
        fused = CellType(_with_fused_rope(inner))
        closure = tuple(fused if cell.cell_contents is inner else cell for cell in closure)
    else:
        raise LeftAlone("its forward has a decorator that fuse cannot see through")
    copy = FunctionType(
        function.__code__, namespace, function.__name__, function.__defaults__, closure
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _rope(originals: dict[str, Any], *args: Tensor, **kwargs: Any) -> Any:
    original = originals[_ROPE]
    if len(args) == 4 and not kwargs and supports(*args) and not shape_objection(*args):
        q, k, cos, sin = args
        if not (cos.requires_grad or sin.requires_grad) and _is_our_rope(original):
            return ops.rope(q, k, cos, sin)
    return original(*args, **kwargs)

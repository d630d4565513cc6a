"""Lends weights' addresses to custom autograd functions, which is where training calls kernels."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch._compile import _disable_dynamo

from paramd._tensors.lazy import LazyTensor
from paramd._tensors.loans import Scope, current_scope
from paramd._upstream.patching import patch, wrap

_FUNCTION = "torch.autograd.function:Function"
_NODE = "torch.autograd.function:BackwardCFunction"


def may_run_native_code(definition: Any) -> bool:
    """torch's own code reaches values by dispatch, and paramd's by borrowing them."""
    return str(getattr(definition, "__module__", "")).partition(".")[0] not in ("torch", "paramd")


@_disable_dynamo
def lend_all(scope: Scope, candidates: Iterable[object]) -> None:
    for each in candidates:
        if type(each) is LazyTensor:
            each.lend(scope)


@functools.cache
def lend_to_functions() -> None:
    """Lends the weights that a forward is given, and those that a backward takes from its ctx."""
    plain_apply = vars(torch.autograd.Function)["apply"]
    saved: Any = torch._C._FunctionBase.saved_tensors

    @_disable_dynamo(recursive=False)
    def apply(function: type, /, *args: Any, **kwargs: Any) -> Any:
        plain = plain_apply.__get__(None, function)
        given = (*args, *kwargs.values())
        if LazyTensor not in map(type, given) or not may_run_native_code(function):
            return plain(*args, **kwargs)
        with Scope() as scope:
            lend_all(scope, given)
            return plain(*args, **kwargs)

    @_disable_dynamo(recursive=False)
    def backward(plain: Any, node: Any, *gradients: Any) -> Any:
        if not may_run_native_code(node._forward_cls):
            return plain(node, *gradients)
        with Scope(node) as scope:
            lend_all(scope, vars(node).values())
            return plain(node, *gradients)

    def saved_tensors(node: Any) -> Any:
        tensors = saved.__get__(node)
        if (scope := current_scope()) is not None and scope.owner is node:
            lend_all(scope, tensors)
        return tensors

    patch(_FUNCTION, apply=classmethod(apply))
    patch(_NODE, saved_tensors=property(saved_tensors))
    wrap(_NODE, "apply")(backward)
    if hasattr(torch.autograd.function.BackwardCFunction, "apply_boxed"):
        wrap(_NODE, "apply_boxed")(backward)

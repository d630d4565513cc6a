"""Registers the kernels as torch operators, which torch.compile can put into its graphs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._compile import _disable_dynamo

_Function = TypeVar("_Function", bound=Callable[..., Any])


def operator(name: str, results: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Makes the decorated function torch.ops.paramd.`name`. Its annotations give the schema.

    `results` takes the same arguments, and returns empty tensors that are laid out as the
    function's are. Uncompiled code calls the function itself, since dispatch would slow it down.
    """

    def register(function: _Function) -> _Function:
        torch.library.custom_op(f"paramd::{name}", function, mutates_args=()).register_fake(results)
        registered, direct = getattr(torch.ops.paramd, name).default, _disable_dynamo(function)

        def call(*args: Any) -> Any:
            return registered(*args) if torch.compiler.is_compiling() else direct(*args)

        return call  # type: ignore[return-value]

    return register

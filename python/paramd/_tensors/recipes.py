"""Records how Transformers would compute a weight from a checkpoint, without reading it.

The record holds tensor operations only, so it stays right whatever happens to the model later.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """Values that need no computing. Nothing may write to them while a recipe uses them."""

    values: Tensor

    def compute(self) -> Tensor:
        return self.values


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A function's result. Recipes among its arguments stand for their values."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    output: int | None = None  # Picks one result if the function returns several.

    def compute(self) -> Tensor:
        args, kwargs = tree_map_only(
            (Stored, Call), lambda recipe: recipe.compute(), (self.args, self.kwargs)
        )
        result = self.function(*args, **kwargs)
        return result if self.output is None else result[self.output]  # type: ignore[no-any-return]


Recipe = Stored | Call


def read(recipe: Recipe) -> Tensor:
    """Computes the values anew on each call. They may be the checkpoint's own memory."""
    with undisturbed():
        return recipe.compute()


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Suspends torch's modes, such as autocast, which must not affect a weight's first read."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        yield


class Untraceable(BaseException):
    """Raised if a conversion works in place.

    It is not an Exception, because Transformers would catch that and blame the checkpoint.
    """


class Traced(Tensor):
    """A tensor without values. An operation on it gives a longer recipe instead of computing."""

    recipe: Recipe

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, values: Tensor) -> Traced:
        return cls._create(Stored(values), values)

    @classmethod
    def _create(cls, recipe: Recipe, like: Tensor) -> Traced:
        traced: Traced = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=torch.device("cpu")
        )
        traced.recipe = recipe
        return traced

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op in (_aten.detach.default, _aten.alias.default):
            return cls._create(args[0].recipe, args[0])
        if op._schema.is_mutable:
            raise Untraceable(f"{op} works in place")
        call = Call(op, *tree_map_only(Tensor, recipe_of, (args, kwargs)))
        shapes = _without_values(op, args, kwargs)
        if isinstance(shapes, Tensor):
            return cls._create(call, shapes)
        if shapes is None:
            return call.compute()
        return type(shapes)(
            cls._create(dataclasses.replace(call, output=index), shape)
            for index, shape in enumerate(shapes)
        )


def recipe_of(tensor: Tensor) -> Recipe:
    return tensor.recipe if isinstance(tensor, Traced) else Stored(tensor.clone())


def meta_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _without_values(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs `op` on the meta device. Returns None if it needs the values, or the call is wrong."""
    args, kwargs = tree_map_only(Tensor, meta_like, (args, kwargs))
    if kwargs.get("device") is not None:
        if kwargs["device"].type != "cpu":
            return None
        kwargs["device"] = torch.device("meta")
    try:
        results = op(*args, **kwargs)
    except Exception:
        return None
    return results if all(isinstance(each, Tensor) for each in tree_leaves(results)) else None

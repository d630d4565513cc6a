"""A parameter that is not computed until something needs its values."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from paramd._tensors import mappings
from paramd._tensors.recipes import Call, Recipe, Stored, meta_like, read, undisturbed

_DATA: Any = torch._C.TensorBase.data
_lock = threading.RLock()

_NEEDS_NO_VALUES = frozenset(
    """
    shape size ndim dim ndimension numel nelement __len__ stride is_contiguous layout
    dtype itemsize element_size nbytes is_floating_point is_complex
    device get_device is_cpu is_cuda is_meta is_mps is_xpu is_xla
    is_sparse is_nested is_quantized is_inference _has_compatible_shallow_copy_type
    requires_grad requires_grad_ is_leaf retains_grad grad _grad grad_fn grad_dtype _version
    register_hook register_post_accumulate_grad_hook _backward_hooks _post_accumulate_grad_hooks
    empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full
    """.split()  # noqa: SIM905
)
_CONVERSIONS = frozenset(("to", "cpu", "cuda", "half", "bfloat16", "float", "double"))


class DeferredParameter(nn.Parameter):
    """Turns into a plain nn.Parameter on a scratch file when its values are first used.

    No view of it exists before that, so there are no aliases to keep in step. `attach` reads the
    recipe instead, and only in the trainer that creates the job.
    """

    _recipe: Recipe
    _recipe_name: str

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)  # Libraries rebuild a parameter as type(p)(values).

    @classmethod
    @_disable_dynamo
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            name = getattr(function.__self__, "__name__", "")
        if name in _NEEDS_NO_VALUES and "out" not in kwargs:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if name in _CONVERSIONS and isinstance(args[0], cls) and "memory_format" not in kwargs:
            return _convert(args[0], lambda values: function(values, *args[1:], **kwargs))
        _load_all((args, kwargs))
        return function(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        return load(self).data

    @data.setter
    def data(self, values: Tensor) -> None:
        if values is not self:  # Module.to() assigns even when there is nothing to convert.
            _become_plain(self, load(values))

    def detach(self) -> Tensor:
        alias = load(self).detach()
        # Given a subclass, nn.Parameter() insists that detach() returns the argument's type.
        is_rewrapped = sys._getframe(1).f_code is nn.Parameter.__new__.__code__
        return nn.Parameter(alias, requires_grad=False) if is_rewrapped else alias

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return deferred_parameter(self._recipe_name, self._recipe, self, self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return load(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(load(self))


def deferred_parameter(
    name: str, recipe: Recipe, like: Tensor, requires_grad: bool
) -> nn.Parameter:
    parameter = nn.Parameter(torch.empty(0, dtype=like.dtype, device="cpu"), requires_grad)
    _defer(parameter, name, recipe, like)
    return parameter


def values_of(tensor: Tensor) -> Tensor:
    """Returns the values for reading only. A deferred parameter stays deferred."""
    return read(tensor._recipe) if isinstance(tensor, DeferredParameter) else tensor


def cast_later(name: str, parameter: Tensor, dtype: torch.dtype) -> None:
    """Changes the dtype of a deferred or mapped parameter without taking private memory."""
    if isinstance(parameter, DeferredParameter):
        recipe = parameter._recipe
    elif _is_aliased(parameter):  # A later write through the alias must not show.
        parameter.data = mappings.scratch_copy(parameter.detach().to(dtype), name)
        return
    else:
        recipe = Stored(parameter.data)
    like = meta_like(parameter).to(dtype)
    _defer(parameter, name, Call(Tensor.to, (recipe, dtype)), like)


def _is_aliased(tensor: Tensor) -> bool:
    def users(each: Tensor) -> int:
        return torch._C._storage_Use_Count(each.untyped_storage()._cdata)

    return users(tensor) > users(torch.empty(1, device="cpu"))


def _defer(parameter: Any, name: str, recipe: Recipe, like: Tensor) -> None:
    with undisturbed():
        hollow = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")
        # This frees the memory. Code that bypasses __torch_function__ fails instead of reading it.
        torch._C._set_storage_data_ptr_access_error_msg(
            hollow.untyped_storage()._cdata,
            f"parameter '{name}' has not been read from its checkpoint yet; use its .data here",
        )
        _DATA.__set__(parameter, hollow)
    parameter._recipe, parameter._recipe_name = recipe, name
    parameter.__class__ = DeferredParameter


def _convert(parameter: DeferredParameter, convert: Callable[[Tensor], Tensor]) -> Tensor:
    sample = torch.empty(0, dtype=parameter.dtype, device="cpu")
    if convert(sample) is sample:
        return parameter
    if parameter.requires_grad and torch.is_grad_enabled():
        return convert(load(parameter))
    return convert(values_of(parameter))  # A copy, such as a GPU's, needs no scratch file.


@_disable_dynamo
def load(tensor: Tensor) -> Tensor:
    """Returns the same object, no longer deferred."""
    with _lock:
        if isinstance(tensor, DeferredParameter):
            with undisturbed():
                _become_plain(tensor, mappings.scratch_copy(values_of(tensor), tensor._recipe_name))
    return tensor


def _load_all(item: Any) -> None:
    if isinstance(item, Tensor):
        load(item)
    elif isinstance(item, slice):
        _load_all((item.start, item.stop, item.step))
    elif isinstance(item, list | tuple | dict):
        for each in item.values() if isinstance(item, dict) else item:
            _load_all(each)


def _become_plain(parameter: Any, values: Tensor) -> None:
    with torch._C.DisableTorchFunctionSubclass():
        _DATA.__set__(parameter, values)
    parameter.__class__ = nn.Parameter
    del parameter._recipe, parameter._recipe_name

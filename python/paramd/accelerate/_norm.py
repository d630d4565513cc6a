"""The tensor that clip_grad_norm_ returns, before the shards know its value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_NEED_NO_VALUE = {getattr(Tensor, name).__get__ for name in ("device", "dtype", "ndim", "shape")}


class LateNorm(Tensor):
    """Asks `read` for its value when that is first used. Every operation gives a plain tensor."""

    _read: Callable[[], float] | None
    _value: Tensor

    @classmethod
    def of(cls, read: Callable[[], float], device: torch.device) -> LateNorm:
        norm: LateNorm = Tensor._make_wrapper_subclass(cls, (), dtype=torch.float32, device=device)
        norm._read = read
        return norm

    def _plain(self) -> Tensor:
        if self._read is not None:
            self._value = torch.tensor(self._read(), dtype=torch.float32, device=self.device)
            self._read = None
        return self._value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_NO_VALUE:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls._plain, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

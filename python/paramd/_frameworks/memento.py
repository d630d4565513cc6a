"""Remembers what a script's objects hold, and puts it back in place."""

from __future__ import annotations

import functools
import random
import sys
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from paramd._model.buffers import same_bits

_Array = np.ndarray[Any, Any]

_LARGEST_COPY_BYTES = 1 << 20

_ATOMS = {type(None), bool, int, float, str, bytes}
# Every module has these attributes. They are mostly empty tables of hooks, and slow to visit.
_OF_ANY_MODULE = vars(nn.Module()).keys() - {"_buffers"}


class Memento:
    """Covers the attributes of `owners`, and whatever those lead to through containers, modules,
    optimizers, schedulers and instances of the script's own classes. Of other objects it knows
    tensors, arrays and random generators. It leaves out `ignored`, datasets and attached weights.

    Parameters and large tensors are not copied, but watched for changes. Unless it `is_thorough`,
    it misses a write through `.data` to those, and does not look into a long container's items.
    """

    def __init__(
        self, owners: Iterable[object], ignored: Iterable[object], is_thorough: bool
    ) -> None:
        self._is_thorough = is_thorough
        self._most_items = 1 << 16 if is_thorough else 64
        self._undo: list[Callable[[], object]] = []
        self._watched: list[tuple[Tensor | _Array, object]] = []
        seen = {id(each): each for each in ignored}
        pending = [each for owner in owners for each in self._note_attributes(owner)]
        while pending:
            value = pending.pop()
            if type(value) not in _ATOMS and id(value) not in seen:
                seen[id(value)] = value
                pending += self._note(value)

    def can_restore(self) -> bool:
        """False if something has changed that was only watched."""
        return all(self._fingerprint(value) == earlier for value, earlier in self._watched)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _note(self, value: Any) -> Iterable[object]:
        """Remembers one object, and returns those that it leads to."""
        if isinstance(value, dict):
            self._undo.append(functools.partial(_refill_dict, value, dict(value)))
            return value.values() if len(value) <= self._most_items else ()
        if isinstance(value, nn.Module):
            return self._note_attributes(value)
        if isinstance(value, Tensor):
            return self._note_tensor(value) if type(value) in (Tensor, nn.Parameter) else ()
        if isinstance(value, list | deque | set | tuple):
            if not isinstance(value, tuple):
                self._undo.append(functools.partial(_refill, value, list(value)))
            return value if len(value) <= self._most_items else ()
        if type(value) is np.ndarray and value.flags.writeable and not value.dtype.hasobject:
            if value.nbytes <= _LARGEST_COPY_BYTES:
                self._undo.append(functools.partial(_refill_array, value, value.copy()))
            elif self._is_thorough:
                self._watched.append((value, self._fingerprint(value)))
        elif rewind := _rewinder_of(value):
            self._undo.append(rewind)
        elif _is_followed(value):
            return self._note_attributes(value)
        return ()

    def _note_attributes(self, owner: object) -> list[object]:
        attributes = vars(owner)
        self._undo.append(functools.partial(_refill_dict, attributes, dict(attributes)))
        if not isinstance(owner, nn.Module):
            return list(attributes.values())
        own = map(attributes.get, attributes.keys() - _OF_ANY_MODULE)
        return [*own, *owner._modules.values(), *owner._parameters.values()]

    def _note_tensor(self, tensor: Tensor) -> Iterable[object]:
        if tensor.is_meta or tensor.is_inference():
            return ()
        if type(tensor) is Tensor and _is_dense(tensor) and tensor.nbytes <= _LARGEST_COPY_BYTES:
            self._undo.append(functools.partial(_refill_tensor, tensor, tensor.detach().clone()))
        else:
            self._watched.append((tensor, self._fingerprint(tensor)))
        if not (tensor.requires_grad and tensor.is_leaf):
            return ()
        self._undo.append(functools.partial(setattr, tensor, "grad", tensor.grad))
        return [tensor.grad]

    def _fingerprint(self, value: Tensor | _Array) -> object:
        if not isinstance(value, Tensor):
            return zlib.crc32(np.ascontiguousarray(value).view(np.uint8).data)
        if not (self._is_thorough and _is_dense(value)):
            return value._version
        # Summing in parts bounds the memory of the cast. As text, a NaN equals itself.
        parts = value.detach().reshape(-1).split(1 << 22)
        return value._version, [repr(part.real.double().sum().item()) for part in parts]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _is_followed(value: object) -> bool:
    if isinstance(value, Optimizer | LRScheduler | SimpleNamespace):
        return True
    if not _is_scripts_own(type(value).__module__) or isinstance(value, Dataset | threading.Thread):
        return False
    # Putting back an object that has a thread would undo that thread's work.
    attributes = getattr(value, "__dict__", None)
    return isinstance(attributes, dict) and not any(
        isinstance(each, threading.Thread) for each in list(attributes.values())
    )


@functools.cache
def _is_scripts_own(module: str) -> bool:
    package = module.partition(".")[0]
    if package == "paramd" or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None:
        return package == "__main__"
    return "site-packages" not in file and "dist-packages" not in file


def _rewinder_of(value: object) -> Callable[[], object] | None:
    """Returns None unless the value is a random generator."""
    if isinstance(value, torch.Generator):
        return functools.partial(value.set_state, value.get_state())
    if isinstance(value, np.random.RandomState):
        return functools.partial(value.set_state, value.get_state(legacy=False))
    if isinstance(value, np.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if type(value) is random.Random:
        return functools.partial(value.setstate, value.getstate())
    return None


# These write only what has changed, since some containers and tensors refuse to be written.


def _refill_dict(target: dict[Any, Any], saved: dict[Any, Any]) -> None:
    for key in target.keys() - saved.keys():
        del target[key]
    for key, value in saved.items():
        if key not in target or target[key] is not value:
            target[key] = value


def _refill(target: list[Any] | deque[Any] | set[Any], saved: list[Any]) -> None:
    if list(map(id, target)) != list(map(id, saved)):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(saved)


def _refill_array(target: _Array, saved: _Array) -> None:
    if target.tobytes() != saved.tobytes():
        np.copyto(target, saved)


def _refill_tensor(target: Tensor, saved: Tensor) -> None:
    if (target.shape, target.dtype) != (saved.shape, saved.dtype):
        target.data = saved.clone()
    elif not same_bits(target, saved):
        target.data.copy_(saved)

"""Modules' extra state: it commits with each step, or else its loss is noticed."""

from __future__ import annotations

import hashlib
import io
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from paramd._native import Error

_MOST_BYTES = 512 << 10  # This is half of what a trainer's state may hold.


class ExtraState:
    def __init__(self, model: nn.Module, encode: Callable[[object], bytes]) -> None:
        """`encode` raises Error for a state that could not be loaded again."""
        self._committed: dict[str, nn.Module] = {}
        # These modules' states cannot commit. A digest of each shows when it changes.
        self._watched: dict[str, tuple[nn.Module, bytes]] = {}
        self._changed: set[str] = set()
        self._lost: set[str] = set()  # A resume lost these, and the script has not loaded them.
        room = _MOST_BYTES
        for name, module in model.named_modules():
            kind = type(module)
            if kind.get_extra_state is nn.Module.get_extra_state:
                continue
            if kind.set_extra_state is nn.Module.set_extra_state:
                continue
            try:
                size = len(encode(module.get_extra_state()))
            except Error:
                size = room + 1
            if size <= room:
                self._committed[name] = module
                room -= size
            else:
                self._watched[name] = (module, _digest_of(module))

    def __bool__(self) -> bool:
        return bool(self._committed or self._watched)

    def save(self) -> dict[str, Any]:
        for name, (module, digest) in self._watched.items():
            if name not in self._changed and _digest_of(module) != digest:
                self._changed.add(name)
        states = {name: module.get_extra_state() for name, module in self._committed.items()}
        return {"extra": states, "extra_left_out": sorted(self._changed)}

    def load(self, saved: Mapping[str, Any]) -> None:
        states = saved.get("extra", {})
        for name, module in self._committed.items():
            if name in states:
                module.set_extra_state(states[name])
        self._changed.update(saved.get("extra_left_out", ()))
        self._lost = set(self._changed)

    def note_loaded(self, root: nn.Module, keys: Iterable[str]) -> None:
        """The script has loaded a state dict with those keys into `root`."""
        given = set(keys)
        loaded = {
            module
            for name, module in root.named_modules()
            if f"{name}._extra_state".removeprefix(".") in given
        }
        self._lost -= {name for name, (module, _) in self._watched.items() if module in loaded}
        self._lost -= {name for name, module in self._committed.items() if module in loaded}

    def check_none_is_lost(self) -> None:
        if self._lost:
            key = f"{min(self._lost)}._extra_state".removeprefix(".")
            raise Error(
                f"'{key}' changed in training, but the job does not have it, since it exceeds "
                f"{_MOST_BYTES >> 10} KiB or needs code to load. To go on, give it with "
                "job.load_state_dict(..., strict=False); a persistent buffer would commit by itself"
            )


def _digest_of(module: nn.Module) -> bytes:
    """Returns an empty digest for a state that no checkpoint could hold either."""
    file = io.BytesIO()
    try:
        torch.save(module.get_extra_state(), file)
    except (pickle.PickleError, TypeError, AttributeError):
        return b""
    return hashlib.sha256(file.getbuffer()).digest()

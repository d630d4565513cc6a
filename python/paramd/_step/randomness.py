"""The global random generators of torch, Python and NumPy: seeding, saving and restoring them."""

from __future__ import annotations

import array
import io
import random
import struct
from typing import Any

import numpy as np
import torch

_SIZE = struct.Struct("<I")
# A Mersenne Twister's position, and the spare of its last pair of normal variates, if any.
_TWISTER_TAIL = struct.Struct("<I?d")
_TWISTER_BYTES = 624 * 4


def seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))


def save(device: torch.device) -> bytes:
    """Encodes the generators' states. It runs at every step, and so avoids pickling."""
    gpu = torch.cuda.get_rng_state(device).numpy().tobytes() if device.type == "cuda" else b""
    parts = (torch.get_rng_state().numpy().tobytes(), gpu, _save_python(), _save_numpy())
    return b"".join(_SIZE.pack(len(part)) + part for part in parts)


def load(saved: bytes, device: torch.device) -> None:
    file = io.BytesIO(saved)
    cpu, gpu, python, numpy = (file.read(*_SIZE.unpack(file.read(_SIZE.size))) for _ in range(4))
    torch.set_rng_state(_as_tensor(cpu))
    if gpu and device.type == "cuda":
        torch.cuda.set_rng_state(_as_tensor(gpu), device)
    words, position, has_spare, spare = _unpack_twister(python)
    random.setstate((3, (*words, position), spare if has_spare else None))
    if numpy:
        words, position, has_spare, spare = _unpack_twister(numpy)
        np.random.set_state(("MT19937", np.array(words, np.uint32), position, has_spare, spare))


def _save_python() -> bytes:
    _, (*words, position), spare = random.getstate()
    return array.array("I", words).tobytes() + _TWISTER_TAIL.pack(
        position, spare is not None, spare or 0
    )


def _save_numpy() -> bytes:
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return b""
    words: bytes = state["state"]["key"].tobytes()
    return words + _TWISTER_TAIL.pack(state["state"]["pos"], state["has_gauss"], state["gauss"])


def _unpack_twister(saved: bytes) -> tuple[array.array[int], int, bool, float]:
    position, has_spare, spare = _TWISTER_TAIL.unpack(saved[_TWISTER_BYTES:])
    return array.array("I", saved[:_TWISTER_BYTES]), position, has_spare, spare


def _as_tensor(saved: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(saved), dtype=torch.uint8)

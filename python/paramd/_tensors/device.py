"""The device that a model computes on."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from paramd import _native
from paramd._native import Error


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides paramd's own work from torch.func, and from modes such as selective checkpointing's."""
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        yield


def _allocate(device: torch.device, size: int) -> Tensor:
    with unobserved():
        return torch.empty(size, dtype=torch.uint8, device=device)


class Device:
    def __init__(self, device: torch.device) -> None:
        self.torch = device
        self.native = _native.Device(str(device), functools.partial(_allocate, device))
        self._is_gpu = device.type == "cuda"

    def stream(self) -> int | None:
        """The calling thread's current stream. Backward runs on threads of its own."""
        if not self._is_gpu:
            return None
        if torch.cuda.is_current_stream_capturing():
            raise Error(
                "a CUDA graph would replay this step's weights for ever; run the model without "
                "one, or capture a copy.deepcopy of it"
            )
        return torch.cuda.current_stream(self.torch).cuda_stream

    def synchronize(self) -> None:
        """Waits for the current stream, after which the client may use a tensor from any thread."""
        if self._is_gpu:
            torch.cuda.current_stream(self.torch).synchronize()

    def return_freed_memory(self) -> None:
        """Makes the allocators give back the weights' memory, which a shard may need."""
        if self._is_gpu:
            torch.cuda.empty_cache()
        with contextlib.suppress(AttributeError):  # Only glibc has malloc_trim.
            ctypes.CDLL(None).malloc_trim(0)


def choose_device(model: nn.Module, wanted: torch.device | str | None) -> torch.device:
    """Returns `wanted`, or else the parameters' device. A GPU always comes with its index."""
    if wanted is None:
        names = {each.device: name for name, each in model.named_parameters() if not each.is_meta}
        if len(names) > 1:
            places = " and ".join(f"'{name}' is on {device}" for device, name in names.items())
            raise Error(f"{places}, but a trainer computes on one device; pass device=")
        wanted = next(iter(names), "cpu")
    device = torch.device(wanted)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise Error(f"device '{device}' is not supported: paramd computes on cpu or cuda")
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise Error(f"cannot use device '{device}': torch sees {count} GPU(s)")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())

"""deepspeed.comm and deepspeed.accelerator, as torch.distributed and the device's own module."""

from __future__ import annotations

import datetime
import os
import resource
from typing import Any

import torch
import torch.distributed as dist

# DeepSpeed's have the same arguments as torch's.
_AS_IN_TORCH = """ReduceOp all_gather all_gather_into_tensor all_gather_object all_reduce all_to_all
all_to_all_single barrier broadcast broadcast_object_list destroy_process_group gather get_backend
get_global_rank irecv is_available is_initialized isend monitored_barrier new_group recv reduce
reduce_scatter reduce_scatter_tensor scatter send"""
FROM_TORCH = {name: getattr(dist, name) for name in _AS_IN_TORCH.split()}


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int | None = None,
    verbose: bool = True,
    timeout: datetime.timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: object = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Starts torch's default process group, unless it exists."""
    if dist.is_initialized() or dist_init_required is False:
        return
    backend = dist_backend or get_accelerator().communication_backend_name()
    if backend == "nccl":
        torch.cuda.set_device(get_local_rank())
    timeout = timeout or datetime.timedelta(minutes=int(os.environ.get("DEEPSPEED_TIMEOUT", "30")))
    dist.init_process_group(backend, init_method, timeout, world_size, rank)


def get_rank(group: Any = None) -> int:
    return dist.get_rank(group) if dist.is_initialized() else int(os.environ.get("RANK", "0"))


def get_world_size(group: Any = None) -> int:
    if dist.is_initialized():
        return dist.get_world_size(group)
    return int(os.environ.get("WORLD_SIZE", "1"))


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def get_world_group() -> Any:
    return dist.group.WORLD


def own_device() -> torch.device:
    return torch.device(get_accelerator().device_name(get_local_rank()))


def get_accelerator() -> _Cuda | _Cpu:
    return _Cuda() if torch.cuda.is_available() else _Cpu()


class _Accelerator:
    _name: str

    def __getattr__(self, name: str) -> Any:
        """Most of DeepSpeed's names are those of torch.cuda and torch.cpu."""
        try:
            return getattr(getattr(torch, self._name), name)
        except AttributeError:
            raise AttributeError(
                f"paramd's stand-in for get_accelerator() has no '{name}'; call torch itself"
            ) from None

    def is_fp16_supported(self) -> bool:
        return True


class _Cuda(_Accelerator):
    _name = "cuda"

    def device_name(self, device_index: int | None = None) -> str:
        return "cuda" if device_index is None else f"cuda:{device_index}"

    def current_device_name(self) -> str:
        return self.device_name(torch.cuda.current_device())

    def communication_backend_name(self) -> str:
        return "nccl"

    def total_memory(self, device_index: int | None = None) -> int:
        return int(torch.cuda.get_device_properties(device_index).total_memory)


class _Cpu(_Accelerator):
    _name = "cpu"
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)

    def device_name(self, device_index: int | None = None) -> str:
        return "cpu"

    current_device_name = device_name

    def communication_backend_name(self) -> str:
        return "gloo"

    def is_bf16_supported(self) -> bool:
        return True

    def total_memory(self, device_index: int | None = None) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        """The process's peak stands for all four figures, and cannot be reset."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    memory_allocated = memory_reserved = max_memory_reserved = max_memory_allocated

    def empty_cache(self, device_index: int | None = None) -> None:
        """torch caches no memory on a CPU."""

    reset_peak_memory_stats = empty_cache

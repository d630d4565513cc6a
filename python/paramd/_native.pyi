"""The C++ client library; client/job.h has the contracts.

Tensors cross by DLPack: they must be contiguous and not require a gradient, and but for gradients
be on the CPU. Dtypes are torch's names without the prefix. Calls that wait release the GIL and obey
Ctrl-C.
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal, TypeAlias, TypedDict

import torch

_Part: TypeAlias = Literal["weight", "master", "first_moment", "second_moment"]
_Optimizer: TypeAlias = Literal["sgd", "sgd_momentum", "adam", "lion", "adagrad"]
# A tensor's index in the job, which of its arrays is meant, and the values.
_TensorData: TypeAlias = tuple[int, _Part, torch.Tensor]

class _SnapshotInfo(TypedDict):
    name: str
    step: int
    bytes: int

class _SnapshotTensor(TypedDict):
    names: list[str]
    shape: list[int]
    dtype: str
    trainable: bool

__version__: str

MAX_SHARDS: int

# Of the machine, or of the cgroup if that allows less.
def usable_cores() -> int: ...
def usable_memory_bytes() -> int: ...

class Error(RuntimeError): ...
class StepAborted(Error): ...

class TensorSpec:
    def __init__(
        self,
        *,
        name: str,
        aliases: Sequence[str],
        unexported_names: Sequence[str],
        shape: Sequence[int],
        dtype: str,
        group: int | None,  # None means frozen.
    ) -> None: ...

class JobSpec:
    def __init__(
        self,
        *,
        tensors: Sequence[TensorSpec],
        optimizer: _Optimizer | None,
        group_count: int,
        export_files: dict[str, str],
        offload_weights: bool,
        offload_optimizer: bool,
    ) -> None: ...

class JobPolicy:
    def __init__(
        self,
        *,
        snapshot_every_steps: int | None,
        snapshot_every_seconds: float | None,
        keep_snapshots: int | None,
        slot_timeout: float | None,
    ) -> None: ...

class Device:
    # `allocate` gives a tensor of so many bytes on the current stream. The CPU does not use it.
    def __init__(self, name: str, allocate: Callable[[int], torch.Tensor]) -> None: ...

class Group:
    lr: float
    weight_decay: float
    beta1: float
    beta2: float
    eps: float
    decoupled_decay: bool
    momentum: float
    nesterov: bool
    lr_decay: float
    def __init__(self) -> None: ...  # All zero.

class StepOutcome:
    @property
    def step(self) -> int: ...
    @property
    def grad_norm(self) -> float: ...
    @property
    def skipped(self) -> bool: ...
    @property
    def items(self) -> int: ...

class JobState:
    @property
    def step(self) -> int: ...
    @property
    def first_step(self) -> int: ...
    @property
    def tensor_steps(self) -> list[int]: ...
    @property
    def groups(self) -> list[Group]: ...
    @property
    def trainer_state(self) -> bytes: ...
    @property
    def after_step(self) -> bytes: ...
    @property
    def buffers(self) -> dict[str, torch.Tensor]: ...

class Contents:
    def __init__(
        self,
        tensors: Sequence[_TensorData],
        buffers: dict[str, torch.Tensor],
        tensor_steps: Sequence[int],
    ) -> None: ...

class SlotReport:
    def __init__(
        self,
        *,
        groups: Sequence[Group],
        max_grad_norm: float,
        loss_scale: float,
        items: int,
        trainer_state: bytes,
        changed_buffers: dict[str, torch.Tensor],
        data_orders: dict[str, str],
    ) -> None: ...

# core/snapshot/portable.h has the contracts.
class PortableSnapshot:
    def __init__(self, folder: Path) -> None: ...
    @staticmethod
    def copy(snapshot_dir: Path, job: str, name: str, into: Path) -> None: ...
    @staticmethod
    def is_at(folder: Path) -> bool: ...
    @property
    def optimizer(self) -> _Optimizer | None: ...
    @property
    def weights_only(self) -> bool: ...
    @property
    def tensors(self) -> list[_SnapshotTensor]: ...
    @property
    def state(self) -> JobState: ...
    def read(self, into: _TensorData) -> None: ...

# client/export_folder.h has the contracts. `read` is asked for one contiguous CPU tensor at a time.
def write_model_folder(
    directory: Path,
    texts: dict[str, str],
    tensors: Sequence[tuple[str, str, Sequence[int], bool]],  # Name, dtype, shape, is a parameter.
    read: Callable[[str], torch.Tensor],
    max_file_bytes: int = ...,
) -> None: ...

# core/checkpoint.h has the contracts.
def list_weight_files(path: Path) -> list[Path]: ...
def is_pickled(file: Path) -> bool: ...

# These need no attachment. A missing job has no state and no snapshots.
def read_job_state(address: str, job: str) -> JobState | None: ...  # With rank 0's trainer state.
def snapshot_names(address: str, job: str, with_automatic: bool = True) -> list[str]: ...
def job_names(address: str) -> list[str]: ...
def delete_job(address: str, job: str) -> None: ...

class Job:
    def __init__(
        self,
        *,
        address: str,
        credentials: str | None,
        name: str,
        spec: JobSpec,
        device: Device,
        # Called only to create the job, or to compare with one that may be left over. Each list is
        # used before the next is made.
        batches: Callable[[], Iterable[Sequence[_TensorData]]],
        rest: Contents,
        first_step: int,
        rank: int,
        world_size: int,
        resume: bool,
        transport: str,
        cache_bytes: int | None,
        timeout: float | None,  # Seconds.
        reconnect_timeout: float | None,
        policy: JobPolicy,
        notice: Callable[[str], None],
    ) -> None: ...
    # Has the tensor's shape and dtype. Writing to it may crash: it can be a read-only mapping.
    # `device` is the job's, and `stream` the cudaStream_t that uses or has produced the values.
    def fetch(self, tensor: int, device: Device, stream: int | None) -> torch.Tensor: ...
    def scatter(
        self, tensor: int, gradient: torch.Tensor, device: Device, stream: int | None
    ) -> None: ...
    def begin_step(self) -> None: ...
    def discard(self) -> None: ...
    def abandon(self) -> None: ...
    def finish_step(self, report: SlotReport) -> StepOutcome: ...
    # The step and the slot's index.
    def next_slot(self, per_step: int, until_step: int, seed: str) -> tuple[int, int] | None: ...
    def finish_slot(self, report: SlotReport) -> None: ...
    def leave_slots(self) -> None: ...
    def amend(
        self, step: int, after_step: bytes, changed_buffers: dict[str, torch.Tensor]
    ) -> bool: ...
    def rejoin(self) -> None: ...
    # Raises StepAborted for a rollback that no call has reported yet.
    def raise_rollback(self) -> None: ...
    def while_held(self, body: Callable[[], None]) -> None: ...
    def read(self, into: Sequence[_TensorData]) -> None: ...
    def read_state(self) -> JobState: ...
    def write(self, contents: Contents) -> None: ...
    def snapshot(self, name: str, wait: bool, weights_only: bool) -> _SnapshotInfo: ...
    def restore(self, name: str, weights_only: bool) -> _SnapshotInfo: ...
    def list_snapshots(self) -> list[_SnapshotInfo]: ...
    def delete_snapshot(self, name: str) -> None: ...
    def export(self, directory: str, dtype: str | None) -> None: ...
    # client/download.h has the contract.
    def download(self, name: str, into: Path, same_frozen: Path | None) -> None: ...
    def close(self) -> None: ...
    # For a reader, it may differ from the name that was asked for.
    @property
    def name(self) -> str: ...
    @property
    def cache_bytes(self) -> int: ...
    # Those that the job's trainers train, even if this one only reads.
    @property
    def trained_tensors(self) -> list[int]: ...
    @property
    def step(self) -> int: ...
    @property
    def last(self) -> StepOutcome | None: ...
    @property
    def in_mid_step(self) -> bool: ...
    @property
    def revision(self) -> int: ...
    @property
    def buffers_step(self) -> int: ...
    # How often the trainer has had to rejoin, and why it last did.
    @property
    def outages(self) -> tuple[int, str]: ...
    # By shard: the transport, and why "auto" could not have a faster one.
    @property
    def routes(self) -> list[tuple[str, str]]: ...
    # The fields of Traffic in client/job.h.
    @property
    def traffic(self) -> dict[str, int]: ...

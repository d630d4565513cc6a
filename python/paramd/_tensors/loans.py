"""Gives a lazy tensor's storage a real address during a call that may run native code."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from paramd._tensors.lazy import Source

# Without this, only Python's data_ptr() has the address. That serves Triton, but not C++.
_CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


@dataclass
class _Loan:
    """The values that a storage points at, for as long as any scope uses them."""

    source: Source
    generation: int
    values: Tensor
    storage: Any
    spare: Any  # It holds whichever the storage does not: the address, or the lack of one.
    users: int = 0
    streams: list[torch.Stream] = field(default_factory=list)  # Others that use the values.

    def swap(self) -> None:
        if _CAN_SWAP:
            self.storage._swap_data_ptr_(self.spare)


_lock = threading.RLock()
_loans: dict[int, _Loan] = {}  # By the id of the source.


class _PerThread(threading.local):
    scope: Scope | None = None


_thread = _PerThread()


class Scope:
    """A call of a module, or of an autograd function's forward or backward."""

    def __init__(self, owner: object = None) -> None:
        self.owner = owner
        self._lent: dict[tuple[int, int, int], tuple[Tensor, _Loan]] = {}

    def __enter__(self) -> Scope:
        self._outer, _thread.scope = _thread.scope, self
        return self

    def __exit__(self, *exception: object) -> None:
        _thread.scope = self._outer
        with _lock:
            for _, loan in self._lent.values():
                loan.users -= 1
                if not loan.users:
                    _end(loan)

    def lend(self, source: Source, storage: torch.UntypedStorage, detached: bool) -> Tensor:
        """Points `storage` at the source's values, and returns those. They must not be written."""
        # Values are ready only on the stream that they were read for.
        device = storage.device
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
        if lent := self._lent.get((id(source), source.generation, stream)):
            return lent[0]
        values = source.read(detached)
        with _lock:
            if (loan := _loans.get(id(source))) is None:
                address = torch._C._construct_storage_from_data_pointer(
                    values.data_ptr(), values.device, storage.nbytes()
                )
                loan = _loans[id(source)] = _Loan(
                    source, source.generation, values, storage, address
                )
                loan.swap()
            loan.users += 1
            self._lent[id(source), source.generation, stream] = (values, loan)
        return values


def current_scope() -> Scope | None:
    return _thread.scope


def record_stream(source: Source, stream: torch.Stream) -> None:
    """Keeps lent values until `stream` has used them. An operation reads for its own stream."""
    with _lock:
        if (loan := _loans.get(id(source))) is not None and loan.values.is_cuda:
            loan.streams.append(stream)


def recall_outdated() -> None:
    """Takes the addresses of values that have changed, so that using them is an error."""
    with _lock:
        for loan in list(_loans.values()):
            if loan.generation != loan.source.generation:
                _end(loan)


def _end(loan: _Loan) -> None:
    while loan.streams:
        torch.accelerator.current_stream(loan.values.device).wait_stream(loan.streams.pop())
    if _loans.get(id(loan.source)) is loan:
        del _loans[id(loan.source)]
        loan.swap()

"""Gives a lazy tensor's storage a real address during a call that may run native code.

Nothing stops a kernel from writing to an address. So it gets that of a private copy, which is
checked when the call ends.

Which parameters a kernel can use depends on how it asks for the address:
- Python's data_ptr(), which Triton calls, works inside any call of the model.
- With torch 2.12 or later, C++ code can use the parameters that an autograd.Function is given, in
  its forward and backward. If a library has stored `Function.apply` before `attach`, that forward
  gets only the running module's.
- C++ code can also use the running module's parameters, up to 1 GiB. A module that has computed on
  one with torch's operations counts as plain PyTorch, and gets no more loans.
- A kernel that is registered as a torch operator needs no loan, but its schema must declare what it
  writes.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from paramd._tensors.device import unobserved

if TYPE_CHECKING:
    from paramd._tensors.lazy import Source

# Without this, only Python's data_ptr() has the address. That serves Triton, but not C++.
_CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


class _Copy:
    """A source's values, and a second copy of them that shows whether a kernel has written."""

    def __init__(self, name: str, values: Tensor, stream: torch.Stream | None) -> None:
        self._name = name
        self._stream = stream or contextlib.nullcontext()
        with self._stream, unobserved():
            # `values` may be the shards' memory, which changes under a step that has become void.
            self._before = values.clone()
            self.values = self._before.clone()

    @_disable_dynamo
    def check_unwritten(self) -> None:
        """Raises at once on the CPU. On a GPU, Python does not wait, and the stream fails."""
        bits = getattr(torch, f"int{8 * self.values.itemsize}")  # A NaN does not equal itself.
        with self._stream, unobserved():
            torch._assert_async(
                (self.values.view(bits) == self._before.view(bits)).all(),
                # CUDA allows 255 characters.
                f"a kernel changed parameter '{self._name[-100:]}' in place, but it lives on the "
                "paramd shards. Give the kernel a clone(), and copy_() that back",
            )


@dataclass
class _Loan:
    """The values that a storage points at, for as long as any scope uses them."""

    source: Source
    generation: int
    pin: object
    thread: int
    stream: torch.Stream | None
    values: Tensor  # This keeps the address good, even if the scope that lent it has ended.
    storage: Any
    spare: Any  # It holds whichever the storage does not: the address, or the lack of one.
    users: int = 0
    is_computed_on: bool = False  # By one of torch's operations.
    streams: list[torch.Stream] = field(default_factory=list)  # Others that use the values.

    def swap(self) -> None:
        if _CAN_SWAP:
            self.storage._swap_data_ptr_(self.spare)


_lock = threading.Condition()  # It is notified when a loan ends.
_loans: dict[int, _Loan] = {}  # By the id of the source.


class _PerThread(threading.local):
    scope: Scope | None = None


_thread = _PerThread()


class Scope:
    """A call of a module, or of an autograd function's forward or backward."""

    def __init__(self, owner: object = None) -> None:
        self.owner = owner
        self._lent: dict[Hashable, tuple[_Copy, _Loan]] = {}

    def __enter__(self) -> Scope:
        self._outer, _thread.scope = _thread.scope, self
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        _thread.scope = self._outer
        if not (lent := self._lent.values()):
            return
        with _lock:
            for _, loan in lent:
                loan.users -= 1
                if not loan.users:
                    _end(loan)
        if failure is None:
            for copy, _ in lent:
                copy.check_unwritten()

    def computed_on(self) -> list[Source]:
        """Returns the lent sources that torch's operations have also computed on."""
        return [loan.source for _, loan in self._lent.values() if loan.is_computed_on]

    def lend(self, source: Source, storage: torch.UntypedStorage, detached: bool) -> Tensor:
        """Points `storage` at a copy of the source's values, and returns that."""
        # Values are ready only on the stream that they were read for.
        device = storage.device
        stream = torch.accelerator.current_stream(device) if device.type == "cuda" else None
        scope: Scope | None = self
        while scope is not None:
            if lent := scope._lent.get((id(source), source.generation, source.edition, stream)):
                return lent[0].values
            scope = scope._outer
        copy = _Copy(source.name, source.read(detached), stream)
        with _lock:
            # A storage has one address, so threads that read different steps take turns.
            _lock.wait_for(lambda: not _is_lent_for_another_step(source))
            if (loan := _loans.get(id(source))) is None:
                address = torch._C._construct_storage_from_data_pointer(
                    copy.values.data_ptr(), device, storage.nbytes()
                )
                loan = _loans[id(source)] = _Loan(
                    source=source,
                    generation=source.generation,
                    pin=source.pin,
                    thread=threading.get_ident(),
                    stream=stream,
                    values=copy.values,
                    storage=storage,
                    spare=address,
                )
                loan.swap()
            elif stream is not None and loan.stream is not None and stream != loan.stream:
                stream.wait_stream(loan.stream)
                loan.streams.append(stream)
            loan.users += 1
            self._lent[id(source), source.generation, source.edition, stream] = (copy, loan)
        return copy.values


def current_scope() -> Scope | None:
    return _thread.scope


def note_computed_on(source: Source) -> None:
    if (loan := _loans.get(id(source))) is not None:
        loan.is_computed_on = True


def record_stream(source: Source, stream: torch.Stream) -> None:
    """Keeps lent values until `stream` has used them. An operation reads for its own stream."""
    with _lock:
        if (loan := _loans.get(id(source))) is not None and loan.values.is_cuda:
            loan.streams.append(stream)


def recall_outdated() -> None:
    """Takes the addresses of values that have changed, so that using them is an error."""
    with _lock:
        for loan in list(_loans.values()):
            if loan.pin is None and loan.generation != loan.source.generation:
                _end(loan)


def recall(source: Source) -> None:
    """Does the same for a source that is about to be written to."""
    with _lock:
        if (loan := _loans.get(id(source))) is not None:
            loan.is_computed_on = True
            _end(loan)


def _is_lent_for_another_step(source: Source) -> bool:
    loan = _loans.get(id(source))
    return loan is not None and loan.pin != source.pin and loan.thread != threading.get_ident()


def _end(loan: _Loan) -> None:
    while loan.streams and loan.stream is not None:
        loan.stream.wait_stream(loan.streams.pop())
    if _loans.get(id(loan.source)) is loan:
        del _loans[id(loan.source)]
        loan.swap()
        _lock.notify_all()

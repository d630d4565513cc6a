"""What this process has written into its parameters, and the job does not have yet.

A write changes a private copy, which reads then see. It leaves as a patch with the next step.

Until then it dies with the process, and a reader's writes never leave. An aborted step undoes
the writes that the loop will make again. `p.data = x` takes the values of `x`, and later changes to
`x` need not reach `p`.
"""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from paramd import _native
from paramd._native import Phase
from paramd._tensors.device import unobserved
from paramd._tensors.loans import current_scope


class Writes:
    """Parameters are known by their indices."""

    def __init__(self, native: _native.Job, fetch: Callable[[int], Tensor]) -> None:
        self.copies: dict[int, Tensor] = {}
        self.editions: Counter[int] = Counter()
        self.thread: int | None = None  # The one that has written last.
        self._native = native
        self._fetch = fetch
        self._digests: dict[int, Tensor] = {}  # Of the job's values, when each copy was made.
        # The copies as they were before the step wrote to them. None stands for no copy.
        self._before_step: dict[int, Tensor | None] = {}
        self._sent: set[int] = set()

    def writable(self, index: int, replacement: Tensor | None = None) -> Tensor:
        """Returns the copy. A `replacement` becomes the copy, and the old one is left as it is."""
        earlier, self.thread = self.copies.get(index), threading.get_ident()
        with _quietly():
            # A loop that computes an aborted step again will make such a write again.
            if current_scope() is None and self._native.phase in (Phase.IDLE, Phase.FORWARD):
                self._before_step.pop(index, None)
            elif index not in self._before_step:
                self._before_step[index] = None if earlier is None else earlier.clone()
            if earlier is None:
                values = self._fetch(index)
                self._digests[index] = _digest(values)
                earlier = values.clone() if replacement is None else replacement
        self.copies[index] = earlier if replacement is None else replacement
        self.editions[index] += 1
        return self.copies[index]

    def changed(self) -> list[int]:
        """Lists the copies that differ from the job's values."""
        with _quietly():
            return [
                index
                for index, values in self.copies.items()
                if not torch.equal(bits_of(values), bits_of(self._fetch(index)))
            ]

    def send(self) -> None:
        """Sends the patches that the open attempt lacks."""
        for index in self.changed() if self.copies.keys() - self._sent else ():
            if index not in self._sent:
                self._native.patch((index, "weight", self.copies[index].cpu()))
        self._sent.update(self.copies)

    def mark_unsent(self) -> None:
        self._sent.clear()

    def drop(self, indices: Iterable[int] | None = None) -> None:
        """Lets reads see the job's values again. The default is all parameters."""
        for index in list(self.copies if indices is None else indices):
            self._show(index, None)
            self._before_step.pop(index, None)
            self._digests.pop(index, None)
            self._sent.discard(index)

    def drop_overwritten(self) -> None:
        """Drops the copies of the weights that someone else has changed since."""
        with _quietly():
            self.drop([n for n in self.copies if _digest(self._fetch(n)) != self._digests[n]])

    def drop_written_back(self) -> None:
        """Drops the copies that are as they began, so that they hide no newer values."""
        with _quietly():
            self.drop([n for n, each in self.copies.items() if _digest(each) == self._digests[n]])

    def undo_step(self) -> None:
        """Undoes the writes that were made inside the model's calls, or after a backward pass."""
        with _quietly():
            for index, values in self._before_step.items():
                self._show(index, None if values is None else values.clone())
        self._before_step = {}

    @contextlib.contextmanager
    def temporarily(self, shown: Mapping[int, Tensor] | None = None) -> Iterator[None]:
        """Lets the body see `shown`, or else the step's first values. Its writes do not last."""
        copies, before_step, sent = dict(self.copies), dict(self._before_step), set(self._sent)
        if shown is None:
            self.undo_step()
        with _quietly():
            for index, values in self.copies.items():
                self.copies[index] = values.clone()
        for index, values in (shown or {}).items():
            self._digests.setdefault(index, _digest(values))
            self._show(index, values)
        try:
            yield
        finally:
            for index in self.copies.keys() | copies.keys():
                self._show(index, copies.get(index))
            self._before_step, self._sent = before_step, sent & self._sent

    def _show(self, index: int, values: Tensor | None) -> None:
        self.editions[index] += 1
        if values is None:
            self.copies.pop(index, None)
        else:
            self.copies[index] = values


def with_changes(master: Tensor, written: Tensor) -> Tensor:
    """Returns the master with the elements of `written` that differ from its own rounded ones."""
    is_kept = bits_of(master.to(written.dtype)) == bits_of(written)
    return torch.where(is_kept, master, written.to(master.dtype))


def bits_of(values: Tensor) -> Tensor:
    """Unlike the values, these are equal for a NaN and different for the two zeros."""
    return values.view(getattr(torch, f"int{8 * values.itemsize}"))


def _digest(values: Tensor) -> Tensor:
    # A sum of integers is exact, and the second one depends on the elements' order.
    bits = bits_of(values).flatten()
    return bits.sum() + (bits[1:] ^ bits[:-1]).sum()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with unobserved(), torch.inference_mode(False), torch.no_grad():
        yield

"""Computes an aborted step again, inside optimizer.step(), so that the framework sees no fault.

An outage interrupts no pass. So when a step is aborted, the script has already logged and counted
all that an unbroken run would have, and only the gradients are missing. The micro-batches run again
from the state in which they began, and then the state that they first left is put back.

That state is the attributes of the trainer, the model and the callbacks. Other effects, such as a
print or a global counter, happen twice. A step that cannot be repeated exactly is ruled out, with a
reason, and its StepAborted reaches the script.
"""

from __future__ import annotations

import contextlib
import copy
import logging
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from paramd._frameworks.memento import Memento
from paramd._frameworks.ranks import all_agree
from paramd._job import Job
from paramd._model.buffers import same_bits
from paramd._model.gradients import Work
from paramd._native import Lag, StepAborted
from paramd._step import randomness

_logger = logging.getLogger("paramd")

_CHANGES_TOO_MUCH = "it changes a local parameter or a large tensor in place"


@dataclass
class _MicroBatch:
    repeat: Callable[[], object]
    generators: bytes


@dataclass
class _Record:
    owners: Sequence[object]
    ignored: Sequence[object]
    before: Memento
    # An abort can come inside an operation on a gradient, where torch has switched autograd off.
    dispatch: tuple[Any, Any] = field(
        default_factory=lambda: (
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
        )
    )
    micro_batches: list[_MicroBatch] = field(default_factory=list)
    losses: list[Tensor] = field(default_factory=list)


class OpenStep:
    """The micro-batches since the last step. If an adapter records none, aborts reach the loop."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._device = job._layout.device
        self._record: _Record | None = None
        self._obstacle: str | None = None  # Why this step cannot be repeated.
        self._is_in_micro_batch = False

    def add_micro_batch(
        self, repeat: Callable[[], object], owners: Sequence[object], ignored: Sequence[object] = ()
    ) -> None:
        """Comes before a micro-batch. `repeat` must run its forward and backward, and log nothing.

        The micro-batch may change what `owners` hold, as a `Memento` of them understands it.
        """
        self._job._stepper.repeat_step = self._repeat
        if self._record is None and self._obstacle is None:
            try:
                # This is paid at every step. If it misses something that matters, losses differ.
                self._record = _Record(owners, ignored, Memento(owners, ignored, is_thorough=False))
            except Exception as error:  # Any object may be there, and must not stop the training.
                self.rule_out(f"the script's state cannot be copied: {error!r}")
        if self._record is not None:
            self._record.micro_batches.append(_MicroBatch(repeat, randomness.save(self._device)))

    @contextlib.contextmanager
    def micro_batch(
        self, repeat: Callable[[], object], owners: Sequence[object], ignored: Sequence[object] = ()
    ) -> Iterator[None]:
        """Adds a micro-batch and surrounds it. A step that is taken inside is not repeated."""
        self.add_micro_batch(repeat, owners, ignored)
        self._is_in_micro_batch = True
        try:
            yield
        finally:
            self._is_in_micro_batch = False

    @property
    def is_empty(self) -> bool:
        return self._record is None

    def note_loss(self, loss: Tensor) -> None:
        """Call it in both runs of a micro-batch. Equal losses show that the second is the same."""
        if self._record is not None:
            self._record.losses.append(loss.detach().clone())

    def rule_out(self, obstacle: str) -> None:
        """Says why this step cannot be repeated, and lets go of its micro-batches."""
        self._record, self._obstacle = None, obstacle

    def forget(self) -> None:
        """Call it once the step has been taken or given up."""
        self._record = self._obstacle = None

    def _repeat(self, abort: StepAborted) -> bool:
        """Returns whether the step's gradients have been sent again. All ranks answer alike."""
        native, gradients = self._job._native, self._job._gradients
        native.rejoin()
        if native.lag is not Lag.NONE:  # Every rank finds out by itself that the job has gone back.
            self.forget()
            return False
        expected = gradients.work()
        gradients.clear()
        obstacle = self._find_obstacle()
        if self._all_ranks_agree(obstacle is None):
            _logger.warning("job '%s' computes a step again: %s", self._job.name, abort)
            if (obstacle := self._run_again(expected)) is None:
                return True
            native.abandon()
            gradients.clear()
            self._all_ranks_agree(False)
        self.forget()
        obstacle = obstacle or "another rank has failed, or cannot repeat it"
        abort.add_note(f"The step is not computed again in place, because {obstacle}.")
        return False

    def _find_obstacle(self) -> str | None:
        if not self._job._weights.has_lost_nothing():
            return "the script has just written to the job, which a rollback may have undone"
        if self._is_in_micro_batch:
            return "the script steps the optimizer, or uses .grad, inside its training step"
        if self._record is None:
            return self._obstacle or "it has no micro-batch"
        if not self._record.before.can_restore():
            return _CHANGES_TOO_MUCH
        return None

    def _all_ranks_agree(self, can_repeat: bool) -> bool:
        """Micro-batches may have collectives, so either all ranks repeat them or none does.

        A rank that rejoined before it began the step is not aborted, and would wait for its
        outcome. So the job's attempts are made void until every rank has come here.
        """
        return all_agree(can_repeat, while_waiting=self._job._gradients.void_attempt)

    def _run_again(self, expected: Work) -> str | None:
        """Returns how the second run differs from the first, if it does."""
        record = self._record
        assert record is not None
        after = Memento(record.owners, record.ignored, is_thorough=True)
        generators = randomness.save(self._device)
        losses, record.losses = record.losses, []
        # Reading the state brings the news of the last attempt that another rank has made void.
        self._job._native.read_state()
        self._job._weights.invalidate()
        try:
            record.before.restore()
            with (
                self._job._weights.writes.temporarily(),
                self._job._stepper.figures.paused(),
                torch._C._ForceDispatchKeyGuard(*record.dispatch),
                torch.enable_grad(),
            ):
                for each in record.micro_batches:
                    randomness.load(each.generators, self._device)
                    each.repeat()
        finally:
            after.restore()
            randomness.load(generators, self._device)
        if len(losses) != len(record.losses) or not all(map(same_bits, losses, record.losses)):
            return "its losses come out differently"
        if not self._job._gradients.resume(expected):
            return "the script changes gradients outside its training step"
        if not after.can_restore():
            return _CHANGES_TOO_MUCH
        return None


def tensors_in(batch: object) -> Iterator[Tensor]:
    """Looks into mappings too that torch does not know, such as a tokenizer's output."""
    for leaf in tree_leaves(batch):
        if isinstance(leaf, Tensor):
            yield leaf
        elif isinstance(leaf, Mapping):
            yield from tensors_in(dict(leaf))


def bytes_of(batch: object) -> int:
    return sum(each.numel() * each.element_size() for each in tensors_in(batch))


def with_own_containers(batch: Any) -> Any:
    """Copies a batch but not its tensors. A training step may pop its labels, for instance."""
    if type(batch) in (list, tuple):
        return type(batch)(map(with_own_containers, batch))
    if not isinstance(batch, dict | UserDict):
        return batch
    try:
        own = copy.copy(batch)
        for key, value in batch.items():
            if (inner := with_own_containers(value)) is not value:
                own[key] = inner
    except Exception:  # A subclass may refuse. If the batch then changes, the losses differ.
        return batch
    return own

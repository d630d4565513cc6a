"""Gradients go to the shards as backward produces them. This keeps track of what went, and of what
`.grad` would hold in plain PyTorch. The shards keep no gradient past its step.
"""

from __future__ import annotations

import dataclasses
import enum
import math
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from paramd._model.remote_gradient import (
    GradientSource,
    RemoteGradient,
    expect_all_ranks_to_clip,
    owner_of,
)
from paramd._model.sums import Edit, Sums
from paramd._model.weights import Weights
from paramd._native import Error, StepAborted
from paramd._tensors.lazy import LOCAL_GRAD, LazyTensor, own_values


class _State(enum.Enum):
    LOCAL = enum.auto()  # None, or a tensor that the user assigned.
    ZEROS = enum.auto()
    SENT = enum.auto()  # A gradient for the coming step.
    APPLIED = enum.auto()  # The gradient of an earlier step, perhaps with more added.
    LOST = enum.auto()  # A gradient that a failed step or this trainer's own write dropped.


@dataclasses.dataclass
class Work:
    """What a loop has done to its gradients, which computing a step again must arrive at."""

    history: tuple[int, int | None]  # What backward must do again. The rest is put back.
    states: dict[Gradient, _State]
    edits: dict[int, Edit]
    replacements: dict[int, Tensor]
    loss_scale: float | None
    unscaled: set[int]
    overflow_flags: dict[int, Tensor]


class Gradients:
    """The gradients of this trainer's slot."""

    def __init__(self, weights: Weights, world_size: int) -> None:
        self.weights = weights
        self.has_other_ranks = world_size > 1
        if self.has_other_ranks:
            expect_all_ranks_to_clip()
        self.sums = Sums(weights, lambda: self.trained)
        self.trained: dict[int, Gradient] = {}  # By index, in ascending order.
        self.overflow_flags: dict[int, Tensor] = {}  # GradScaler's, by the tensors that they cover.
        self.overflowed: set[int] = set()  # GradScaler has been told so, whatever the loop does.
        # It is called before a step's first gradient, while the job can still grow.
        self.on_first_gradient: Callable[[], None] = lambda: None
        self.on_discard: Callable[[], None] = lambda: None
        self._items: int | None = None
        self._sent: set[Gradient] = set()
        self._taken: set[Gradient] = set()  # Their optimizer has stepped, but another has not.
        self._history = 0  # A digest of what has been sent, in any order.
        self._before_step: Work | None = None

    def watch(self, indices: Iterable[int]) -> None:
        """Takes the gradients of the optimizers' parameters. A frozen one may be thawed later."""
        for index in indices:
            parameter = self.weights.parameters[index]
            gradient = parameter._gradient
            if not isinstance(gradient, Gradient) or gradient.gradients is not self:
                gradient = Gradient(self, index)
            if self.weights.entries[index].group is not None:
                self.trained[index] = gradient
        self.trained = dict(sorted(self.trained.items()))

    @property
    def items(self) -> int | None:
        return self._items

    @items.setter
    def items(self, count: int | None) -> None:
        if count != self._items:
            self._items = count
            self.weights.native.count_items(1 if count is None else count)

    @property
    def digest(self) -> int:
        """Changes with each gradient that backward sends."""
        return self._history

    def any_sent(self) -> bool:
        return bool(self._sent or self._taken)

    def any_applied(self) -> bool:
        return any(each.state is _State.APPLIED for each in self.trained.values())

    def may_have(self, gradient: Gradient) -> bool:
        """Whether another rank may have a gradient that this one lacks."""
        is_open = self._sent and gradient not in self._taken and gradient.index in self.trained
        if not (self.has_other_ranks and is_open) or self.weights.in_slots:
            return False
        return not self.sums.is_known_to_lack(gradient.index)

    # Backward, and what a loop does after it

    def send(self, gradient: Gradient, values: Tensor) -> None:
        if gradient.index in self.sums.unscaled:
            raise Error(
                f"parameter '{gradient.name}' got a gradient after GradScaler.unscale_(); "
                "call that after the step's last backward pass"
            )
        self._reopen()
        self._scatter(gradient, values)

    def prepare_to_use(self, gradient: Gradient) -> None:
        """Comes before the loop reads or edits a sum."""
        if self.weights.in_slots:
            raise Error(
                f"the gradient of '{gradient.name}' is not whole within one of job.slots(). To "
                "clip, pass max_grad_norm= to paramd.attach; to see or change this slot's part, "
                "use parameter.register_hook()"
            )
        self.weights.check_open(f"the gradient of '{gradient.name}'")
        # Ranks may have zeros for different tensors, and could not send them alone later.
        if not (self.sums.are_closed or self.sums.edits):
            self._send_zeros(self.trained.values())

    def replace(self, gradient: Gradient, values: Tensor) -> None:
        self.prepare_to_use(gradient)
        self.sums.replace(gradient.index, values)
        self._sent.add(gradient)
        gradient.state = _State.SENT

    def withdraw(self, gradient: Gradient, state: _State) -> None:
        """Takes a gradient out of the sums. Taking the last one drops the attempt."""
        if self._sent == {gradient} and not self._taken:
            try:
                self.weights.native.discard()
            except Error:
                # The shards still have all the gradients, as after an interrupted step.
                for kept in map(self.trained.__getitem__, self.sums.edits):
                    kept.state = _State.SENT
                    self._sent.add(kept)
                self.sums.edits = {}
                raise
            self._reset()
            self.on_discard()
        else:
            if not self.weights.in_slots:
                self.prepare_to_use(gradient)
            self.sums.drop(gradient.index)
        self._sent.discard(gradient)
        gradient.state = state

    def note(self, gradient: Gradient, event: str) -> None:
        self._history += hash((gradient.index, event))

    def _scatter(self, gradient: Gradient, values: Tensor) -> None:
        self.note(gradient, "sent")
        self._sent.add(gradient)
        gradient.state = _State.SENT
        self.weights.scatter(gradient.index, values)

    def _send_zeros(self, gradients: Iterable[Gradient]) -> None:
        for gradient in gradients:
            if gradient.state is _State.ZEROS:
                self._reopen()
                self._scatter(gradient, gradient.zeros())

    def _reopen(self) -> None:
        """Lets the sums take gradients again, once they are as the loop has made them."""
        sums = self.sums
        if not (sums.are_closed or sums.edits):
            return
        self._check_no_slot_edits()
        if sums.edits:
            self._history += hash(frozenset(sums.edits))
        try:
            self.weights.native.reopen(sums.listed_edits())
        except BaseException:
            self.give_up()
            raise
        replacements, sums.replacements, sums.edits = sums.replacements, {}, {}
        sums.mark_open()
        for index, values in replacements.items():
            # The step divides by all ranks' items, and so averages what they have put there.
            factor = (1 if self._items is None else self._items) * sums.loss_scale_of(index)
            self.weights.scatter(index, values.float() * factor)

    def _check_no_slot_edits(self) -> None:
        if self.sums.edits and self.weights.in_slots:
            raise Error(
                f"the gradient of '{self.trained[min(self.sums.edits)].name}' was cleared, but "
                "other slots share it; to leave a parameter out, set requires_grad=False"
            )

    # The step

    def flush(self, indices: Collection[int]) -> None:
        """Sends those that backward has not. Raises unless their sums are then the plain ones."""
        if self.weights.native.is_void:
            return  # Finishing the step will report that it is void.
        due = [x for x in map(self.trained.get, indices) if x is not None and x not in self._taken]
        for gradient in due:
            if gradient.state is _State.LOST:
                self.weights.native.abandon()
                raise StepAborted(
                    f"the gradient of '{gradient.name}' was dropped by a write, a restore or a "
                    "failed step; compute the step again"
                )
            if gradient.state is _State.APPLIED:
                raise Error(
                    f"the gradient of '{gradient.name}' was not cleared after the last step. Plain "
                    "PyTorch would apply it again, but the shards no longer have it: call "
                    "optimizer.zero_grad() between steps"
                )
        self._check_no_slot_edits()
        for index in self.overflowed.intersection(indices):
            self.sums.scale(index, math.nan)  # The loop may have hidden it, but the step must skip.
        if self.sums.edits and self._before_step is None:
            self._before_step = self.work()
        if self.sums.replacements:
            self._reopen()
        self._send_zeros(due)
        for gradient in due:
            gradient.send_assigned()

    def take(self, indices: Collection[int]) -> None:
        """Keeps the flushed gradients for the step, whatever the loop does to `.grad` meanwhile."""
        for gradient in filter(None, map(self.trained.get, indices)):
            self._taken.add(gradient)
            self._sent.discard(gradient)
            if gradient.state is _State.SENT:
                gradient.state = _State.APPLIED

    def any_rank_has(self, indices: Collection[int]) -> bool:
        """Whether one of those has a gradient for the coming step. It may wait for the others."""
        listed = [self.trained[index] for index in indices if index in self.trained]
        if any(x.is_assigned or x.state in (_State.SENT, _State.ZEROS) for x in listed):
            return True
        if not (self.has_other_ranks and self.any_sent()):
            return False
        self.sums.close_for_all()
        return not all(self.sums.is_known_to_lack(each.index) for each in listed)

    def leave_out_all_but(self, indices: Collection[int]) -> dict[int, Tensor]:
        """Comes before a step for which some optimizers have not stepped. Returns their gradients,
        for `give_back`."""
        sums, others = self.sums, sorted(self.trained.keys() - indices)
        kept = {}
        if self.any_sent() and not self.weights.native.is_void:
            sums.close_for_all()
            for index in others:
                if not sums.is_known_to_lack(index):
                    kept[index] = sums.read(index) * sums.loss_scale_of(index)
        for index in others:
            sums.drop(index)
        return kept

    def give_back(self, kept: dict[int, Tensor]) -> None:
        """Each rank sends the average again, if the loop steps without clearing it."""
        for index, values in kept.items():
            gradient = self.trained[index]
            gradient.clear()
            gradient.assign(values)

    def report_overflow(self, indices: Collection[int]) -> None:
        """Sets GradScaler's flag now, since it will be read before a step can set it."""
        for index in indices:
            if (flag := self.overflow_flags.get(index)) is not None:
                norm = self.trained[index].norm(2, may_be_alone=False) if self.is_open(index) else 0
                if not math.isfinite(norm or 0):
                    flag.fill_(1)
                    self.overflowed.add(index)

    def is_open(self, index: int) -> bool:
        gradient = self.trained.get(index)
        return gradient is not None and gradient.is_in_sums() and not self.weights.in_slots

    def mark_applied(self, skipped: bool) -> None:
        for flag in {id(flag): flag for flag in self.overflow_flags.values()}.values():
            flag.fill_(skipped)
        for gradient in self._sent:
            gradient.state = _State.APPLIED
        self._reset()

    # Faults

    def work(self) -> Work:
        sums = self.sums
        return self._before_step or Work(
            history=(self._history, self._items),
            states={self.trained[n]: self.trained[n].state for n in sums.edits},
            edits=dict(sums.edits),
            replacements=dict(sums.replacements),
            loss_scale=sums.loss_scale,
            unscaled=set(sums.unscaled),
            overflow_flags=self.overflow_flags,
        )

    def resume(self, work: Work) -> bool:
        """Puts the edits back, unless backward has done something else this time."""
        if work.history != (self._history, self._items):
            return False
        sums = self.sums
        sums.edits, sums.replacements = dict(work.edits), dict(work.replacements)
        sums.loss_scale, sums.unscaled = work.loss_scale, set(work.unscaled)
        self.overflow_flags = work.overflow_flags
        for gradient, state in work.states.items():
            gradient.state = state
            (self._sent.add if state is _State.SENT else self._sent.discard)(gradient)
        return True

    def void_attempt(self) -> None:
        """Aborts the step for all ranks that have sent a gradient. This rank must have none."""
        smallest = min(self.trained, key=lambda index: self.weights.parameters[index].numel())
        # Only a rank that has sent something can give up an attempt.
        self.weights.scatter(smallest, self.trained[smallest].zeros())
        self.weights.native.abandon()

    def mark_aborted(self) -> None:
        """The loop is being told that the gradients are gone."""
        for gradient in self.trained.values():
            if gradient.state in (_State.SENT, _State.LOST) or gradient in self._taken:
                gradient.state = _State.LOCAL
        self._reset()

    def clear(self) -> None:
        """Does what zero_grad() does after a step, for a slot that is finished or left."""
        self._reset()
        for gradient in self.trained.values():
            gradient.clear()

    def give_up(self) -> None:
        """Drops what has been sent, as when this trainer has written to the job or restored it."""
        if self.any_sent():
            self.mark_lost()
            self.weights.native.abandon()

    def mark_lost(self) -> None:
        """The shards have dropped the gradients, and the loop may not know."""
        if self.any_sent():
            for gradient in self._sent | self._taken:
                gradient.state = _State.LOST
            self._reset()

    def _reset(self) -> None:
        sums = self.sums
        self._sent, self._taken, self._history, self._before_step = set(), set(), 0, None
        sums.edits, sums.replacements, sums.loss_scale, sums.unscaled = {}, {}, None, set()
        sums.mark_open()
        self.weights.writes.mark_unsent()
        self.items = None
        self.overflow_flags, self.overflowed = {}, set()


class Gradient:
    """The gradient of one of the optimizers' parameters."""

    def __init__(self, gradients: Gradients, index: int) -> None:
        self.gradients = gradients
        self.index = index
        self.state = _State.LOCAL
        self._sums = gradients.sums
        self._parameter = parameter = gradients.weights.parameters[index]
        self.name = parameter._source.name
        self._handle: RemoteGradient | None = None
        self._own_references = 0
        # The user may hold the tensor in `.grad`, and change it while it is being sent.
        self.is_assigned = parameter.grad is not None
        parameter._gradient = self

        # This hook goes first, so that no other hook takes one pass's gradient for the sum.
        is_thawed = parameter.requires_grad
        parameter.requires_grad_(True)
        own = parameter.register_post_accumulate_grad_hook(_after_accumulation).id  # type: ignore[no-untyped-call]
        parameter.requires_grad_(is_thawed)
        hooks: Any = parameter._post_accumulate_grad_hooks
        for key in [key for key in hooks if key != own]:
            hook = hooks.pop(key)
            if hook is not _after_accumulation:  # A closed job may have left one.
                hooks[key] = hook

    def send_accumulated(self) -> None:
        gradients = self.gradients
        if gradients.weights.owed:
            gradients.weights.finish_step()
        if self.state not in (_State.APPLIED, _State.LOST) and not gradients.any_sent():
            gradients.on_first_gradient()
        if self.index in gradients.trained and (values := self._take_local()) is not None:
            gradients.send(self, values)

    def send_assigned(self) -> None:
        if self.is_assigned and (values := self._take_local()) is not None:
            self.gradients.send(self, values)

    def _take_local(self) -> Tensor | None:
        values: Tensor | None = LOCAL_GRAD.__get__(self._parameter)
        if values is None:
            return None
        LOCAL_GRAD.__set__(self._parameter, None)
        if self.state in (_State.APPLIED, _State.LOST):
            return None  # The sum will be cleared or refused.
        if values.layout is not torch.strided:
            values = values.to_dense()
        elif self.is_assigned or type(values) is not Tensor:
            values = values.clone()
        self.is_assigned = False
        return values.detach().contiguous()

    def zeros(self) -> Tensor:
        like = self._parameter
        with torch.inference_mode(False):
            return torch.zeros(like.shape, dtype=like.dtype, device=like.device)

    def clear(self) -> None:
        LOCAL_GRAD.__set__(self._parameter, None)
        self.state, self.is_assigned = _State.LOCAL, False

    # What `.grad` shows

    @property
    def is_remote(self) -> bool:
        if self.state is not _State.LOCAL:
            return True
        is_unused = not self.is_assigned and self._parameter.requires_grad
        return is_unused and self.gradients.may_have(self)

    @property
    def placeholder(self) -> RemoteGradient:
        if self._handle is None:
            like = self._parameter
            with torch.inference_mode(False):
                self._handle = RemoteGradient.create(
                    GradientSource(self), like.shape, like.dtype, like.device
                )
            self._own_references = self._count_references()
        return self._handle

    def _count_references(self) -> int:
        assert self._handle is not None
        return sys.getrefcount(self._handle) + sys.getrefcount(self._handle._source)

    def _let_go_of_handle(self, kept: Tensor | None = None) -> None:
        """A loop that still holds the old `.grad` must find its values there."""
        if self._handle is None or self._count_references() <= self._own_references:
            return
        if kept is None and self.is_remote and self.state not in (_State.APPLIED, _State.LOST):
            kept = None if self.gradients.weights.in_slots else self.read().clone()
        source, self._handle = self._handle._source, None
        source.owner, source.kept = None, kept

    @_disable_dynamo
    def assign(self, values: Tensor | None) -> None:
        if owner_of(values) is self and self.is_remote:
            return
        if isinstance(values, LazyTensor):
            values = own_values(values)
        is_in_sums = self.is_in_sums()
        is_unused = self.state is _State.LOCAL and not self.is_assigned and self._sums.are_closed
        if is_unused and self.gradients.has_other_ranks and not is_in_sums:
            # The loop has probably computed this from a `.grad` that no rank had a gradient for.
            values = values if values is not None and values.any() else None
        LOCAL_GRAD.__set__(self._parameter, values)  # This checks the shape and the dtype.
        if is_in_sums:
            LOCAL_GRAD.__set__(self._parameter, None)
        self._let_go_of_handle()
        if not is_in_sums:
            self.state, self.is_assigned = _State.LOCAL, values is not None
            if self.is_assigned:
                self.gradients.note(self, "assigned")
        elif values is None:
            self.gradients.withdraw(self, _State.LOCAL)
        else:
            self.gradients.replace(self, own_values(values))

    def is_in_sums(self) -> bool:
        if self.state in (_State.LOCAL, _State.ZEROS):
            return not self.is_assigned and self.gradients.may_have(self)
        return self.state is _State.SENT

    def _prepare_to_use(self) -> bool:
        """Returns False if the gradient is known to be zeros."""
        if self.state in (_State.APPLIED, _State.LOST):
            raise Error(
                f"the gradient of '{self.name}' has gone with its step, since the paramd shards "
                "keep none; use .grad before optimizer.step(), and clear it afterwards"
            )
        if not self.is_in_sums():
            return False
        self.gradients.prepare_to_use(self)
        return True

    def read(self) -> Tensor:
        return self._sums.read(self.index) if self._prepare_to_use() else self.zeros()

    def writable(self) -> Tensor:
        if self.index in self._sums.replacements and self._prepare_to_use():
            return self._sums.replacements[self.index]
        with torch.inference_mode(False):
            values = self.read().clone()
        if self.is_in_sums() or (self.state is _State.ZEROS and self.gradients.any_sent()):
            self.gradients.replace(self, values)
        elif self.state is _State.ZEROS:
            self._let_go_of_handle(values)
            self.assign(values)
        return values  # Plain PyTorch would have had no gradient here to change.

    def zero(self) -> None:
        if self.is_in_sums():
            was_sent = self.state is not _State.LOCAL
            self.gradients.withdraw(self, _State.ZEROS if was_sent else _State.LOCAL)
        elif self.state is not _State.LOCAL:
            self.state = _State.ZEROS

    def scale(self, factor: float) -> bool:
        if self._prepare_to_use():
            self._sums.scale(self.index, factor)
        return True

    def clamp(self, low: float, high: float) -> bool:
        return self._prepare_to_use() and self._sums.clamp(self.index, low, high)

    def norm(self, order: float, may_be_alone: bool = True) -> float | None:
        return self._sums.norm(self.index, order, may_be_alone) if self._prepare_to_use() else None

    def unscale(self, loss_scale: float, overflow_flag: Tensor) -> None:
        self.gradients.overflow_flags[self.index] = overflow_flag
        if loss_scale != 1:  # The loop itself unscales, and may then leave the step out.
            self._sums.unscale(self.index, loss_scale)
            self.gradients.report_overflow([self.index])


@_disable_dynamo
def _after_accumulation(parameter: LazyTensor) -> None:
    # This is no method, because the garbage collector cannot see through torch's hold on a hook.
    # A hook that referred to the job would keep it attached for ever.
    assert parameter._gradient is not None
    parameter._gradient.send_accumulated()

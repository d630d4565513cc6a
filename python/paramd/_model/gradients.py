"""Gradients go to the shards as backward produces them. This keeps track of what went, and of what
the loop did to it afterwards. The shards keep no gradient past its step.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable

from torch import Tensor

from paramd._model.gradient import Gradient, State
from paramd._model.remote_gradient import expect_all_ranks_to_clip
from paramd._model.sums import Edit, Sums
from paramd._model.weights import Weights
from paramd._native import Error, StepAborted


@dataclasses.dataclass
class Work:
    """What a loop has done to its gradients, which computing a step again must arrive at."""

    history: tuple[int, int | None]  # What backward must do again. The rest is put back.
    states: dict[Gradient, State]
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
        return any(each.state is State.APPLIED for each in self.trained.values())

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
        gradient.state = State.SENT

    def withdraw(self, gradient: Gradient, state: State) -> None:
        """Takes a gradient out of the sums. Taking the last one drops the attempt."""
        if self._sent == {gradient} and not self._taken:
            try:
                self.weights.native.discard()
            except Error:
                # The shards still have all the gradients, as after an interrupted step.
                for kept in map(self.trained.__getitem__, self.sums.edits):
                    kept.state = State.SENT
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
        gradient.state = State.SENT
        self.weights.scatter(gradient.index, values)

    def _send_zeros(self, gradients: Iterable[Gradient]) -> None:
        for gradient in gradients:
            if gradient.state is State.ZEROS:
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
            if gradient.state is State.LOST:
                self.weights.native.abandon()
                raise StepAborted(
                    f"the gradient of '{gradient.name}' was dropped by a write, a restore or a "
                    "failed step; compute the step again"
                )
            if gradient.state is State.APPLIED:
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
            if gradient.state is State.SENT:
                gradient.state = State.APPLIED

    def any_rank_has(self, indices: Collection[int]) -> bool:
        """Whether one of those has a gradient for the coming step. It may wait for the others."""
        listed = [self.trained[index] for index in indices if index in self.trained]
        if any(x.is_assigned or x.state in (State.SENT, State.ZEROS) for x in listed):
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
            gradient.state = State.APPLIED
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
            (self._sent.add if state is State.SENT else self._sent.discard)(gradient)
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
            if gradient.state in (State.SENT, State.LOST) or gradient in self._taken:
                gradient.state = State.LOCAL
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
                gradient.state = State.LOST
            self._reset()

    def _reset(self) -> None:
        sums = self.sums
        self._sent, self._taken, self._history, self._before_step = set(), set(), 0, None
        sums.edits, sums.replacements, sums.loss_scale, sums.unscaled = {}, {}, None, set()
        sums.mark_open()
        self.weights.writes.mark_unsent()
        self.items = None
        self.overflow_flags, self.overflowed = {}, set()

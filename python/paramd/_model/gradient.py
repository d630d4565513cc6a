"""One parameter's gradient: taking it from autograd, and showing `.grad` as plain PyTorch would."""

from __future__ import annotations

import enum
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from paramd._model.remote_gradient import GradientSource, RemoteGradient, owner_of
from paramd._native import Error
from paramd._tensors.lazy import LOCAL_GRAD, LazyTensor, own_values

if TYPE_CHECKING:
    from paramd._model.gradients import Gradients


class State(enum.Enum):
    LOCAL = enum.auto()  # None, or a tensor that the user assigned.
    ZEROS = enum.auto()
    SENT = enum.auto()  # A gradient for the coming step.
    APPLIED = enum.auto()  # The gradient of an earlier step, perhaps with more added.
    LOST = enum.auto()  # A gradient that a failed step or this trainer's own write dropped.


class Gradient:
    """The gradient of one of the optimizers' parameters."""

    def __init__(self, gradients: Gradients, index: int) -> None:
        self.gradients = gradients
        self.index = index
        self.state = State.LOCAL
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
        gradients.weights.finish_any_owed_step()
        if self.state not in (State.APPLIED, State.LOST) and not gradients.any_sent():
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
        if self.state in (State.APPLIED, State.LOST):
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
        self.state, self.is_assigned = State.LOCAL, False

    # What `.grad` shows

    @property
    def is_remote(self) -> bool:
        if self.state is not State.LOCAL:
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
        if kept is None and self.is_remote and self.state not in (State.APPLIED, State.LOST):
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
        is_unused = self.state is State.LOCAL and not self.is_assigned and self._sums.are_closed
        if is_unused and self.gradients.has_other_ranks and not is_in_sums:
            # The loop has probably computed this from a `.grad` that no rank had a gradient for.
            values = values if values is not None and values.any() else None
        LOCAL_GRAD.__set__(self._parameter, values)  # This checks the shape and the dtype.
        if is_in_sums:
            LOCAL_GRAD.__set__(self._parameter, None)
        self._let_go_of_handle()
        if not is_in_sums:
            self.state, self.is_assigned = State.LOCAL, values is not None
            if self.is_assigned:
                self.gradients.note(self, "assigned")
        elif values is None:
            self.gradients.withdraw(self, State.LOCAL)
        else:
            self.gradients.replace(self, own_values(values))

    def is_in_sums(self) -> bool:
        if self.state in (State.LOCAL, State.ZEROS):
            return not self.is_assigned and self.gradients.may_have(self)
        return self.state is State.SENT

    def _prepare_to_use(self) -> bool:
        """Returns False if the gradient is known to be zeros."""
        if self.state in (State.APPLIED, State.LOST):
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
        if self.is_in_sums() or (self.state is State.ZEROS and self.gradients.any_sent()):
            self.gradients.replace(self, values)
        elif self.state is State.ZEROS:
            self._let_go_of_handle(values)
            self.assign(values)
        return values  # Plain PyTorch would have had no gradient here to change.

    def zero(self) -> None:
        if self.is_in_sums():
            was_sent = self.state is not State.LOCAL
            self.gradients.withdraw(self, State.ZEROS if was_sent else State.LOCAL)
        elif self.state is not State.LOCAL:
            self.state = State.ZEROS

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

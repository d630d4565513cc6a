"""Gradients go to the shards as backward produces them. This keeps track of what went.

The shards hold only sums, which can be dropped all together and not read. A sequence of backward,
zero_grad and step that this cannot express is refused at the step, when it would first matter.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from paramd._model.weights import Weights
from paramd._native import Error, StepAborted
from paramd._tensors.lazy import LOCAL_GRAD, LazyTensor

_aten = torch.ops.aten

FRAMEWORKS_CLIP = (
    "Under a framework, use its own clipping: Trainer's max_grad_norm, "
    "accelerator.clip_grad_norm_, Lightning's gradient_clip_val, or the config's gradient_clipping"
)


class _State(enum.Enum):
    """What `.grad` would hold in plain PyTorch."""

    LOCAL = enum.auto()  # None, or a tensor that the user assigned.
    ZEROS = enum.auto()
    SENT = enum.auto()  # A gradient for the coming step.
    APPLIED = enum.auto()  # The gradient of an earlier step, perhaps with more added.
    LOST = enum.auto()  # A gradient that a failed step or this trainer's own write dropped.


class Gradients:
    """The gradients of this trainer's slot."""

    def __init__(self, weights: Weights, trained: Sequence[int]) -> None:
        self.weights = weights
        self.items: int | None = None
        # These two hold what torch.amp.GradScaler has asked for since the last step.
        self.unscale_by: float | None = None
        self.overflow_flags: list[Tensor] = []
        self._sent: set[Gradient] = set()
        self._withdrawn: set[Gradient] = set()  # Cleared by the loop, but still in the sums.
        self._history = 0  # A digest of what has been done to the gradients, in any order.
        self._all = [Gradient(self, index) for index in trained]

    def send(self, gradient: Gradient, values: Tensor) -> None:
        if self.unscale_by is not None:
            raise Error(
                f"parameter '{gradient.name}' got a gradient after GradScaler.unscale_(); "
                "call that after the step's last backward pass"
            )
        self.note(gradient, "sent")
        self._sent.add(gradient)
        gradient.state = _State.SENT
        self.weights.scatter(gradient.index, values)

    def withdraw(self, gradient: Gradient) -> None:
        self.note(gradient, "withdrawn")
        self._sent.remove(gradient)
        self._withdrawn.add(gradient)
        if self._sent:
            return
        try:
            self.weights.native.discard()
        except Error:
            # The shards still have all the gradients, as after an interrupted step.
            self._sent, self._withdrawn = self._withdrawn, set()
            for kept in self._sent:
                kept.state = _State.SENT
            raise
        self._reset()

    def note(self, gradient: Gradient, event: str) -> None:
        self._history += hash((gradient.index, event))

    def summary(self) -> object:
        """Is equal for two runs of a step that have done the same to the gradients."""
        return self._history, self.items, self.unscale_by

    def void_attempt(self) -> None:
        """Aborts the step for all ranks that have sent a gradient. This rank must have none."""
        parameters = self.weights.parameters
        index = min((each.index for each in self._all), key=lambda n: parameters[n].numel())
        like = parameters[index]
        # Only a rank that has sent something can give up an attempt.
        self.weights.scatter(index, torch.zeros(like.shape, dtype=like.dtype, device=like.device))
        self.weights.native.abandon()

    def any_sent(self) -> bool:
        return bool(self._sent)

    def any_applied(self) -> bool:
        return any(gradient.state is _State.APPLIED for gradient in self._all)

    def flush(self) -> None:
        """Sends what backward has not. Raises unless the sums then equal the plain gradients."""
        if self.weights.native.is_void:
            return  # Finishing the step will report that it is void.
        if self._withdrawn:
            raise Error(
                f"the gradient of '{_first(self._withdrawn).name}' was cleared or replaced while "
                f"that of '{_first(self._sent).name}' was kept, but the shards can only drop all "
                "gradients together. Call optimizer.zero_grad() and start the step again; to leave "
                "a parameter out of a step, set requires_grad=False before the forward pass"
            )
        for gradient in self._all:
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
        # GradScaler.unscale_() refuses assigned gradients, and zeros need no unscaling.
        unscale_by, self.unscale_by = self.unscale_by, None
        for gradient in self._all:
            gradient.send_local()
        self.unscale_by = unscale_by

    def mark_applied(self, skipped: bool) -> None:
        for flag in self.overflow_flags:
            flag.fill_(skipped)
        for gradient in self._sent:
            gradient.state = _State.APPLIED
        self._reset()

    def mark_aborted(self) -> None:
        """The loop is being told that the gradients are gone."""
        for gradient in self._all:
            if gradient.state in (_State.SENT, _State.LOST):
                gradient.state = _State.LOCAL
        self._reset()

    def clear(self) -> None:
        """Does what zero_grad() does after a step, for a slot that is finished or left."""
        for gradient in self._all:
            gradient.state = _State.LOCAL
            gradient.assign(None)
        self._reset()

    def mark_overwritten(self) -> None:
        """This trainer wrote to the job or restored it."""
        if self._sent:
            self.mark_lost()
            self.weights.native.abandon()

    def mark_lost(self) -> None:
        """The shards have dropped the gradients, and the loop may not know."""
        if self._sent:
            for gradient in self._sent:
                gradient.state = _State.LOST
            self._reset()

    def _reset(self) -> None:
        self._sent.clear()
        self._withdrawn.clear()
        self._history = 0
        self.items = None
        self.unscale_by = None
        self.overflow_flags = []


def _first(gradients: set[Gradient]) -> Gradient:
    return min(gradients, key=lambda gradient: gradient.index)


class Gradient:
    """The gradient of one trained parameter."""

    def __init__(self, gradients: Gradients, index: int) -> None:
        self.gradients = gradients
        self.index = index
        self.state = _State.LOCAL
        self._parameter = parameter = gradients.weights.parameters[index]
        self.name = parameter._source.name
        # The user may hold the tensor in `.grad`, and change it while it is being sent.
        self._is_assigned = parameter.grad is not None
        parameter._gradient = self

        # This hook goes first, so that no other hook takes one pass's gradient for the sum.
        own = parameter.register_post_accumulate_grad_hook(_after_accumulation).id  # type: ignore[no-untyped-call]
        hooks: Any = parameter._post_accumulate_grad_hooks
        for key in [key for key in hooks if key != own]:
            hook = hooks.pop(key)
            if hook is not _after_accumulation:  # A closed job may have left one.
                hooks[key] = hook

    def send_accumulated(self) -> None:
        values = LOCAL_GRAD.__get__(self._parameter)
        if values is None:
            return
        LOCAL_GRAD.__set__(self._parameter, None)
        if self.state in (_State.APPLIED, _State.LOST):
            return  # The sum will be cleared or refused.
        if values.layout is not torch.strided:
            values = values.to_dense()
        elif self._is_assigned or type(values) is not Tensor:
            values = values.clone()
        self._is_assigned = False
        self.gradients.send(self, values.detach().contiguous())

    @property
    def is_remote(self) -> bool:
        return self.state is not _State.LOCAL

    @functools.cached_property
    def placeholder(self) -> RemoteGradient:
        return self.new_placeholder()

    def new_placeholder(self) -> RemoteGradient:
        parameter = self._parameter
        with torch.inference_mode(False):
            placeholder: RemoteGradient = Tensor._make_wrapper_subclass(
                RemoteGradient, parameter.shape, dtype=parameter.dtype, device=parameter.device
            )
        placeholder._owner = self
        torch._C._set_storage_data_ptr_access_error_msg(
            placeholder.untyped_storage()._cdata, str(self.access_error())
        )
        return placeholder

    def assign(self, values: Tensor | None) -> None:
        if isinstance(values, RemoteGradient):
            if values._owner is self and self.is_remote:
                return
            raise values._owner.access_error()
        LOCAL_GRAD.__set__(self._parameter, values)
        self._is_assigned = values is not None
        self._replace(_State.LOCAL)
        if self._is_assigned:
            self.gradients.note(self, "assigned")

    def zero(self) -> None:
        if self.is_remote:
            self._replace(_State.ZEROS)
            self.gradients.note(self, "zeroed")

    def send_local(self) -> None:
        if self.state is _State.ZEROS:
            parameter = self._parameter
            zeros = torch.zeros(parameter.shape, dtype=parameter.dtype, device=parameter.device)
            self.gradients.send(self, zeros)
        elif self._is_assigned:
            self.send_accumulated()

    def access_error(self) -> Error:
        return Error(
            f"the gradient of '{self.name}' is on the paramd shards, and cannot be read or changed "
            f"through .grad. To clip, pass max_grad_norm= to paramd.attach. {FRAMEWORKS_CLIP}. "
            "job.last.grad_norm is the norm. To see or change a gradient on its way, use "
            "parameter.register_hook()"
        )

    def _replace(self, state: _State) -> None:
        previous, self.state = self.state, state
        if previous is _State.SENT:
            self.gradients.withdraw(self)


@_disable_dynamo
def _after_accumulation(parameter: LazyTensor) -> None:
    # This is no method, because the garbage collector cannot see through torch's hold on a hook.
    # A hook that referred to the job would keep it attached for ever.
    assert parameter._gradient is not None
    parameter._gradient.send_accumulated()


class RemoteGradient(Tensor):
    """Stands in `.grad` for a gradient on the shards. It can be cleared, but not read."""

    _owner: Gradient

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if op is _aten.detach.default:
            return args[0]._owner.new_placeholder()
        if op is _aten.zero_.default:
            args[0]._owner.zero()
            return args[0]
        if op is _aten._foreach_zero_.default:
            for gradient in args[0]:
                gradient.zero_()
            return None
        if op is _aten._amp_foreach_non_finite_check_and_unscale_.default:
            return _defer_unscaling(*args)
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        raise first._owner.access_error()

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            raise self._owner.access_error()

    def is_shared(self) -> bool:
        return False  # Asking the storage would abort the process.

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise self._owner.access_error()

    numpy = tolist = __deepcopy__ = __reduce_ex__ = _refuse

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<gradient of '{self._owner.name}', on the paramd shards>"


def _defer_unscaling(tensors: list[Tensor], overflow_flag: Tensor, inverse_scale: Tensor) -> None:
    """GradScaler reads its flag only in update(), so the step can do its work and set it."""
    remote = [tensor for tensor in tensors if isinstance(tensor, RemoteGradient)]
    gradients = remote[0]._owner.gradients
    gradients.overflow_flags.append(overflow_flag)
    if inverse_scale.item() != 1:
        if len(remote) != len(tensors):
            raise Error(
                "GradScaler.unscale_() cannot mix gradients assigned to .grad with those on the "
                f"paramd shards, such as that of '{remote[0]._owner.name}'; leave the unscaling "
                "to GradScaler.step()"
            )
        gradients.unscale_by = 1 / inverse_scale.item()

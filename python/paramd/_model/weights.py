"""This trainer's view of a job's weights: reading them, and noticing when they change."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from paramd import _native
from paramd._model.layout import Entry
from paramd._native import Error, StepAborted
from paramd._tensors.deferred import DeferredParameter
from paramd._tensors.device import Device
from paramd._tensors.lazy import LOCAL_GRAD, LazyTensor, user_attributes

# The job's revision, and its step if that counts as a change.
Position = tuple[int, int | None]


class Pinned(NamedTuple):
    """What a forward pass reads in place of the job's latest weights."""

    position: Position
    outages: int  # How many the trainer had had.
    values: dict[int, Tensor]  # By index. The rest cannot change with a step.


class Weights:
    """All of a job's parameters. Creating it makes them lazy."""

    def __init__(
        self,
        native: _native.Job,
        device: Device,
        job_name: str,
        entries: list[Entry],
        *,
        follows_steps: bool,
        on_change: Callable[[], None],
        on_abort: Callable[[], None],
    ) -> None:
        """`on_change` is called when others have changed the job, and must call `accept`.
        `on_abort` is called before a fetch or a scatter raises StepAborted.

        With `follows_steps`, for a trainer that takes no part in them, a step counts as a change.
        """
        self.native = native
        self.device = device
        self.job_name = job_name
        self.job: Callable[[], Any] = lambda: None  # The Job, while it lives.
        self.closed = False
        self.is_handed_over = False  # Another job may be created from these.
        self.generation = 0
        # Whether gradients may yet come from values read since the last change.
        self.forward_began = False
        self.in_slots = False
        self.staged: dict[int, Tensor] | None = None
        self.follows_steps = follows_steps
        self.on_forward: Callable[[], None] = lambda: None  # As `forward_began` is set.
        self._per_thread = threading.local()
        self._on_change = on_change
        self._on_abort = on_abort
        self._accepted: Position | None = None
        self.parameters = [
            _make_lazy(entry, Weight(self, index, entry.name))
            for index, entry in enumerate(entries)
        ]
        # swap_tensors refuses a tensor with a weak reference. A swap would unhook it silently.
        self._swap_guards = [weakref.ref(parameter) for parameter in self.parameters]

    @property
    def pinned(self) -> Pinned | None:
        """For the calling thread's forward pass."""
        return getattr(self._per_thread, "pinned", None)

    @pinned.setter
    def pinned(self, pinned: Pinned | None) -> None:
        self._per_thread.pinned = pinned

    def fetch_for_pass(self, index: int) -> Tensor:
        if not self.follows_steps or (pinned := self.pinned) is None:
            return self.fetch(index)
        if index in pinned.values:
            return pinned.values[index]
        values = self.fetch(index)
        if self.native.revision != pinned.position[0]:
            self.native.rejoin()  # An outage changes the revision too, but no frozen weight.
            if self.native.outages[0] == pinned.outages:
                raise StepAborted(
                    f"job '{self.job_name}' was written to or restored during this forward pass; "
                    "run it again"
                )
        return values

    def fetch(self, index: int) -> Tensor:
        try:
            return self.native.fetch(index, self.device.native, self.device.stream())
        except StepAborted:
            self._on_abort()
            raise

    def scatter(self, index: int, gradient: Tensor) -> None:
        try:
            self.native.scatter(index, gradient, self.device.native, self.device.stream())
        except StepAborted:
            self._on_abort()
            raise

    def check_open(self, wanted: str) -> None:
        if self.closed:
            raise Error(
                f"cannot read {wanted}: job '{self.job_name}' is closed. "
                "Take job.state_dict() before closing, or attach again with resume=True"
            ) from None

    def position(self) -> Position:
        return self.native.revision, self.native.step if self.follows_steps else None

    def accept(self, position: Position | None) -> None:
        self._accepted = position

    def has_accepted(self, position: Position) -> bool:
        return position == self._accepted

    def has_accepted_revision(self, position: Position) -> bool:
        return self._accepted is not None and self._accepted[0] == position[0]

    def take_part_in_steps(self) -> None:
        self.follows_steps = False
        if self._accepted is not None:
            self._accepted = (self._accepted[0], None)

    def is_current(self) -> bool:
        return self.position() == self._accepted

    def poll(self) -> None:
        if self.position() != self._accepted and self.pinned is None:
            self._on_change()

    def invalidate(self) -> None:
        """Makes graphs built so far fail in backward, as an in-place update does."""
        self.generation += 1
        self.forward_began = False
        torch.autograd.graph.increment_version(self.parameters)
        torch.clear_autocast_cache()

    @contextlib.contextmanager
    def staging(self) -> Iterator[dict[int, Tensor]]:
        """Collects what is copied into whole parameters, by index, instead of refusing it."""
        self.staged = {}
        try:
            yield self.staged
        finally:
            self.staged = None


class Weight:
    """The source of one parameter's values."""

    def __init__(self, weights: Weights, index: int, name: str) -> None:
        self.weights = weights
        self.index = index
        self.name = name

    @property
    def generation(self) -> int:
        return self.weights.generation

    def read(self, detached: bool) -> Tensor:
        weights = self.weights
        try:
            weights.poll()
            if not weights.forward_began and not detached and _may_lead_to_gradients():
                if not weights.in_slots:
                    weights.native.begin_step()
                    weights.poll()  # It may have waited out a resize.
                weights.forward_began = True
                weights.on_forward()
            values = weights.fetch_for_pass(self.index)
            # No step will follow to tell of a rollback, and these may be on their way to a file.
            if weights.follows_steps or not (weights.forward_began or weights.in_slots):
                weights.native.raise_rollback()
            return values
        except Error as error:
            weights.check_open(f"parameter '{self.name}'")
            raise type(error)(f"cannot read parameter '{self.name}': {error}") from None

    def stage(self, values: Tensor) -> bool:
        if self.weights.staged is None:
            return False
        self.weights.staged[self.index] = (
            values.clone() if isinstance(values, LazyTensor) else values
        )
        return True


def weight_of(tensor: object) -> Weight | None:
    source = tensor._source if isinstance(tensor, LazyTensor) else None
    return source if isinstance(source, Weight) else None


def _may_lead_to_gradients() -> bool:
    if torch.is_grad_enabled():
        return True
    # An autograd.Function's forward runs with both modes off; no_grad() leaves forward mode on.
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _make_lazy(entry: Entry, weight: Weight) -> LazyTensor:
    """Turns the parameter into a handle in place, so that every reference to it stays good.

    torch.utils.swap_tensors does the same, but refuses nn.LSTM's weights and any in a live graph.
    """
    parameter: Any = entry.parameter
    gradient = LOCAL_GRAD.__get__(parameter)
    device = weight.weights.device.torch
    other: Any = LazyTensor.create(weight, parameter.shape, entry.dtype, device)
    other.requires_grad_(parameter.requires_grad)

    torch._C._swap_tensor_impl(parameter, other)
    parameter.__class__, other.__class__ = other.__class__, parameter.__class__
    parameter.__dict__, other.__dict__ = other.__dict__, parameter.__dict__
    vars(parameter).update(user_attributes(other), _is_param=True)

    # Hooks belong to the Python object; assigning them again connects the new tensor.
    for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if isinstance(getattr(parameter, hooks), OrderedDict):
            setattr(parameter, hooks, getattr(parameter, hooks))
    if gradient is not None and not gradient.is_meta:
        LOCAL_GRAD.__set__(parameter, gradient.to(device, entry.dtype))

    def refuse_old_graph(_: Tensor) -> NoReturn:
        raise Error(
            f"the forward pass used parameter '{weight.name}' before paramd.attach; run it again"
        )

    # No graph has used a deferred parameter, and asking would compute it.
    if other.requires_grad and not isinstance(other, DeferredParameter):
        torch.autograd.graph.get_gradient_edge(other).node.register_prehook(refuse_old_graph)
    return parameter  # type: ignore[no-any-return]

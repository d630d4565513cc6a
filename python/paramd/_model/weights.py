"""This trainer's view of a job's weights: reading them, and noticing when they change."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from paramd import _native
from paramd._model.buffers import Buffers
from paramd._model.holding import while_held
from paramd._model.layout import Entry, host_copy
from paramd._model.writes import Writes, with_changes
from paramd._native import Error, Lag, Phase, Role, StepAborted
from paramd._tensors.deferred import DeferredParameter
from paramd._tensors.device import Device
from paramd._tensors.functions import lend_to_functions
from paramd._tensors.lazy import LOCAL_GRAD, LazyTensor, own_values, user_attributes
from paramd._tensors.loans import recall, recall_outdated
from paramd._tensors.profiling import profiled

# The job's revision, and for a follower its step too. The weights change only when it does.
Position = tuple[int, int | None]
_Result = TypeVar("_Result")


class Pinned(NamedTuple):
    """What a forward pass, or a block of job.pinned(), reads in place of the latest weights."""

    position: Position
    # These two are the job's at that time, and show whether a frozen weight may have changed.
    frozen_revision: int
    rewrites: int
    # The trained weights by index, on any device. Steps do not change the others.
    values: dict[int, Tensor]


class _PerThread(threading.local):
    pinned: Pinned | None = None  # It is set during a follower's forward pass.


class Weights:
    """All of a job's parameters. Creating it makes them lazy."""

    def __init__(
        self,
        native: _native.Job,
        device: Device,
        entries: list[Entry],
        buffers: Buffers,
        position: Position,
    ) -> None:
        """`buffers` have the values that the job had at `position`."""
        self.native = native
        self.device = device
        self.job: Callable[[], Any] = lambda: None  # Returns the Job, while it lives.
        self.closed = False
        self.is_handed_over = False  # Another job may be created from these weights.
        # A framework's loop cannot repeat a read, and must not notice an outage that lost nothing.
        self.hides_outages = False
        self.is_written_since_step = False  # A rollback to the same step could undo that write.
        self.generation = 0
        self.updates: Counter[int] = Counter()  # Steps that changed some weights and not all.
        self.loaded: dict[int, Tensor] | None = None
        self.writes = Writes(native, self.fetch_for_pass)
        # One of several optimizers has stepped these, so `finish_step` comes before their next use.
        self.owed: Collection[int] = ()
        self.finish_step: Callable[[], None] = lambda: None
        # It is held while an optimizer has plain tensors in place of the handles.
        self.handles_lock = threading.RLock()
        # Called as a step's first forward pass begins. A read-only model has none.
        self.on_forward: Callable[[], None] | None = None
        self.buffers = buffers
        self._position: Position | None = position
        # How many of each there had been at `_position`.
        self._outages, self._rewrites = native.outages, native.rewrites
        self._lock = threading.RLock()
        self.thread = _PerThread()
        self.pinned_by_script: Pinned | None = None  # It holds for all threads.
        self._listed: list[tuple[torch.dtype, bool]] = []
        self._listed_at: int | None = None
        lend_to_functions()
        self.entries = entries
        self.parameters: list[LazyTensor] = []
        # swap_tensors refuses a tensor with a weak reference. A swap would unhook it silently.
        self._swap_guards: list[weakref.ref[LazyTensor]] = []
        self.take_new_entries()

    def take_new_entries(self) -> None:
        self._listed_at = None
        for entry in self.entries[len(self.parameters) :]:
            parameter = _make_lazy(entry, Weight(self, len(self.parameters), entry.name))
            self.parameters.append(parameter)
            self._swap_guards.append(weakref.ref(parameter))

    @property
    def follows_steps(self) -> bool:
        """Whether others may take steps while this process uses the weights."""
        return self.native.role is Role.FOLLOWER

    @property
    def in_slots(self) -> bool:
        return self.native.role is Role.ELASTIC

    @property
    def pinned(self) -> Pinned | None:
        return self.thread.pinned or self.pinned_by_script

    def fetch_for_pass(self, index: int) -> Tensor:
        pinned = self.pinned
        return self.fetch(index) if pinned is None else self.fetch_pinned(pinned, index)

    def fetch_pinned(self, pinned: Pinned, index: int) -> Tensor:
        if index in pinned.values:
            return pinned.values[index].to(self.device.torch)
        values = self.fetch(index)
        if self.native.frozen_revision != pinned.frozen_revision:
            self._check_only_outages_since(pinned, index)
        return values

    def _check_only_outages_since(self, pinned: Pinned, index: int) -> None:
        """An outage changes the revisions too, though it may leave the weights as they were."""
        native = self.native
        native.rejoin()
        was_thawed = self.is_trained(index) and native.step != pinned.position[1]
        if was_thawed or native.rewrites != pinned.rewrites:
            raise StepAborted(
                f"job '{native.name}' was written to or restored during this forward pass or "
                "pinned block; run it again"
            )

    def finish_any_owed_step(self) -> None:
        if self.owed:
            self.finish_step()

    def is_trained(self, index: int) -> bool:
        """Whether the job trains it, even if this process only reads."""
        return self._in_job(index)[1]

    def _in_job(self, index: int) -> tuple[torch.dtype, bool]:
        """A job grows only across an outage, so its tensors are listed once for each."""
        if self._listed_at != (outages := self.native.outages):
            # It may grow between these two reads, and is then listed again.
            listed = zip(self.native.dtypes, self.native.tensors, strict=False)
            self._listed = [(getattr(torch, name), x is not None) for name, (_, x) in listed]
            self._listed_at = outages
        return self._listed[index]

    def fetch(self, index: int) -> Tensor:
        with profiled("fetch_weight"):
            values = self.native.fetch(index, self.device.native, self.device.stream())
        dtype = self.entries[index].dtype
        return values if values.dtype is dtype else values.to(dtype)

    def scatter(self, index: int, gradient: Tensor) -> None:
        with profiled("send_gradient"):
            self.native.scatter(index, gradient, self.device.native, self.device.stream())

    def new_float32(self, index: int) -> Tensor:
        shape = self.entries[index].parameter.shape
        return torch.empty(shape, dtype=torch.float32, device=self.device.torch)

    def read_attempt(self, into: list[_native._TensorData]) -> None:
        self.device.synchronize()
        self.native.read_attempt(into)

    def while_held(self, read: Callable[[], _Result]) -> _Result:
        return read() if self.pinned_by_script else while_held(self.native, read)

    def check_not_pinned(self, what: str) -> None:
        if self.pinned_by_script is not None:
            raise Error(
                f"{what} would be of the job's latest step, and not of the pinned one; leave "
                "job.pinned() first, or save with model.save_pretrained() or model.state_dict()"
            )

    def despite_outages(self, read: Callable[[], _Result]) -> _Result:
        """With `hides_outages`, calls `read` again if a harmless outage has interrupted it."""
        while True:
            outages = self.native.outages
            try:
                return read()
            except StepAborted:
                is_hidden = self.hides_outages and self.has_lost_nothing()
                if not is_hidden or self.native.outages == outages:
                    raise

    def has_lost_nothing(self) -> bool:
        """Waits out any outage. True if the job is surely as this rank's last step left it."""
        self.native.rejoin()
        return self.native.lag is Lag.NONE and not self.is_written_since_step

    def exact_parts(self, indices: Collection[int]) -> dict[int, _native._Part]:
        return {n: "master" if self.is_trained(n) else "weight" for n in indices}

    def read_whole(
        self, parts: Mapping[int, _native._Part], with_writes: bool = True
    ) -> dict[int, Tensor]:
        """Copies one array of each tensor to the CPU, by index, with this process's writes. The job
        must be held. A weight has this process's dtype, and a frozen one's master the job's."""
        if (pinned := self.pinned_by_script) is None:
            copies = self._read_latest(parts)
        else:
            if any(part != "weight" for part in parts.values()):
                self.check_not_pinned("masters and moments")
            copies = {index: host_copy(self.fetch_pinned(pinned, index)) for index in parts}
        for index, written in list(self.writes.copies.items()) if with_writes else ():
            if parts.get(index) in ("weight", "master"):
                copies[index] = with_changes(copies[index], written.cpu())
        return copies

    def _read_latest(self, parts: Mapping[int, _native._Part]) -> dict[int, Tensor]:
        copies = {}
        for index, part in parts.items():
            dtype, is_trained = self._in_job(index)
            dtype = torch.float32 if is_trained and part != "weight" else dtype
            copies[index] = torch.empty(self.parameters[index].shape, dtype=dtype, device="cpu")
        self.native.read([(index, part, copies[index]) for index, part in parts.items()])
        return {
            index: values.to(self.entries[index].dtype) if parts[index] == "weight" else values
            for index, values in copies.items()
        }

    def check_open(self, wanted: str) -> None:
        if self.closed:
            raise Error(
                f"cannot read {wanted}: job '{self.native.name}' is closed. "
                "Take job.state_dict() before closing, or attach again with resume=True"
            ) from None

    def begin_forward(self) -> None:
        """From now until its outcome, a change to the weights makes the step void."""
        assert self.on_forward is not None
        self.native.begin_step()
        if self.native.position != self._position:  # That call may have waited out a resize.
            self.refresh()
            self.invalidate()
        self.on_forward()

    def refresh(self) -> None:
        """Brings the model's buffers and autograd's versions up to date with the job's weights."""
        native = self.native
        if native.position == self._position or self.pinned is not None:
            return
        with self._lock:
            if self.in_slots:  # The slot is void, and the next one starts afresh.
                self.mark_current()
                return
            native.rejoin()
            position, outages, rewrites = native.position, native.outages, native.rewrites
            has_moved = self.follows_steps and position != self._position
            is_intact = (
                self._position is not None
                and outages != self._outages
                and rewrites == self._rewrites
                and native.lag is Lag.NONE
                and not has_moved
            )
            is_hidden = is_intact and self.hides_outages and self.has_lost_nothing()
            if has_moved or not (is_hidden or self.is_current()):
                # A mere outage leaves the buffers as the loop and its forward passes have set them.
                take = self.buffers.mark_committed if is_intact else self.buffers.load
                take(native.read_state().buffers)
                if native.phase is Phase.IDLE:  # Otherwise backward may run to its end.
                    self.invalidate()
            was_rewritten = rewrites != self._rewrites
            self._position, self._outages, self._rewrites = position, outages, rewrites
            if self.follows_steps:
                self.writes.drop_written_back()
            elif native.lag is not Lag.NONE:
                self.writes.drop()
            elif was_rewritten:
                self.writes.drop_overwritten()

    def is_current(self) -> bool:
        """Whether the model has seen the job's latest write, restore or outage."""
        return self._position is not None and self._position[0] == self.native.revision

    def mark_current(self) -> None:
        native = self.native
        self._position = native.position
        self._outages, self._rewrites = native.outages, native.rewrites

    def mark_outdated(self) -> None:
        self._position = None

    def invalidate(self, only: Collection[int] | None = None) -> None:
        """Makes graphs built so far fail in backward, as an in-place update does."""
        if only is None:
            self.generation += 1
        self.updates.update(only or ())
        recall_outdated()
        changed = self.parameters if only is None else [self.parameters[n] for n in only]
        torch.autograd.graph.increment_version(changed)
        torch.clear_autocast_cache()

    @contextlib.contextmanager
    def loading(self) -> Iterator[dict[int, Tensor]]:
        """Collects what is copied into whole parameters, by index, in its own precision."""
        self.loaded = {}
        try:
            yield self.loaded
        finally:
            self.loaded = None


class Weight:
    """The source of one parameter's values."""

    def __init__(self, weights: Weights, index: int, name: str) -> None:
        self.weights = weights
        self.index = index
        self.name = name
        # Once `.data` has been assigned, the handles from before have these values to themselves.
        self.kept: Tensor | None = None
        # The kinds of module call that have been seen to compute on it with torch's operations.
        self.plain_callers: set[object] = set()

    @property
    def generation(self) -> int:
        return self.weights.generation + self.weights.updates[self.index]

    @property
    def edition(self) -> int:
        return self.weights.writes.editions[self.index]

    @property
    def pin(self) -> Position | None:
        pinned = self.weights.pinned
        return None if pinned is None else pinned.position

    def read(self, detached: bool) -> Tensor:
        weights, native = self.weights, self.weights.native
        if self.kept is not None:
            return self.kept
        if self.index in weights.owed:
            weights.finish_step()
        try:
            weights.refresh()
            is_idle = native.phase is Phase.IDLE
            if is_idle and weights.on_forward and not detached and _may_lead_to_gradients():
                weights.begin_forward()
                is_idle = False
            values = weights.writes.copies.get(self.index)
            if values is None:
                values = weights.fetch_for_pass(self.index)
            # No step will follow to tell of a rollback, and the values may be about to be saved.
            if is_idle or weights.follows_steps:
                native.raise_rollback()
            return values
        except Error as error:
            weights.check_open(f"parameter '{self.name}'")
            raise type(error)(f"cannot read parameter '{self.name}': {error}") from None

    @_disable_dynamo
    def writable(self) -> Tensor:
        values = self.read(detached=True)  # This brings the model up to date with the job.
        recall(self)
        return values if self.kept is not None else self.weights.writes.writable(self.index)

    @_disable_dynamo
    def replace(self, handle: LazyTensor, values: Tensor) -> None:
        values, old = own_values(values), self.read(detached=True)
        recall(self)
        successor = Weight(self.weights, self.index, self.name)
        if handle is self.weights.parameters[self.index]:
            is_private = self.index in self.weights.writes.copies
            self.weights.writes.writable(self.index, values)
            with torch.inference_mode(False):
                self.kept = old if is_private else old.clone()
        else:
            successor.kept = values
        handle._source = successor

    def take_loaded(self, values: Tensor) -> bool:
        if self.weights.loaded is None or self.kept is not None:
            return False
        self.weights.loaded[self.index] = (
            values.clone() if isinstance(values, LazyTensor) else values
        )
        return True


def weight_of(tensor: object) -> Weight | None:
    source = tensor._source if isinstance(tensor, LazyTensor) else None
    return source if isinstance(source, Weight) and source.kept is None else None


def exchange(parameter: Any, other: Any) -> None:
    """Makes each of two tensor objects what the other was, so that references to them stay good.

    torch.utils.swap_tensors does the same, but refuses nn.LSTM's weights and any in a live graph.
    """
    torch._C._swap_tensor_impl(parameter, other)
    parameter.__class__, other.__class__ = other.__class__, parameter.__class__
    parameter.__dict__, other.__dict__ = other.__dict__, parameter.__dict__
    vars(parameter).update(user_attributes(other))


def _may_lead_to_gradients() -> bool:
    if torch.is_grad_enabled():
        return True
    # An autograd.Function's forward runs with both modes off; no_grad() leaves forward mode on.
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _make_lazy(entry: Entry, weight: Weight) -> LazyTensor:
    """Turns the parameter into a handle in place."""
    parameter: Any = entry.parameter
    gradient = LOCAL_GRAD.__get__(parameter)
    device = weight.weights.device.torch
    other: Any = LazyTensor.create(weight, parameter.shape, entry.dtype, device)
    other.requires_grad_(parameter.requires_grad)
    exchange(parameter, other)
    parameter._is_param = True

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

"""An optimizer that the shards have no kernel for. Its own step() runs in the trainers.

For that call each parameter turns into a plain float32 tensor, with its master, its averaged
gradient and its state. The results go back as drafts, and so commit with the step or not at all.
"""

from __future__ import annotations

import contextlib
import copy
import heapq
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paramd import _native, _upstream
from paramd._model import stored_state
from paramd._model.dialects import is_replaced
from paramd._model.layout import Layout
from paramd._model.loose_state import LooseState
from paramd._model.optimizer import AttachedOptimizer, Closure, StateIsRemote, wrapped_by
from paramd._model.step_gradients import StepGradients
from paramd._model.weights import exchange
from paramd._model.writes import with_changes
from paramd._upstream.patching import replaced

if TYPE_CHECKING:
    from paramd._native import _TensorData

# These update each tensor by itself, so the ranks can share the work, a few tensors at a time.
_SEPARABLE = (
    "ASGD Adadelta Adafactor Adagrad Adam Adamax Muon NAdam RAdam RMSprop Rprop SGD SparseAdam"
)
_BATCH_ELEMENTS = 4 << 20

Plain = dict[int, nn.Parameter]  # What the parameters turn into.


class TrainerOptimizer(AttachedOptimizer):
    _remote_state: _StateOnDemand

    def __init__(self, optimizer: Optimizer, layout: Layout) -> None:
        super().__init__(optimizer, layout)
        self.is_separable = _is_separable(optimizer)
        own_step = vars(optimizer).get("step")
        is_own = own_step is not None and not hasattr(own_step, "_wrapped_by_lr_sched")
        self._step: Callable[..., Any] = (
            own_step if own_step and is_own else type(optimizer).step.__get__(optimizer)
        )
        self._holders = [optimizer, *wrapped_by(optimizer)]  # Each has a `state`.
        self._loose = LooseState(self._holders)
        self._remote_state = _StateOnDemand(self)
        self._had_state: set[int] = set()

    def settings(self, number: int, group: dict[str, Any]) -> _native.Group:
        settings = _native.Group()
        settings.lr = float(group.get("lr") or 0)
        return settings

    def uploads(self) -> tuple[list[_TensorData], dict[int, int]]:
        used = [n for n, x in self.entries().items() if any(self._states_of(x.parameter))]
        return self._uploads_of(used), {}

    def take_over(self, *args: Any) -> None:
        self._loose.keep_entries()
        super().take_over(*args)
        for holder in self._holders[1:]:
            holder.state = defaultdict(dict)

    # The step

    def update(self, rank: int, ranks: int, closure: Closure | None, given: StepGradients) -> Any:
        """Takes the optimizer's step on all ranks, and returns what that does."""
        met = given.close()
        if given.must_skip and closure is None:
            return None
        entries = {n: x for n, x in self.entries().items() if x.parameter.numel()}
        if not self.is_separable:
            return self._update_together(list(entries), met, closure, given, rank, ranks)
        due = [index for index in met.tensors if index in entries]
        for batch in self._batches(self._share(given.with_gradient(due), rank, ranks)):
            with self._state_from(batch, met.state_bytes), self._with_only(batch):
                plain = self._masters(batch)
                given.give_gradients(plain, isinstance(self.optimizer, torch.optim.SparseAdam))
                with self._as_plain(plain):
                    self._step()
                self._send(plain, {index: self._encode(index) for index in batch})
        return None

    def _update_together(
        self,
        indices: list[int],
        met: _native.Met,
        closure: Closure | None,
        given: StepGradients,
        rank: int,
        ranks: int,
    ) -> Any:
        """Every rank runs the whole step, as under DDP, and sends a share of the results."""
        with self._state_from(indices, met.state_bytes) as before:
            plain = self._masters(indices)
            given.give_gradients(plain)
            with self._loose.watching(), self._as_plain(plain):
                loss = self._step(
                    *[lambda: self._call_closure(plain, closure, given)] if closure else []
                )
            states = {index: self._encode(index) for index in indices}
        # Some optimizers keep each tensor's state on one rank alone, so who changes it sends it.
        changed = [n for n in indices if n not in before or not torch.equal(states[n], before[n])]
        changed = [n for n in changed if n in before or n in self._had_state]
        if given.must_skip:
            return loss
        accepted = given.offer(changed)
        own = {index: plain[index] for index in self._share(indices, rank, ranks)}
        self._send(own, {index: states[index] for index in accepted})
        return loss

    def _call_closure(self, plain: Plain, closure: Closure, given: StepGradients) -> Any:
        """Calls the closure on the weights as the step has made them so far."""
        if given.early_losses:
            return given.early_losses.pop()
        weights, entries = self.gradients.weights, self._layout.entries
        shown = {n: entries[n].parameter.detach().to(entries[n].dtype, copy=True) for n in plain}
        cleared = [index for index in plain if entries[index].parameter.grad is None]
        with self._exchanged(plain), weights.writes.temporarily(shown):
            weights.invalidate()
            for index in cleared:
                entries[index].parameter.grad = None
            with torch.enable_grad():
                loss = closure()
            for index, values in plain.items():
                values.data.copy_(with_changes(values.data, weights.writes.copies[index]))
        with self._exchanged(plain):
            given.close()
            given.give_gradients(plain)
        return loss

    def _share(self, indices: Iterable[int], rank: int, ranks: int) -> list[int]:
        """Deals the tensors out, the largest first, each to the rank that has least so far."""
        sizes = {index: self._layout.entries[index].parameter.numel() for index in indices}
        loads, own = [(0, each) for each in range(ranks)], []
        for index in sorted(sizes, key=lambda index: -sizes[index]):
            load, taker = loads[0]
            heapq.heapreplace(loads, (load + sizes[index], taker))
            if taker == rank:
                own.append(index)
        return sorted(own)

    def _batches(self, indices: Iterable[int]) -> Iterator[list[int]]:
        batch, size = [], 0
        for index in indices:
            batch.append(index)
            size += self._layout.entries[index].parameter.numel()
            if size >= _BATCH_ELEMENTS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _masters(self, indices: Sequence[int]) -> Plain:
        weights = self.gradients.weights
        masters = {index: weights.new_float32(index) for index in indices}
        weights.read_attempt([(index, "new_master", each) for index, each in masters.items()])
        return {n: nn.Parameter(x, weights.parameters[n].requires_grad) for n, x in masters.items()}

    def _send(self, plain: Plain, states: Mapping[int, Tensor]) -> None:
        weights = self.gradients.weights
        masters = {index: each.detach().float().contiguous() for index, each in plain.items()}
        weights.device.synchronize()
        for index, master in masters.items():
            weights.native.send_update((index, "new_master", master))
        for index, state in states.items():
            weights.native.send_update((index, "new_state", state))

    @contextlib.contextmanager
    def _exchanged(self, plain: Plain) -> Iterator[None]:
        """The objects stay, since an optimizer may know its parameters by them."""
        pairs = [(self._layout.entries[index].parameter, other) for index, other in plain.items()]
        with self.gradients.weights.handles_lock:
            for pair in pairs:
                exchange(*pair)
            try:
                yield
            finally:
                for pair in pairs:
                    exchange(*pair)

    @contextlib.contextmanager
    def _as_plain(self, plain: Plain) -> Iterator[None]:
        """Also hides what belongs to the outer call of step(): its hooks and GradScaler's scale."""
        with contextlib.ExitStack() as stack:
            for name in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
                stack.enter_context(replaced(self.optimizer, name, OrderedDict()))
            for name in vars(self.optimizer).keys() & {"grad_scale", "found_inf"}:
                stack.enter_context(replaced(self.optimizer, name, None))
            stack.enter_context(self._exchanged(plain))
            yield

    @contextlib.contextmanager
    def _with_only(self, indices: Iterable[int]) -> Iterator[None]:
        own = {id(self._layout.entries[index].parameter) for index in indices}
        groups = [(group, group["params"]) for group in self.optimizer.param_groups]
        for group, parameters in groups:
            group["params"] = [each for each in parameters if id(each) in own]
        try:
            yield
        finally:
            for group, parameters in groups:
                group["params"] = parameters

    # State

    def _states_of(self, parameter: Tensor) -> list[dict[str, Any]]:
        return [dict.get(holder.state, parameter, {}) for holder in self._holders]

    def _encode(self, index: int, widens: bool = False) -> Tensor:
        entry = self._layout.entries[index]
        states = self._states_of(entry.parameter)
        stored: dict[str, Any] = {
            "states": [stored_state.widened(x, entry) for x in states] if widens else states
        }
        if index == self._first_index() and (loose := self._loose.save()):
            stored["loose"] = loose
        encoded = stored_state.encode(stored, entry, checks=index not in self._had_state)
        if any(states) or "loose" in stored:
            self._had_state.add(index)
        return encoded

    def _first_index(self) -> int | None:
        """The tensor that keeps the loose state."""
        if self.is_separable:
            return None
        return next((n for n, entry in self.entries().items() if entry.parameter.numel()), None)

    def _uploads_of(self, indices: Iterable[int]) -> list[_TensorData]:
        entries = self._layout.entries
        stored = [index for index in indices if entries[index].parameter.numel()]
        return [(index, "state", self._encode(index, widens=True)) for index in stored]

    @contextlib.contextmanager
    def _state_from(
        self, indices: Iterable[int], sizes: Sequence[int], in_step: bool = True
    ) -> Iterator[dict[int, Tensor]]:
        """Gives the optimizer the state of those tensors, and yields it as it is stored."""
        native, entries = self.gradients.weights.native, self._layout.entries
        encoded = {
            index: torch.empty(sizes[index], dtype=torch.uint8, device="cpu")
            for index in indices
            if index < len(sizes) and sizes[index]
        }
        (native.read_attempt if in_step else native.read)(
            [(n, "state", x) for n, x in encoded.items()]
        )
        device = self._layout.device if in_step else torch.device("cpu")
        stored = {n: stored_state.decode(each, entries[n], device) for n, each in encoded.items()}
        with self._empty_state():
            for index, each in stored.items():
                for holder, state in zip(self._holders, each["states"], strict=False):
                    if state:
                        holder.state[entries[index].parameter] = state
            self.optimizer.state.update(self._remote_state.held())
            if not self.is_separable:
                self._loose.follow(next((x["loose"] for x in stored.values() if "loose" in x), {}))
            yield encoded

    @contextlib.contextmanager
    def _empty_state(self) -> Iterator[None]:
        with self.gradients.weights.handles_lock:
            for holder in self._holders:
                holder.state = defaultdict(dict)
            self._loose.give_entries()
            try:
                yield
            finally:
                self._loose.keep_entries()
                for holder in self._holders:
                    holder.state = defaultdict(dict)
                self.optimizer.state = self._remote_state

    def _with_state(
        self,
        use: Callable[[], Any],
    ) -> Any:
        weights, wanted = self.gradients.weights, list(self.entries())

        def read_and_use() -> Any:
            with self._state_from(wanted, weights.native.read_state().state_bytes, in_step=False):
                return use()

        return weights.while_held(read_and_use)

    def read_state_of(self, parameter: Tensor) -> dict[str, Any] | None:
        entries = {n: entry for n, entry in self.entries().items() if entry.parameter is parameter}
        if not entries:
            return None
        native, (index, entry) = self.gradients.weights.native, entries.popitem()

        def read() -> dict[str, Any]:
            size = native.read_state().state_bytes[index]
            if size == 0:
                return {}
            encoded = torch.empty(size, dtype=torch.uint8, device="cpu")
            native.read([(index, "state", encoded)])
            return stored_state.decode(encoded, entry, self._layout.device)["states"][0]  # type: ignore[no-any-return]

        return self.gradients.weights.while_held(read)

    def _load_state_dict(self, state_dict: dict[str, Any]) -> None:
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        # Torch converts the state to suit each parameter, which must look like its master.
        nothing = torch.zeros((), dtype=torch.float32, device="cpu")
        plain = {
            n: nn.Parameter(nothing.expand(x.parameter.shape)) for n, x in self.entries().items()
        }
        try:
            with self._empty_state():
                with self._loose.watching(), self._exchanged(plain):
                    type(optimizer).load_state_dict(optimizer, copy.copy(state_dict))
                self._train_all_of(
                    {k: v for k, v in optimizer.state.items() if isinstance(k, Tensor)}
                )
                uploads = self._uploads_of(self.entries())
            self._write(_native.Contents(uploads, {}, []))
        except BaseException:
            optimizer.param_groups = groups
            raise


class _StateOnDemand(StateIsRemote):
    """`optimizer.state` between steps. An entry is read when it is asked for, and then counts in
    place of the stored one until the weights next change."""

    def __init__(self, owner: TrainerOptimizer) -> None:
        super().__init__()
        self._owner = owner
        self._held: dict[Tensor, dict[str, Any]] = {}
        self._held_at = -1

    def held(self) -> dict[Tensor, dict[str, Any]]:
        weights = self._owner.gradients.weights
        now = weights.generation + weights.updates.total()
        if self._held_at != now:
            self._held, self._held_at = {}, now
        return self._held

    def __missing__(self, key: Any) -> Any:
        if key not in self.held():
            state = self._owner.read_state_of(key)
            self.held()[key] = {} if state is None else state
        return self._held[key]

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] or default

    def __contains__(self, key: object) -> bool:
        return bool(self[key])


def _is_separable(optimizer: Optimizer) -> bool:
    known = [getattr(torch.optim, name, None) for name in _SEPARABLE.split()]
    known += map(_upstream.find, ("paramd.optim:Lion", "transformers.optimization:Adafactor"))
    bases = [each for each in known if each is not None and isinstance(optimizer, each)]
    return bool(bases) and not is_replaced(optimizer, bases[0], "step")

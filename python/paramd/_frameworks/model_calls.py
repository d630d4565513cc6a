"""Records a loop's calls of its model, so that an aborted step can be computed again.

The loop's own code cannot be run again, and need not be. If a loss depends on the weights only
through one output of one call, then that call and the output's gradient decide all that is sent.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_leaves

from paramd._frameworks.open_step import OpenStep, bytes_of, tensors_in, with_own_containers
from paramd._model.modules import watch_calls
from paramd._model.weights import weight_of

# The loop itself would have let go of these inputs and gradients.
_MOST_KEPT_BYTES = 256 << 20
_BYTES_OF_ANY_CALL = 16 << 10  # Most of this is the random generators' state.

_Edge = tuple[Any, int]  # An autograd node, and which output of its operation is meant.

_compiled: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = (
    weakref.WeakKeyDictionary()
)


def note_prepared(model: nn.Module, prepared: nn.Module) -> None:
    """A compiled model rounds in its own way, so a repeat must call what the loop has called."""
    _compiled[model] = weakref.ref(prepared)


class _Call:
    def __init__(self, model: nn.Module, inputs: Any, device: torch.device) -> None:
        self.model = model
        self.inputs = with_own_containers(inputs)
        self.autocast = _present_autocast(device)
        self.hooks = _hooks_of(model)
        self.digests: dict[int, Tensor] = {}  # By the output's place among the result's leaves.
        # The place of the output that the loss came from, and its gradient.
        self.used: tuple[int, Tensor] | None = None
        self.backward_autocast = self.autocast


class Recorder:
    def __init__(self, models: Sequence[nn.Module], step: OpenStep, device: torch.device) -> None:
        self._models = models
        self._step = step
        self._device = device
        self._kept_bytes = 0
        self._is_repeating = False
        for model in models:
            reference = _compiled.get(model)
            called = None if reference is None else reference()
            watch_calls(model, self._begin_call, model if called is None else called)

    @contextlib.contextmanager
    def backward(self, loss: Tensor) -> Iterator[None]:
        """Surrounds the loop's backward pass, and keeps the gradient that enters the model."""
        edges = set() if self._step.is_empty else _outputs_behind(loss)
        if edges is None or len(edges) > 1:
            self._step.rule_out("its loss does not come from one output of one call of the model")
            edges = set()
        with contextlib.ExitStack() as stack:
            for node, number in edges:
                stack.enter_context(node.register_prehook(self._keeper_for(node, number)))
            yield

    @_disable_dynamo
    def _begin_call(self, model: nn.Module, inputs: Any) -> Callable[[Any], None] | None:
        is_transformed = torch._C._are_functorch_transforms_active()
        if self._is_repeating or is_transformed or not torch.is_grad_enabled():
            return None
        if self._step.is_empty:
            self._kept_bytes = 0
        if any(each.requires_grad for each in tensors_in(inputs)):
            self._step.rule_out("an input of the model needs a gradient")
        self._count(_BYTES_OF_ANY_CALL + bytes_of(inputs))
        call = _Call(model, inputs, self._device)
        self._step.add_micro_batch(lambda: self._repeat(call), owners=self._models)
        return None if self._step.is_empty else functools.partial(_mark, call)

    def _keeper_for(self, node: Any, number: int) -> Callable[[Any], None]:
        reference, place = node.metadata[_Call, number]
        call, autocast = reference(), _present_autocast(self._device)

        def keep(gradients: Sequence[Tensor | None]) -> None:
            if (gradient := gradients[number]) is None:
                return
            self._count(bytes_of(gradient))
            if not self._step.is_empty:
                call.used, call.backward_autocast = (place, gradient.clone()), autocast
                self._step.note_loss(call.digests[place])
                self._step.note_loss(torch.cat([call.hooks, _hooks_of(call.model)]))

        return keep

    def _count(self, size: int) -> None:
        self._kept_bytes += size
        if self._kept_bytes > _MOST_KEPT_BYTES:
            limit = _MOST_KEPT_BYTES >> 20
            self._step.rule_out(f"its inputs and its outputs' gradients exceed {limit} MiB")

    def _repeat(self, call: _Call) -> None:
        if call.used is None:
            return
        (place, gradient), (args, kwargs) = call.used, with_own_containers(call.inputs)
        self._is_repeating = True
        try:
            with call.autocast():
                output = tree_leaves(call.model(*args, **kwargs))[place]
                self._step.note_loss(_digest(output))
                self._step.note_loss(_hooks_of(call.model).repeat(2))
            with call.backward_autocast():
                output.backward(gradient.clone())  # A backward function may overwrite it.
        finally:
            self._is_repeating = False


@_disable_dynamo
def _mark(call: _Call, result: Any) -> None:
    """The marks are in the graph and refer to the call weakly, so neither keeps the other alive."""
    for place, output in enumerate(tree_leaves(result)):
        if type(output) is not Tensor or output.grad_fn is None:
            continue
        if output.layout is torch.strided and not output.is_nested:
            call.digests[place] = _digest(output)
            node: Any = output.grad_fn
            node.metadata[_Call, output.output_nr] = weakref.ref(call), place


def _hooks_of(model: nn.Module) -> Tensor:
    """The ids of the script's hooks. One that the second run lacks might change no loss."""
    hooks: dict[int, object] = {}
    for module in model.modules():
        hooks |= module._forward_pre_hooks | module._forward_hooks
        hooks |= module._backward_pre_hooks | module._backward_hooks
        for parameter in module._parameters.values():
            hooks |= getattr(parameter, "_backward_hooks", None) or {}
    ids = [key for key, hook in hooks.items() if not _is_paramds(hook)]
    return torch.tensor(ids, dtype=torch.int64, device="cpu")


def _is_paramds(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("paramd.")


def _digest(output: Tensor) -> Tensor:
    return output.detach().sum(-1)


def _outputs_behind(loss: Tensor) -> set[_Edge] | None:
    """Finds the marked outputs that the loss comes from. None means that it bypasses them."""
    found: set[_Edge] = set()
    seen = set()
    pending: list[_Edge] = [(loss.grad_fn, loss.output_nr)]
    while pending:
        node, number = pending.pop()
        if node is None:
            continue
        if (mark := node.metadata.get((_Call, number))) and mark[0]() is not None:
            found.add((node, number))
        elif weight_of(getattr(node, "variable", None)):
            return None
        elif node not in seen:
            seen.add(node)
            pending += node.next_functions
    return found


def _present_autocast(device: torch.device) -> Callable[[], torch.autocast]:
    dtype, is_on = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
    return lambda: torch.autocast(device.type, dtype, is_on)

"""Compiles a graph that takes lazy tensors, piece by piece, with the user's backend."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from paramd._compile.fetching import FetchingCall, storage_of
from paramd._compile.pieces import cut, fingerprint
from paramd._compile.plan import Piece
from paramd._tensors.lazy import LazyTensor

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]
Prelude = Callable[[Sequence[Any]], None]  # It is given a graph's inputs before each run.


def stand_in(handle: Tensor) -> Tensor:
    """Returns a tensor of an ordinary class with the handle's layout. It cannot be read."""
    kind = nn.Parameter if isinstance(handle, nn.Parameter) else Tensor
    with torch._C._DisableTorchDispatch():
        return Tensor._make_subclass(kind, handle, handle.requires_grad)


def compile_in_pieces(
    backend: Backend, prelude: Prelude, whole: GraphModule, inputs: list[Any]
) -> Callable[..., Any]:
    nodes = whole.graph.find_nodes(op="placeholder")
    fakes = [_fake(each) if isinstance(each, Tensor) else each for each in inputs]
    names, storages = {}, set()
    for node, given, fake in zip(nodes, inputs, fakes, strict=True):
        if isinstance(given, LazyTensor):
            names[node] = given._source.name
            storages.add(storage_of(fake))
    plan, compiler = cut(whole, names), _Compiler(backend, storages)
    # A run on fake tensors shows each piece's inputs, and compiles it in its own modes.
    plan.run(fakes, compiler.compile_and_run)
    compiled = compiler.compiled

    def run(*args: Any) -> Any:
        prelude(args)
        return plan.run(args, lambda piece, given: compiled[piece](given))

    return run


def _fake(tensor: Tensor) -> Tensor:
    """Gives it the symbolic sizes that Dynamo chose."""
    tracing: Any = torch._guards.TracingContext.get()
    sizes = tracing.tensor_to_context.get(tensor)
    return tracing.fake_mode.from_tensor(  # type: ignore[no-any-return]
        stand_in(tensor) if isinstance(tensor, LazyTensor) else tensor,
        symbolic_context=sizes,
        source=sizes and sizes.tensor_source,
    )


class _Compiler:
    def __init__(self, backend: Backend, weights: set[int | None]) -> None:
        self.compiled: dict[Piece, FetchingCall] = {}
        self._backend = backend
        self._weights = weights  # The fake weights' storages, which their views share.
        self._tracing: Any = torch._guards.TracingContext.get()
        self._shared: dict[Hashable, FetchingCall] = {}

    def compile_and_run(self, piece: Piece, args: list[Any]) -> Any:
        storages = [storage_of(each) if isinstance(each, Tensor) else None for each in args]
        weights = tuple(place for place, each in enumerate(storages) if each in self._weights)
        aliases = tuple(map(storages.index, storages))
        key = (fingerprint(piece.module), piece.modes, weights, aliases, *map(_describe, args))
        if key not in self._shared:
            self._refuse_writes(piece.module, args, weights)
            # A backend may change the graph and the list that it is given.
            own = GraphModule(piece.module, copy.deepcopy(piece.module.graph))
            self._shared[key] = FetchingCall(self._compile(own, list(args), weights), weights)
        self.compiled[piece] = self._shared[key]
        with self._faking():
            return piece.module.forward(*args)

    @contextlib.contextmanager
    def _faking(self) -> Iterator[None]:
        with (
            self._tracing.fake_mode,
            enable_python_dispatcher(),
            # A checkpoint around the compiled code would count the fake tensors among its own.
            torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing(),
        ):
            yield

    def _compile(self, piece: GraphModule, args: list[Any], weights: Sequence[int]) -> Any:
        from torch._functorch import config

        recompute = functools.partial(_recompute_from_weights, weights, config.joint_custom_pass)
        # Backward is compiled later, and then looks in the context for the buffers that it may
        # overwrite. With another piece's context, it might take a weight for one of them.
        with (
            torch._guards.tracing(copy.copy(self._tracing)),
            config.patch(joint_custom_pass=recompute),
        ):
            return self._backend(piece, args)

    def _refuse_writes(self, piece: GraphModule, args: Any, weights: Sequence[int]) -> None:
        """Fetched values are read-only, so a function that writes a weight is left uncompiled."""
        from torch._dynamo.exc import SkipFrame
        from torch._functorch._aot_autograd import collect_metadata_analysis, descriptors

        analyse = collect_metadata_analysis.run_functionalized_fw_and_collect_metadata(
            piece.forward,
            flat_args_descs=[descriptors.PlainAOTInput(place) for place in range(len(args))],
            keep_input_mutations=True,
        )
        with self._faking():
            effects = analyse(*args).input_info
        if any(effects[n].mutates_data or effects[n].mutates_metadata for n in weights):
            raise SkipFrame("it changes a parameter that lives on the paramd shards")


def _describe(value: Any) -> Hashable:
    if not isinstance(value, Tensor):
        return str(value) if isinstance(value, int | torch.SymInt) else id(value)
    if type(value) is not torch._subclasses.FakeTensor or value.layout is not torch.strided:
        return object()  # There is more to it than the following, so it equals nothing.
    layout = str((value.shape, value.stride(), value.storage_offset()))
    return layout, value.dtype, value.device, value.requires_grad, value.is_conj(), value.is_neg()


def _recompute_from_weights(
    weights: Sequence[int], other_pass: Any, joint: GraphModule, inputs: Any
) -> GraphModule:
    """Has backward compute again what depends only on weights, such as autocast's casts."""
    if other_pass is not None:
        joint = other_pass(joint, inputs)
    derived = {
        node
        for node in joint.graph.find_nodes(op="placeholder")
        if getattr(node.meta.get("desc"), "idx", None) in weights
    }
    for node in joint.graph.nodes:
        operands = node.all_input_nodes
        if node.op == "call_function" and operands and derived.issuperset(operands):
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            if not is_random and not node.is_impure():
                derived.add(node)
                node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    return joint

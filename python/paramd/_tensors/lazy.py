"""A tensor with a true shape and dtype but no data, which is fetched for each operation.

Views stay lazy, so autograd saves handles instead of weights, and backward fetches again. Fetched
values may be the shards' read-only memory: nothing here writes to them, and no kernel outside
torch's dispatcher sees their address.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from paramd._native import Error
from paramd._tensors.loans import Scope, current_scope, note_computed_on, record_stream
from paramd._upstream.patching import wrap

_aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

_COLLECTIVES = ("c10d", "_c10d_functional")  # The namespaces of collective operations.
# These make a new tensor, and look only at their argument's shape, dtype and device.
_FACTORIES = (
    *(_aten.empty_like, _aten.zeros_like, _aten.ones_like, _aten.full_like),
    *(_aten.new_empty, _aten.new_zeros, _aten.new_ones, _aten.new_full),
)

# The descriptors that LazyTensor overrides.
_DATA: Any = torch._C.TensorBase.data
LOCAL_GRAD: Any = torch._C.TensorBase.grad


class Source(Protocol):
    """Where the values of a lazy tensor and its views come from."""

    @property
    def name(self) -> str:
        """The parameter's name."""

    @property
    def generation(self) -> int:
        """Changes when the values do."""

    @property
    def pin(self) -> object:
        """Names the step that this thread reads, whatever the generation, or is None."""

    def read(self, detached: bool) -> Tensor:
        """Lends all the values. A read that is not `detached` may lead to a gradient."""

    def stage(self, values: Tensor) -> bool:
        """Takes new values if a state dict is being loaded, and says whether it did."""


class GradientSink(Protocol):
    """Where a trained parameter's gradients go, which also decides what `.grad` shows."""

    @property
    def is_remote(self) -> bool:
        """Whether `.grad` shows the placeholder."""

    @property
    def placeholder(self) -> Tensor:
        """Stands for the gradient on the shards."""

    def assign(self, values: Tensor | None) -> None:
        """Takes what the script assigns to `.grad`."""

    def send_accumulated(self) -> None:
        """Sends what autograd has just put into `.grad`."""

    def access_error(self) -> Error:
        """Explains why the gradient cannot be read."""


class LazyTensor(Tensor):
    """A parameter that lives on the shards, or a view of one."""

    _source: Source
    _is_whole = False  # True if it is laid out exactly as the source's values are.
    _is_detached = False
    _gradient: GradientSink | None = None  # Only a trained parameter has one.

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def create(
        cls,
        source: Source,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[int] | None = None,
    ) -> Self:
        handle: Self = Tensor._make_wrapper_subclass(
            cls, shape, strides, dtype=dtype, device=device
        )
        _guard_gathers()
        handle._source = source
        handle._is_whole = True
        # Views share this storage. Without the message, native code would get a null pointer.
        torch._C._set_storage_data_ptr_access_error_msg(
            handle.untyped_storage()._cdata,
            f"parameter '{source.name}' lives on the paramd shards and has no address here; "
            "use its .clone(), an ordinary tensor that gradients flow through",
        )
        return handle

    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _handler(op)(op, args, kwargs or {})

    def view_into(self, values: Tensor) -> Tensor:
        """Returns this tensor's part of the source's `values`."""
        if self._is_whole:
            return values
        if values.dtype is self.dtype and not self.is_neg():
            return values.as_strided(self.shape, self.stride(), self.storage_offset())
        view = torch.empty(0, dtype=self.dtype, device=values.device)
        view.set_(values.untyped_storage(), self.storage_offset(), self.shape, self.stride())
        torch._C._set_conj(view, self.is_conj())
        torch._C._set_neg(view, self.is_neg())
        return view

    def _adopt(self, view: Tensor) -> Self:
        """Makes a handle of `view`, a bare view of this one. Python dispatch must be off."""
        handle = Tensor._make_subclass(type(self), view)
        handle._source = self._source
        handle._is_detached = self._is_detached
        return handle

    def _borrow(self) -> Tensor:
        return self.view_into(self._source.read(self._is_detached))

    def lend(self, scope: Scope) -> Tensor:
        """Gives this tensor an address until the scope ends, and returns its values."""
        return self.view_into(scope.lend(self._source, self.untyped_storage(), self._is_detached))

    @_disable_dynamo
    def data_ptr(self) -> int:
        scope = current_scope()
        return super().data_ptr() if scope is None else self.lend(scope).data_ptr()

    @_disable_dynamo
    def _copy(self) -> Tensor:
        return self.view_into(self._source.read(detached=True)).clone()

    def _like_self(self, values: Tensor) -> Tensor:
        """Makes `values` what this tensor would be without paramd."""
        plain = (
            nn.Parameter(values, self.requires_grad)
            if isinstance(self, nn.Parameter)
            else values.detach().requires_grad_(self.requires_grad)
        )
        vars(plain).update(user_attributes(self))
        return plain

    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, value: Tensor) -> None:
        # Module.to() assigns even when there is nothing to convert.
        if not (
            isinstance(value, LazyTensor)
            and value._source is self._source
            and (value is self or (value._is_whole and self._is_whole))
        ):
            raise Error(
                f"cannot replace the data of parameter '{self._source.name}', which lives on the "
                "paramd shards. Convert, move or resize the model before paramd.attach (which "
                "also takes dtype=), and write new values with job.load_state_dict()"
            )

    @property
    def grad(self) -> Tensor | None:
        if self._gradient is not None and self._gradient.is_remote:
            return self._gradient.placeholder
        return LOCAL_GRAD.__get__(self)  # type: ignore[no-any-return]

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if self._gradient is None:
            LOCAL_GRAD.__set__(self, value)
        else:
            self._gradient.assign(value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad

    def numpy(self, *, force: bool = False) -> Any:
        array = self._like_self(self._copy()).numpy(force=force)
        array.flags.writeable = False  # A write would not reach the shards.
        return array

    def tolist(self) -> Any:
        return self._copy().tolist()

    def is_shared(self) -> bool:
        return False  # Asking the storage would abort the process.

    def share_memory_(self) -> Self:
        raise Error(
            f"parameter '{self._source.name}' lives on the paramd shards and cannot be moved to "
            "shared memory; call paramd.attach in each process instead"
        )

    def apply_(self, function: Callable[..., Any]) -> Tensor:
        raise _write_error(self, "apply_")

    def map_(self, other: Tensor, function: Callable[..., Any]) -> Tensor:
        raise _write_error(self, "map_")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        try:
            return repr(self._like_self(self._copy()))
        except Error as error:
            return f"<tensor of shape {tuple(self.shape)}: {error}>"

    def __format__(self, format_spec: str) -> str:
        return format(self._copy(), format_spec) if format_spec else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        # Handles of one source share their copy, as tensors of one storage would.
        if id(self._source) not in memo:
            memo[id(self._source)] = self._source.read(detached=True).clone()
        plain = self._like_self(self.view_into(memo[id(self._source)]))
        memo[id(self)] = plain
        vars(plain).update(copy.deepcopy(user_attributes(self), memo))
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._like_self(self._copy()).__reduce_ex__(protocol)

    # Only autocast's own casts stay lazy: one that a caller asks for is a copy that it owns.

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        # Accelerate calls the CPU cpu:0, to which Module.to() would copy every parameter.
        if args and isinstance(args[0], torch.device) and args[0].type == "cpu":
            args = ("cpu", *args[1:])
        return self._own(super().to(*args, **kwargs))

    def type(self, *args: Any, **kwargs: Any) -> Any:
        return self._own(super().type(*args, **kwargs))

    def type_as(self, other: Tensor) -> Tensor:
        return self._own(super().type_as(other))

    def half(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._own(super().half(*args, **kwargs))

    def bfloat16(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._own(super().bfloat16(*args, **kwargs))

    def _own(self, converted: Any) -> Tensor:
        if isinstance(converted, LazyTensor) and converted._source is not self._source:
            return converted.clone()
        return converted  # type: ignore[no-any-return]


def borrow(tensor: Tensor) -> Tensor:
    """Returns the tensor's values, which must not be written or kept past the operation."""
    if not isinstance(tensor, LazyTensor):
        return tensor
    note_computed_on(tensor._source)
    return tensor._borrow()


def user_attributes(tensor: Tensor) -> dict[str, Any]:
    """Returns the attributes that scripts and libraries have set on a tensor object."""
    ours = ("_source", "_is_whole", "_is_detached", "_gradient", "_is_param", "_private_copy")
    deferred = ("_recipe", "_recipe_name")
    return {name: value for name, value in vars(tensor).items() if name not in ours + deferred}


class _Cast:
    """A weight as autocast converts it. Converting at each use keeps autograd from saving it."""

    pin = None

    def __init__(self, original: LazyTensor, options: dict[str, Any]) -> None:
        self._original = original
        self._options = options
        self.name = original._source.name
        self.generation = original._source.generation

    def read(self, detached: bool) -> Tensor:
        values = borrow(self._original)
        if self._original._source.generation != self.generation:
            raise Error(
                f"parameter '{self.name}' has been modified since autocast converted it; "
                "run the forward pass again"
            )
        return _aten._to_copy.default(values, **self._options)  # type: ignore[no-any-return]

    def stage(self, values: Tensor) -> bool:
        return False


_Handler = Callable[[OpOverload, Sequence[Any], dict[str, Any]], Any]


@functools.cache
def _handler(op: OpOverload) -> _Handler:
    if op is _aten.detach.default:
        return _detach
    if op is _aten._to_copy.default:
        return _convert
    if op is _aten.is_set_to.default or op in (each.default for each in _FACTORIES):
        return _without_values
    if op is _aten.record_stream.default:
        return lambda _, args, kwargs: record_stream(args[0]._source, args[1])
    if op is _aten.set_.source_Tensor:
        return _set
    if op.namespace in _COLLECTIVES:
        return _communicate
    if op.is_view and op.namespace == "aten":
        # Inference mode delivers reshape(), to() and the like whole, and they may have to copy.
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
            return _decompose
        return _view
    written = _written_arguments(op)
    return functools.partial(_compute_unless_written, written) if written else _compute


def _written_arguments(op: OpOverload) -> set[str]:
    arguments = op._schema.arguments
    names = {argument.name for argument in arguments}
    if op.overloadpacket is _aten.set_:
        return names  # The result would alias its source.
    written = {arg.name for arg in arguments if arg.alias_info and arg.alias_info.is_write}
    if "backward" not in op.name() and "no_" not in op.name():
        # Normalisations update their statistics, although their schemas do not say so.
        written |= names & {"running_mean", "running_var"}
    # Collectives and many extensions also write without saying so. Only their names show it.
    name = op.overloadpacket.__name__
    if not written and ((name.endswith("_") and not name.endswith("__")) or name == "irecv"):
        written.add(arguments[0].name)
    return written


def _view(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    base = args[0]
    if not isinstance(base, LazyTensor):
        return _compute(op, args, kwargs)
    with torch._C._DisableTorchDispatch():
        result = op(*args, **kwargs)
        if isinstance(result, Tensor):
            return base._adopt(result)
        return [base._adopt(piece) for piece in result]


def _detach(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> LazyTensor:
    view: LazyTensor = _view(op, args, kwargs)
    view._is_whole = args[0]._is_whole
    view._is_detached = True
    return view


def _without_values(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with torch._C._DisableTorchDispatch():
        return op(*args, **kwargs)


def _set(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if args[0] is args[1]:  # Registering a parametrization does this, and it changes nothing.
        return args[0]
    return _compute_unless_written(_written_arguments(op), op, args, kwargs)


def _decompose(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def _convert(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    original, dtype = args[0], kwargs.get("dtype")
    # is_autocast_enabled() is always false during dispatch, but the nesting depth shows.
    torch.autocast_increment_nesting()
    if (
        torch.autocast_decrement_nesting() > 0
        and dtype is not original.dtype
        and dtype is torch.get_autocast_dtype(original.device.type)
        and kwargs.keys() == {"dtype"}
    ):
        strides = torch.empty_like(
            torch.empty_strided(original.shape, original.stride(), device="meta")
        ).stride()
        return LazyTensor.create(
            _Cast(original, kwargs), original.shape, dtype, original.device, strides
        )
    return _compute(op, args, kwargs)


def _compute_unless_written(
    written: set[str], op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    given = _by_name(op, args, kwargs)
    if not given.get("training", True) or not given.get("use_input_stats", True):
        written = written - {"running_mean", "running_var"}
    if (target := _first_lazy(given, written)) is None:
        return _compute(op, args, kwargs)
    is_whole_copy = op is _aten.copy_.default and target._is_whole
    if is_whole_copy and target._source.stage(args[1].expand(target.shape)):
        return target
    raise _write_error(target, op.overloadpacket.__name__)


def _communicate(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Sends copies, since a collective may outlast the call, and use its input as scratch."""
    given, written = _by_name(op, args, kwargs), _written_arguments(op)
    if op.name() == "c10d::broadcast_":
        group = torch.distributed.ProcessGroup.unbox(given["process_group"])
        written = set() if group.rank() == given["root_rank"] else written
    elif op.name() == "_c10d_functional::batch_p2p_ops" and "irecv" in given["op_list"]:
        written = {"tensors"}
    if (target := _first_lazy(given, written)) is not None:
        raise _write_error(target, f"the collective {op.overloadpacket.__name__.strip('_')}")
    args, kwargs = tree_map_only(LazyTensor, LazyTensor._copy, (args, kwargs))
    return op(*args, **kwargs)


@functools.cache
def _guard_gathers() -> None:
    """torch does not dispatch on nested lists, and loses an error raised in gloo's own thread."""

    def gather(plain: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        given = {"outputs": args[0]} if args else kwargs
        if (target := _first_lazy(given, {"outputs", "output_tensors"})) is not None:
            raise _write_error(target, f"the collective {plain.__name__}")
        return plain(group, *args, **kwargs)

    for name in ("gather", "allgather", "allgather_coalesced"):
        wrap("torch.distributed:ProcessGroup", name)(gather)


def _by_name(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in op._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def _first_lazy(arguments: dict[str, Any], names: set[str]) -> LazyTensor | None:
    for name in names & arguments.keys():
        value = arguments[name]
        for leaf in tree_leaves(value) if isinstance(value, list | tuple) else [value]:
            if isinstance(leaf, LazyTensor):
                return leaf
    return None


def _write_error(target: LazyTensor, operation: str) -> Error:
    text = (
        f"{operation} would change parameter '{target._source.name}' in place, but it lives on the "
        "paramd shards. Make the change before paramd.attach or on a copy.deepcopy of the model, "
        "or write new values with job.load_state_dict()"
    )
    if target.is_leaf and LOCAL_GRAD.__get__(target) is not None:
        text += ". To train it, pass the optimizer to prepare() or to paramd.attach"
    return Error(text)


def _compute(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    borrowed: list[tuple[LazyTensor, Tensor]] = []
    args = _with_values(args, borrowed)
    if kwargs:
        kwargs = dict(zip(kwargs, _with_values(list(kwargs.values()), borrowed), strict=True))
    return _without_aliases(op(*args, **kwargs), borrowed)


def _with_values(args: Sequence[Any], borrowed: list[tuple[LazyTensor, Tensor]]) -> list[Any]:
    replaced = list(args)
    for position, arg in enumerate(args):
        if isinstance(arg, LazyTensor):
            replaced[position] = values = borrow(arg)
            borrowed.append((arg, values))
        elif type(arg) is list:
            replaced[position] = _with_values(arg, borrowed)
    return replaced


def _without_aliases(result: Any, borrowed: list[tuple[LazyTensor, Tensor]]) -> Any:
    """Some operations, such as _unsafe_view, return their input's memory without saying so."""
    if isinstance(result, Tensor):
        if result.layout is not torch.strided:
            return result.clone()  # A sparse tensor wraps the values that it was made from.
        for handle, values in borrowed:
            if torch._C._is_alias_of(result, values):  # type: ignore[attr-defined]
                if result.dtype is not handle.dtype:
                    return result.clone()
                layout = (result.shape, result.stride(), result.storage_offset())
                return _view(_aten.as_strided.default, (handle, *layout), {})
    elif isinstance(result, list | tuple):
        return type(result)(_without_aliases(item, borrowed) for item in result)
    return result

"""A tensor with a true shape and dtype but no data, which is fetched for each operation.

Views stay lazy, so autograd saves handles instead of weights, and backward fetches again. Fetched
values may be the shards' read-only memory: a write goes to a private copy, and no kernel outside
torch's dispatcher sees their address.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol, Self

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from paramd._native import Error
from paramd._tensors.loans import Scope, current_scope, note_computed_on, record_stream
from paramd._tensors.schemas import by_name, may_write, written_by
from paramd._upstream.patching import wrap

_aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

_COLLECTIVES = ("c10d", "_c10d_functional")  # The namespaces of collective operations.
_GATHERED = ("outputs", "output_tensors")  # What a gather calls the tensors that it fills.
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
        """Changes when the job's values do."""

    @property
    def edition(self) -> int:
        """Changes when this process writes to the values."""

    @property
    def pin(self) -> object:
        """Names the step that this thread reads, whatever the generation, or is None."""

    def read(self, detached: bool) -> Tensor:
        """Lends all the values. A read that is not `detached` may lead to a gradient."""

    def writable(self) -> Tensor:
        """Returns all the values, for the caller to change in place."""

    def replace(self, handle: LazyTensor, values: Tensor) -> None:
        """Does `handle.data = values`, after which other handles still have the old values."""

    def take_loaded(self, values: Tensor) -> bool:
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

    def _for_writing(self) -> Tensor:
        # An operation that resizes its result must not resize the source's values.
        return self.view_into(self._source.writable()).detach()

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
        is_whole = isinstance(value, LazyTensor) and value._is_whole and self._is_whole
        if value is self or (is_whole and vars(value)["_source"] is self._source):
            return
        kinds = [(each.shape, each.dtype, each.device) for each in (self, value)]
        if not self._is_whole or kinds[0] != kinds[1]:
            raise _reshaping_error(self, "assigning .data")
        self._source.replace(self, value)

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
        return self.is_cuda  # As torch answers. Asking the storage would abort the process.

    def share_memory_(self) -> Self:
        raise Error(
            f"parameter '{self._source.name}' lives on the paramd shards and cannot be moved to "
            "shared memory; call paramd.attach in each process instead"
        )

    def apply_(self, function: Callable[..., Any]) -> Tensor:
        self._for_writing().apply_(function)
        return self

    def map_(self, other: Tensor, function: Callable[..., Any]) -> Tensor:
        self._for_writing().map_(borrow(other), function)
        return self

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


def own_values(values: Tensor) -> Tensor:
    """Returns `values` as a source keeps them, in the same memory unless that will not do."""
    is_plain = type(values.data) is Tensor and values.layout is torch.strided
    if (
        is_plain
        and values.is_contiguous()
        and not (values.storage_offset() or values.is_inference())
    ):
        return values.detach()
    with torch.inference_mode(False):
        return values.detach().to_dense().clone(memory_format=torch.contiguous_format)


def user_attributes(tensor: Tensor) -> dict[str, Any]:
    """Returns the attributes that scripts and libraries have set on a tensor object."""
    ours = ("_source", "_is_whole", "_is_detached", "_gradient", "_is_param", "_private_copy")
    deferred = ("_recipe", "_recipe_name")
    return {name: value for name, value in vars(tensor).items() if name not in ours + deferred}


class _Cast:
    """A weight as autocast converts it. Converting at each use keeps autograd from saving it."""

    pin = None
    edition = 0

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

    def writable(self) -> NoReturn:
        raise Error(f"cannot change autocast's copy of parameter '{self.name}' in place")

    def replace(self, handle: LazyTensor, values: Tensor) -> NoReturn:
        self.writable()

    def take_loaded(self, values: Tensor) -> bool:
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
    if torch.Tag.inplace_view in op.tags or op.overloadpacket in (_aten.set_, _aten.resize_as_):
        return _refuse_reshaping
    if op.namespace in _COLLECTIVES:
        return _communicate
    if op.is_view and op.namespace == "aten":
        # Inference mode delivers reshape(), to() and the like whole, and they may have to copy.
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
            return _decompose
        return _view
    written = may_write(op)
    return functools.partial(_write, written) if written else _compute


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


def _refuse_reshaping(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # Registering a parametrization sets a tensor to itself, which changes nothing.
    if op is _aten.set_.source_Tensor and args[0] is args[1]:
        return args[0]
    first = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, LazyTensor))
    raise _reshaping_error(first, op.overloadpacket.__name__)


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


def _write(names: set[str], op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    target = args[0] if op is _aten.copy_.default else None
    is_whole_copy = isinstance(target, LazyTensor) and target._is_whole
    if is_whole_copy and args[0]._source.take_loaded(args[1].expand(args[0].shape)):
        return target
    return _with_targets(names, op, args, kwargs, _compute)


def _communicate(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Sends copies, since a collective may outlast the call, and use its input as scratch."""

    def on_copies(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = tree_map_only(LazyTensor, LazyTensor._copy, (args, kwargs))
        return op(*args, **kwargs)

    return _with_targets(may_write(op), op, args, kwargs, on_copies)


def _with_targets(
    names: set[str], op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], then: _Handler
) -> Any:
    """Calls `then` with writable values in place of the handles that the operation changes."""
    given = by_name(op, args, kwargs)
    targets: dict[int, tuple[LazyTensor, Tensor]] = {}

    def for_writing(handle: LazyTensor) -> Tensor:
        values = handle._for_writing()
        targets[id(values)] = handle, values
        return values

    for name in written_by(op, names, given) & given.keys():
        given[name] = tree_map_only(LazyTensor, for_writing, given[name])
    result = then(op, list(given.values())[: len(args)], {key: given[key] for key in kwargs})
    for handle, values in targets.values():
        if values.shape != handle.shape:
            raise _reshaping_error(handle, op.overloadpacket.__name__)
    return tree_map_only(Tensor, lambda each: targets.get(id(each), (each,))[0], result)


@functools.cache
def _guard_gathers() -> None:
    """torch does not dispatch on nested lists, and loses an error raised in gloo's own thread."""

    def gather(plain: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        writable = functools.partial(tree_map_only, LazyTensor, LazyTensor._for_writing)
        outputs = {key: writable(kwargs[key]) for key in kwargs.keys() & _GATHERED}
        return plain(group, *writable(args[:1]), *args[1:], **kwargs | outputs)

    for name in ("gather", "allgather", "allgather_coalesced"):
        wrap("torch.distributed:ProcessGroup", name)(gather)


def _reshaping_error(target: LazyTensor, operation: str) -> Error:
    return Error(
        f"{operation} would change the shape, dtype, device or storage of parameter "
        f"'{target._source.name}', which lives on the paramd shards. Convert, move or resize the "
        "model before paramd.attach, which also takes dtype="
    )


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

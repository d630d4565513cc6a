"""Makes calls, state_dict() and load_state_dict() work on the modules of an attached model.

The overrides are instance attributes, which copies and pickles of a module leave out.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MethodType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from paramd._compile.tracing import leave_uncompiled, recheck_parameters, trace_lazy_tensors
from paramd._model import tuners
from paramd._model.huggingface import is_tuner
from paramd._model.private_copies import PrivateCopy, private_copy_of
from paramd._model.weights import Weight, weight_of
from paramd._tensors.functions import lend_all, may_run_native_code
from paramd._tensors.lazy import LazyTensor
from paramd._tensors.loans import Scope

# A module's own weights get addresses for all of its call, unless they come to more than this.
_MOST_LENT_BYTES = 1 << 30


class StateDictEntry(LazyTensor):
    """A lazy tensor that also has an address, which serialisers need: that of a private copy.

    Entries that nobody saves, such as an adapter's frozen base, are never fetched.
    """

    _private_copy: PrivateCopy

    @classmethod
    def of(cls, handle: LazyTensor) -> StateDictEntry:
        with torch._C._DisableTorchDispatch():
            entry = Tensor._make_subclass(cls, handle)
        vars(entry).update(vars(handle))
        entry._private_copy = private_copy_of(handle._source)
        return entry

    def _adopt(self, view: Tensor) -> Self:
        entry = super()._adopt(view)
        entry._private_copy = self._private_copy
        return entry

    def _in_memory(self) -> Tensor:
        return self.view_into(self._private_copy())

    def _borrow(self) -> Tensor:
        # Serialisers take a GPU's entries by .cpu(), and must get one step's values that way too.
        weight = weight_of(self)
        if self.is_cpu or weight is None or not weight.weights.follows_steps:
            return super()._borrow()
        return self.view_into(self._private_copy().to(self.device))

    def data_ptr(self) -> int:
        return self._in_memory().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._in_memory().untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._in_memory().__reduce_ex__(protocol)


Loader = Callable[..., Any]  # It takes a module, and then the arguments of load_state_dict().
RunPass = Callable[[Callable[[], Any]], Any]
# It takes a module and a call's (args, kwargs), and may return a function that takes the result.
Watcher = Callable[[nn.Module, Any], Callable[[Any], None] | None]
CallCounter = Callable[[nn.Module, Sequence[Any], Mapping[str, Any]], None]


class _Link:
    """What an attached module knows of its job. It also serves as a forward pre-hook."""

    def __init__(
        self, load: Loader, leave: Callable[[], None], catch_up: Callable[[], None]
    ) -> None:
        self.load = load
        self.leave = leave
        self.run_pass: RunPass = lambda forward: forward()
        self.watcher: Watcher = lambda module, inputs: None
        self.count_call: CallCounter = lambda module, args, kwargs: None
        self._catch_up = catch_up

    def __call__(self, module: nn.Module, args: Any, kwargs: Any = None) -> None:
        if not torch.compiler.is_dynamo_compiling():  # A graph has `_catch_up_before_graph`.
            self._before_call(module, args, kwargs or {})

    @_disable_dynamo
    def _before_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._catch_up()
        self.count_call(module, args, kwargs)

    @_disable_dynamo
    def catch_up(self) -> None:
        self._catch_up()

    def __reduce__(self) -> Any:
        # Some classes copy their attributes without asking __getstate__.
        return _unlinked, ()


# By the id of a job's Weights, which its link keeps alive.
_links: weakref.WeakValueDictionary[int, _Link] = weakref.WeakValueDictionary()


def _catch_up_before_graph(inputs: Sequence[Any]) -> None:
    for key in {id(weight.weights) for weight in map(weight_of, inputs) if weight}:
        if (link := _links.get(key)) is not None:
            link.catch_up()


def _unlinked() -> _Link:
    return _Link(load_plainly, lambda: None, lambda: None)


def load_plainly(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).load_state_dict(module, *args, **kwargs)


def link_modules(
    model: nn.Module,
    load: Loader,
    leave: Callable[[], None],
    catch_up: Callable[[], None] | None,
    count_call: CallCounter | None,
) -> None:
    """Routes load_state_dict() to `load`. With `catch_up`, it calls that and any `count_call`
    before each forward pass.

    `leave` must give the model ordinary weights, for PEFT to merge into.
    """
    link = _Link(load, leave, catch_up or (lambda: None))
    link.count_call = count_call or link.count_call
    trace_lazy_tensors(_catch_up_before_graph)
    leave_uncompiled(_lending_call, _Link.__call__)
    for module in model.modules():
        unlink_module(module)  # A closed job may have left its link.
        _link_if_attached(module, link)
    # A method such as encode() calls the model's parts and not the model, so they get the hook too.
    for module in dict.fromkeys([model, *_callable_parts(model)]) if catch_up else ():
        if "_paramd_link" in vars(module):
            module.register_forward_pre_hook(link, prepend=True, with_kwargs=True)


def link_new_modules(model: nn.Module) -> None:
    """Links the modules of a linked model whose parameters have only now gone to the shards."""
    link = vars(model)["_paramd_link"]
    for module in model.modules():
        if "_paramd_link" not in vars(module):
            _link_if_attached(module, link)


def _link_if_attached(module: nn.Module, link: _Link) -> None:
    if weight := next(filter(None, map(weight_of, module.parameters())), None):
        _links[id(weight.weights)] = link
        recheck_parameters(module)
        vars(module)["_paramd_link"] = link
        for method in _OVERRIDES + (tuners.OVERRIDES if is_tuner(module) else ()):
            vars(module)[method.__name__] = MethodType(method, module)
        _call_plainly(module)


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the module's children, and for a mere container among them, its children instead."""
    for child in module.children():
        is_container = type(child).forward is nn.Module.forward
        yield from _callable_parts(child) if is_container else [child]


def wrap_passes(model: nn.Module, run_pass: RunPass | None) -> None:
    """Routes each call of a linked module through `run_pass`, or no longer does.

    A pair of hooks would not do: the second is not called after Ctrl-C.
    """
    for module in model.modules():
        if (link := vars(module).get("_paramd_link")) is None:
            continue
        if run_pass is None:
            _call_plainly(module)
        else:
            link.run_pass = run_pass
            vars(module)[_call_impl.__name__] = MethodType(_call_impl, module)


def _call_plainly(module: nn.Module) -> None:
    if may_run_native_code(module.forward):
        vars(module)[_call_impl.__name__] = MethodType(_lending_call, module)
    else:
        vars(module).pop(_call_impl.__name__, None)


def watch_calls(model: nn.Module, watcher: Watcher, called: nn.Module) -> None:
    """Tells `watcher` of each call of a linked model that trains, outside all of its hooks.

    `called` is what the script calls: the model, or a compiled wrapper or copy of it.
    """
    if (link := vars(model).get("_paramd_link")) is not None:
        if called is not model:
            link = _unlinked()
            vars(called).update(_paramd_link=link, __getstate__=MethodType(__getstate__, called))
        link.watcher = watcher
        vars(called)[_call_impl.__name__] = MethodType(_watched_call, called)


def unlink_module(module: nn.Module, keep_job: bool = False) -> None:
    """With `keep_job`, it behaves as a plain module, but `loader_of` still answers."""
    link = vars(module).get("_paramd_link")
    _remove_link(vars(module))
    if keep_job and link is not None:
        vars(module).update(_paramd_link=link, __getstate__=MethodType(__getstate__, module))


def _remove_link(attributes: dict[str, Any]) -> None:
    if attributes.pop("_paramd_link", None) is None:
        return
    for method in (*_OVERRIDES, *tuners.OVERRIDES, _call_impl):
        attributes.pop(method.__name__, None)
    hooks = attributes["_forward_pre_hooks"]
    for key in [key for key, hook in hooks.items() if isinstance(hook, _Link)]:
        del hooks[key]
        attributes["_forward_pre_hooks_with_kwargs"].pop(key, None)


def loader_of(model: nn.Module) -> Loader | None:
    model = vars(model).get("_orig_mod", model)  # Regional compilation makes a copy that has this.
    links = (vars(module).get("_paramd_link") for module in model.modules())
    return next((link.load for link in links if link and link.load is not load_plainly), None)


def load_state_dict(
    module: nn.Module, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any
) -> Any:
    return vars(module)["_paramd_link"].load(module, state_dict, *args, **kwargs)


@_disable_dynamo
def _call_impl(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return vars(module)["_paramd_link"].run_pass(lambda: _lending_call(module, *args, **kwargs))


def _lending_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    plain: Any = type(module)._call_impl
    # Native code breaks the graph, and Dynamo then makes this call again without tracing it.
    if torch.compiler.is_dynamo_compiling():
        return plain(module, *args, **kwargs)
    with Scope() as scope:
        caller = _lend_own_weights(module, scope) if module._parameters else None
        result = plain(module, *args, **kwargs)
    if caller is not None:
        _learn(caller, scope)
    return result


@_disable_dynamo
def _lend_own_weights(module: nn.Module, scope: Scope) -> object:
    """C++ code takes an address without asking Python, so it must be there beforehand.

    Most modules are plain PyTorch, and are spared the copy once a call has shown that. If anything
    is lent, this returns the kind of call.
    """
    caller = (type(module), module.training, torch.is_grad_enabled())
    own = [
        each
        for each in module._parameters.values()
        if each is not None and (weight := weight_of(each)) and caller not in weight.plain_callers
    ]
    size = sum(each.nbytes for each in own)
    if not own or not may_run_native_code(module.forward) or size > _MOST_LENT_BYTES:
        return None
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, _Link):
            hook.catch_up()  # The model catches up with its job before it reads.
    lend_all(scope, own)
    return caller


@_disable_dynamo
def _learn(caller: object, scope: Scope) -> None:
    for source in scope.computed_on():
        if isinstance(source, Weight):
            source.plain_callers.add(caller)


@_disable_dynamo(recursive=False)  # torch.compile may still compile the model itself.
def _watched_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    take_result = vars(module)["_paramd_link"].watcher(module, (args, kwargs))
    result = _lending_call(module, *args, **kwargs)
    if take_result is not None:
        take_result(result)
    return result


def _save_to_state_dict(
    module: nn.Module, destination: dict[str, Any], prefix: str, keep_vars: bool
) -> None:
    type(module)._save_to_state_dict(module, destination, prefix, keep_vars)
    if not keep_vars:
        for name in module._parameters:
            if isinstance(handle := destination.get(prefix + name), LazyTensor):
                destination[prefix + name] = StateDictEntry.of(handle)


def __getstate__(module: nn.Module) -> dict[str, Any]:
    state = dict(type(module).__getstate__(module))
    for hooks in ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"):
        state[hooks] = state[hooks].copy()
    _remove_link(state)
    return state


_OVERRIDES: tuple[Callable[..., Any], ...] = (load_state_dict, _save_to_state_dict, __getstate__)

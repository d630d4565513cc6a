"""Makes Dynamo trace a lazy tensor as an ordinary one, and hand its graphs to `compile_in_pieces`.

Python code always sees handles, at a graph break too. Only compiled graphs see fetched values.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from paramd._compile.backend import Prelude, compile_in_pieces, stand_in
from paramd._tensors.lazy import LazyTensor
from paramd._upstream import check
from paramd._upstream.patching import replaced, wrap

_BUILDER = "torch._dynamo.variables.builder"


class _TracedParameter(LazyTensor, nn.Parameter):
    """Dynamo answers isinstance() by class, and an attached parameter is an instance of both."""


@functools.cache
def trace_lazy_tensors(prelude: Prelude) -> None:
    """Graphs without a lazy tensor are compiled as they would be without paramd."""
    from torch._dynamo import trace_rules  # It would slow `import paramd` down.

    check("torch.compile")
    trace_rules.add("paramd._tensors")  # A handle's own code must run as it is written.

    @wrap(f"{_BUILDER}:VariableBuilder", "_wrap")
    def as_variable(plain: Any, builder: Any, value: Any) -> Any:
        if type(value) is not LazyTensor:
            return plain(builder, value)
        variable = builder.wrap_tensor(value)
        variable.class_type = _TracedParameter if isinstance(value, nn.Parameter) else LazyTensor
        return variable

    @wrap(_BUILDER, "infer_subclass_type")
    def subclass_of(plain: Any, value: Any) -> Any:
        return None if type(value) is LazyTensor else plain(value)

    @wrap(_BUILDER, "wrap_to_fake_tensor_and_record")
    def as_fake(plain: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if type(value) is not LazyTensor:
            return plain(value, *args, **kwargs)
        fake = plain(ordinary := stand_in(value), *args, **kwargs)
        contexts = torch._guards.TracingContext.get().tensor_to_context
        contexts[value] = contexts[ordinary]
        return fake

    @wrap("torch._dynamo.output_graph:OutputGraph", "call_user_compiler")
    def call_backend(plain: Any, output: Any, graph: Any, inputs: list[Any]) -> Any:
        if output.export or LazyTensor not in map(type, inputs):
            return plain(output, graph, inputs)
        backend = functools.partial(compile_in_pieces, output.compiler_fn, prelude)
        name = getattr(output.compiler_fn, "__name__", "backend")  # torch's errors quote it.
        vars(backend).update(__name__=name)
        with replaced(output, "compiler_fn", backend):
            return plain(output, graph, inputs)


def leave_uncompiled(*functions: Any) -> None:
    """Dynamo will not begin a graph in these functions, but may trace through them."""
    from torch._dynamo.eval_frame import skip_code

    for function in functions:
        skip_code(function.__code__)


def recheck_parameters(module: nn.Module) -> None:
    """Retires the graphs that were compiled while the module's parameters were ordinary.

    Dynamo does not look at the tensors in a dictionary that has not changed.
    """
    for name in list(module._parameters):
        module._parameters[name] = module._parameters.pop(name)

"""A graph as a sequence of pieces, between which only torch's modes are switched."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node, map_arg


@dataclass(eq=False)
class Piece:
    module: GraphModule
    inputs: list[Node]  # These and the outputs are nodes of the whole graph.
    outputs: list[Node]
    modes: Hashable  # A summary of those that it runs in.


class Plan:
    def __init__(self, whole: GraphModule, steps: Sequence[Piece | Node]) -> None:
        self._inputs = whole.graph.find_nodes(op="placeholder")
        self._steps = steps
        self._result = result = whole.graph.output_node()
        self._constants = {
            node: operator.attrgetter(str(node.target))(whole)
            for node in result.all_input_nodes
            if node.op == "get_attr"
        }
        pieces = [step for step in steps if isinstance(step, Piece)]
        last_user = {node: piece for piece in pieces for node in piece.inputs}
        self._finished_by = {
            piece: [x for x in piece.inputs if last_user[x] is piece and result not in x.users]
            for piece in pieces
        }

    def run(self, args: Sequence[Any], call: Callable[[Piece, list[Any]], Sequence[Any]]) -> Any:
        values = self._constants | dict(zip(self._inputs, args, strict=True))
        remaining = iter(self._steps)
        try:
            for step in remaining:
                if isinstance(step, Node):
                    _switch(step, values)
                    continue
                given = [values[node] for node in step.inputs]
                values.update(zip(step.outputs, call(step, given), strict=True))
                for node in self._finished_by[step]:
                    del values[node]
        finally:
            # After an error, the other switches put the modes back.
            for step in remaining:
                if isinstance(step, Node):
                    _switch(step, values)
        return map_arg(self._result.args[0], values.__getitem__)


def _switch(node: Any, values: dict[Node, Any]) -> None:
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    values[node] = node.target(*args, **kwargs)

"""Cuts Dynamo's graph into pieces, one for each block and for each stretch between blocks."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from paramd._compile.blocks import blocks_of
from paramd._compile.modes import Modes, is_switch
from paramd._compile.plan import Piece, Plan

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CALLS = ("call_function", "call_method", "call_module")


def cut(whole: GraphModule, weights: Mapping[Node, str]) -> Plan:
    """`weights` names the inputs that are on the shards. Equal blocks give equal pieces."""
    steps: list[Piece | Node] = []
    modes = Modes()
    for run in _merged_where_needed(list(_runs(whole, weights))):
        if isinstance(run, Node):
            modes.follow(run)
            steps.append(run)
        else:
            steps.append(Piece(*_extract(whole, run, weights), modes.summary()))
    return Plan(whole, steps)


def fingerprint(module: GraphModule) -> Hashable:
    """Is equal for graphs that do the same to their inputs, whatever their nodes are called."""
    numbers = {node: f"%{number}" for number, node in enumerate(module.graph.nodes)}

    def target_of(node: Node) -> Hashable:
        if node.op in ("get_attr", "call_module"):
            value = operator.attrgetter(str(node.target))(module)
            return fingerprint(value) if isinstance(value, GraphModule) else id(value)
        return None if node.op == "placeholder" else node.target

    steps = (
        (node.op, target_of(node), repr(torch.fx.map_arg((node.args, node.kwargs), numbers.get)))
        for node in numbers
    )
    return id(module.meta.get("_checkpoint_context_fn")), *steps


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _is_idle(node: Node) -> bool:
    """Dynamo leaves calls in the graph that do nothing, and would make equal blocks differ."""
    is_question = isinstance(_example(node), bool) and not node.users
    return is_question or node.target is torch._C._log_api_usage_once


def _runs(whole: GraphModule, weights: Mapping[Node, str]) -> Iterator[list[Node] | Node]:
    """Yields the nodes of each piece, and alone each switch that outlasts its piece."""
    nodes = [node for node in whole.graph.nodes if node.op in _CALLS and not _is_idle(node)]
    for _, group in itertools.groupby(nodes, _blocks(nodes, weights).get):
        stretch = list(group)
        modes = Modes()
        for node in filter(is_switch, stretch):
            modes.follow(node)
        for is_lasting, members in itertools.groupby(stretch, modes.switches.__contains__):
            run = list(members)
            yield from run if is_lasting else [run]


def _blocks(nodes: Sequence[Node], weights: Mapping[Node, str]) -> dict[Node, str]:
    """A node is in a block if it, or a module's call around it, uses only that block's weights."""
    by_name = blocks_of(weights.values())
    block_of = {node: by_name[name] for node, name in weights.items()}
    if len(set(block_of.values())) == 1:
        return {}

    def scopes(node: Node) -> list[object]:
        return [*node.meta.get("nn_module_stack", ()), node]

    used: dict[object, set[str]] = defaultdict(set)
    for node in nodes:
        for scope in scopes(node):
            used[scope].update(block_of[each] for each in node.all_input_nodes if each in block_of)
    blocks, block = {}, ""
    for node in nodes:
        # Dynamo does not say which module a switch is in, and a tuple must stay with its items.
        is_item = node.target is operator.getitem and isinstance(_example(node.args[0]), tuple)  # type: ignore[arg-type]
        if not is_item and not is_switch(node):
            block = next((min(used[each]) for each in scopes(node) if len(used[each]) == 1), "")
        blocks[node] = block
    return blocks


def _is_copied(node: Node) -> bool:
    """Each piece makes its own constants, and reads for itself a float that an input holds."""
    is_float = node.target == "item" and node.all_input_nodes[0].op == "placeholder"
    return node.op == "get_attr" or (is_float and _is_known_early(_example(node)))


def _is_known_early(example: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return not isinstance(example, (Tensor, *_SYMBOLS)) or not free_unbacked_symbols(example)


def _can_cross(node: Node) -> bool:
    example = _example(node)
    is_plain = isinstance(example, Tensor | torch.SymInt) and _is_known_early(example)
    return is_plain or _is_copied(node)


def _merged_where_needed(runs: list[list[Node] | Node]) -> list[list[Node] | Node]:
    """Joins the pieces that share a value which no backend takes as an input.

    One such is a tensor whose size depends on data. A switch cannot be joined, since it outlasts
    its piece, so then all are.
    """
    place = {node: n for n, run in enumerate(runs) if isinstance(run, list) for node in run}
    merged: list[list[Node] | Node] = []
    reach = -1
    for number, run in enumerate(runs):
        if number > reach:
            merged.append(run)
        elif isinstance(run, list) and isinstance(merged[-1], list):
            merged[-1] = merged[-1] + run
        else:
            return [[node for x in runs for node in (x if isinstance(x, list) else [x])]]
        for node in run if isinstance(run, list) else ():
            if not _can_cross(node):
                reach = max([reach, *(place.get(user, -1) for user in node.users)])
    return merged


def _extract(
    whole: GraphModule, run: list[Node], weights: Mapping[Node, str]
) -> tuple[GraphModule, list[Node], list[Node]]:
    """Returns the piece, and the nodes of `whole` that are its inputs and its outputs."""
    needed = dict.fromkeys(each for node in run for each in node.all_input_nodes)
    members = set(run)
    body = [node for node in needed if node not in members and _is_copied(node)] + run
    members.update(body)
    # A backend needs the symbols that sizes are written in, even if no node uses them.
    given = whole.graph.find_nodes(op="placeholder")
    symbols = [node for node in given if isinstance(_example(node), torch.SymInt)]
    used = (each for node in body for each in node.all_input_nodes if each not in members)
    inputs = list(dict.fromkeys([*symbols, *used]))

    def takes(user: Node, node: Node) -> bool:
        is_outside = user not in members and not _is_idle(user)
        return is_outside and (user.op == "output" or not _is_copied(node))

    outputs = [node for node in run if any(takes(user, node) for user in node.users)]

    graph = Graph()
    copies = {}
    for number, node in enumerate(inputs):
        # The names are in the key of torch's cache, which must not confuse weights with others.
        copies[node] = graph.placeholder(f"{'weight' if node in weights else 'value'}_{number}")
        copies[node].meta.update(example_value=_example(node))
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return GraphModule(whole, graph), inputs, outputs

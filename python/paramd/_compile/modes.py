"""Follows the nodes with which a graph switches torch's modes, such as autocast and no_grad."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch.fx import Node, map_arg


def is_switch(node: Node) -> bool:
    """A call that neither takes nor gives data can only be there to change a mode."""
    nodes = (node, *node.all_input_nodes)
    return all(x.op == "call_function" and x.meta.get("example_value") is None for x in nodes)


class Modes:
    def __init__(self) -> None:
        self.switches: list[Node] = []  # Those that are not known to have been undone.

    def follow(self, switch: Node) -> None:
        if self.switches and _undoes(switch, self.switches[-1]):
            self.switches.pop()
        else:
            self.switches.append(switch)

    def summary(self) -> Hashable:
        """Is equal only where the modes are. A switch that is made again counts once."""
        return tuple(dict.fromkeys(map(_describe, reversed(self.switches))))


def _undoes(switch: Node, last: Node) -> bool:
    if switch.target is last.target is torch._C._set_grad_enabled:
        return switch.args != last.args
    return switch.args == (last,) and "exit" in switch.name


def _describe(switch: Node) -> str:
    return repr((switch.target, map_arg(switch.args, _describe)))

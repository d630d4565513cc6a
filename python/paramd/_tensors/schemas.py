"""Which of its arguments an operation changes in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload

_STATISTICS = frozenset(("running_mean", "running_var"))


def may_write(op: OpOverload) -> set[str]:
    """Returns the names of the arguments that some calls change."""
    arguments = op._schema.arguments
    written = {arg.name for arg in arguments if arg.alias_info and arg.alias_info.is_write}
    if "backward" not in op.name() and "no_" not in op.name():
        # Normalisations update their statistics, although their schemas do not say so.
        written |= _STATISTICS.intersection(argument.name for argument in arguments)
    # Collectives and many extensions also write without saying so. Only their names show it.
    name = op.overloadpacket.__name__
    if not written and ((name.endswith("_") and not name.endswith("__")) or name == "irecv"):
        written.add(arguments[0].name)
    return written


def written_by(op: OpOverload, names: set[str], given: dict[str, Any]) -> set[str]:
    """Narrows what `may_write` has returned to one call, whose arguments are `given`."""
    if op.name() == "c10d::broadcast_":
        group = torch.distributed.ProcessGroup.unbox(given["process_group"])
        return set() if group.rank() == given["root_rank"] else names
    if op.name() == "_c10d_functional::batch_p2p_ops" and "irecv" in given["op_list"]:
        return {"tensors"}
    if not given.get("training", True) or not given.get("use_input_stats", True):
        return names - _STATISTICS
    return names


def by_name(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in op._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs

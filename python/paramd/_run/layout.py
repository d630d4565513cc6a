"""Decides which node runs which shards. Every node computes the same from what all report."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from paramd._native import MAX_SHARDS
from paramd._run.messages import RunError


class Holding(NamedTuple):
    """What one node reports. A node that is new to the run has only the first two."""

    wanted: int  # How many shards it is meant to run.
    hosts_rendezvous: bool
    indices: tuple[int, ...] = ()  # Of the shards that it runs.
    size: int = 0  # Of the cluster that those belong to.
    is_first: bool = False  # It has had shard 0, so it has the snapshots.
    # Layouts are numbered. These are the one that began its cluster, and the last that it was in.
    since: int = 0
    last: int = 0


class Layout(NamedTuple):
    """The lists have an entry for each node."""

    number: int
    since: int
    first: int  # The node with shard 0.
    stale: list[bool]  # The node was away while its shards were given to others.
    whole: list[list[int]]  # The present cluster, with the shards of lost nodes replaced.
    # If the nodes have changed in number or size, that cluster is saved, and this one started.
    resized: list[list[int]] | None


def plan(nodes: list[Holding]) -> Layout:
    number = max(node.last for node in nodes) + 1
    since = max(node.since for node in nodes)
    newest_first = sorted(range(len(nodes)), key=lambda index: -nodes[index].last)
    held: list[list[int]] = [[] for _ in nodes]
    for index in newest_first:
        node = nodes[index]
        if node.since == since and set(node.indices).isdisjoint(itertools.chain(*held)):
            held[index] = list(node.indices)
    stale = [bool(node.indices) and not kept for node, kept in zip(nodes, held, strict=True)]

    first = min(
        newest_first,
        key=lambda index: (
            0 not in held[index],
            not nodes[index].is_first or stale[index],
            not nodes[index].hosts_rendezvous,
            nodes[index].wanted == 0,
            bool(held[index]),
        ),
    )
    if nodes[first].wanted == 0:
        raise RunError(f"node {first} must run shard 0, but has no shards")
    if (total := sum(node.wanted for node in nodes)) > MAX_SHARDS:
        raise RunError(f"the nodes have {total} shards, but a cluster only {MAX_SHARDS}")
    order = sorted(range(len(nodes)), key=lambda index: index != first)
    ideal = _deal(list(range(total)), nodes, [[] for _ in nodes], order)
    if not any(held):
        return Layout(number, number, first, stale, ideal, None)

    size = max(node.size for node, kept in zip(nodes, held, strict=True) if kept)
    whole = _deal(sorted(set(range(size)).difference(*held)), nodes, held, order)
    fits = all(len(shards) == node.wanted for shards, node in zip(whole, nodes, strict=True))
    return Layout(number, since, first, stale, whole, None if fits else ideal)


def _deal(
    vacant: list[int], nodes: list[Holding], held: list[list[int]], order: list[int]
) -> list[list[int]]:
    """Nodes with room take the vacant shards in `order`. Any that are left go to all in turn."""
    dealt = [list(shards) for shards in held]
    with_room = [index for index in order for _ in range(nodes[index].wanted - len(held[index]))]
    if vacant[:1] == [0] and with_room[:1] != order[:1]:
        with_room.insert(0, order[0])
    in_turn = itertools.cycle(index for index in order if nodes[index].wanted)
    for shard, index in zip(vacant, itertools.chain(with_room, in_turn), strict=False):
        dealt[index].append(shard)
    return dealt

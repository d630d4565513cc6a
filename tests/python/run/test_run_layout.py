"""Which node runs which shards, as nodes come and go."""

import pytest

from paramd._run.layout import Holding, plan
from paramd._run.messages import RunError


def new(wanted, *, hosts=False):
    return Holding(wanted, hosts)


def old(*indices, size, since=1, last=1):
    return Holding(len(indices), 0 in indices, indices, size, 0 in indices, since, last)


@pytest.mark.parametrize(
    ("nodes", "whole", "resized"),
    [
        ([new(2), new(1, hosts=True), new(0), new(2)], [[1, 2], [0], [], [3, 4]], None),
        ([new(0), new(2)], [[], [0, 1]], None),
        ([old(2, 3, size=4), old(0, 1, size=4)], [[2, 3], [0, 1]], None),
        ([old(2, size=4), new(1), new(2, hosts=True)], [[2], [3], [0, 1]], None),
        ([old(0, size=1), new(2)], [[0], []], [[0], [1, 2]]),
        ([old(3, size=4), old(0, size=4)], [[3, 2], [0, 1]], [[1], [0]]),
        ([old(0, size=3), new(1)], [[0, 2], [1]], [[0], [1]]),
        ([old(1, size=3), old(2, size=3)], [[1, 0], [2]], [[0], [1]]),
    ],
)
def test_newcomers_take_vacant_shards_and_any_other_change_is_a_resize(nodes, whole, resized):
    layout = plan(nodes)
    assert (layout.whole, layout.resized) == (whole, resized)
    assert 0 in whole[layout.first]
    assert not any(layout.stale)


def test_a_node_that_comes_back_gives_up_shards_that_others_have_got():
    replaced = plan([old(1, size=2), old(0, size=2, last=2), old(1, size=2, last=2)])
    assert (replaced.stale, replaced.whole) == ([True, False, False], [[], [0], [1]])
    left_out = plan([old(1, size=3), old(0, size=2, since=2, last=2)])
    assert (left_out.stale, left_out.whole, left_out.resized) == ([True, False], [[1], [0]], None)


def test_shard_0_returns_to_its_snapshots_after_a_resize_broke_off():
    stopped = Holding(1, False, (), 2, True, 1, 2)
    assert plan([new(1), stopped, old(1, size=2, last=2)]).first == 1


def test_impossible_counts_are_refused():
    with pytest.raises(RunError, match="node 1 must run shard 0, but has no shards"):
        plan([new(1), new(0, hosts=True)])
    with pytest.raises(RunError, match="have 1200 shards"):
        plan([new(600), new(600)])

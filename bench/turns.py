"""Compares two of paramd's set-ups whose speeds differ by less than the machine drifts in a round.

Both stay alive, and take turns of a few steps. A ratio is the median over pairs of adjacent turns.
"""

import functools
import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from statistics import fmean, median
from typing import Any

from bench import memory
from bench.launch import MEMORY_STEPS, WARM_UP_STEPS, Team, launch, step_ends, wait_for_steps
from bench.options import BenchError, Options
from bench.report import Ratio
from bench.settings import Contender, Workload
from bench.step import GIB, LOSS_TOLERANCE

# A turn must not begin while the other side's shards still apply their last step.
_SETTLE_SECONDS = 0.5


@dataclass
class Samples:
    # By micro-batches a step, the mean time of such steps in each turn.
    seconds: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    peaks: list[memory.Peaks] = field(default_factory=list)

    def gibibytes(self, peak: str) -> list[float]:
        return [getattr(each, peak) / GIB for each in self.peaks]


def time_ratios(ours: Samples, theirs: Samples, micro_batches: int) -> list[float]:
    pairs = zip(ours.seconds[micro_batches], theirs.seconds[micro_batches], strict=True)
    return [a / b for a, b in pairs]


def memory_ratio(ours: Samples, theirs: Samples, peak: str) -> float:
    return median(ours.gibibytes(peak)) / median(theirs.gibibytes(peak))


def _take_steps(team: Team, micro_batches: Sequence[int]) -> None:
    until = len(team.by_step()) + len(micro_batches)
    for rank in team.ranks:
        assert rank.process.stdin is not None
        orders = "".join(f"{count * len(team.ranks)}\n" for count in micro_batches)
        rank.process.stdin.write(orders.encode())
        rank.process.stdin.flush()
    wait_for_steps(team.ranks, until, poll_seconds=0.1)
    time.sleep(_SETTLE_SECONDS)


def _take_turn(team: Team, turn: Sequence[int], samples: Samples) -> None:
    """An untimed step comes first, so that each timed one pays for what the last has deferred."""
    _take_steps(team, [1, *turn])
    ends = step_ends(team.by_step())[-len(turn) - 1 :]
    timed = list(zip(turn, (end - start for start, end in pairwise(ends)), strict=True))
    for count in set(turn):
        samples.seconds[count].append(fmean(seconds for each, seconds in timed if each == count))


def _check_agreement(teams: dict[str, Team]) -> None:
    losses = {
        name: [record["loss"] for record in team.ranks[0].records()] for name, team in teams.items()
    }
    for ours, theirs in pairwise(losses.values()):
        pairs = zip(ours, theirs, strict=True)
        if not all(math.isclose(a, b, rel_tol=LOSS_TOLERANCE) for a, b in pairs):
            raise BenchError(f"the losses disagree: {losses}")


def measure(
    contenders: dict[str, Contender],
    workload: Workload,
    options: Options,
    *,
    turn: Sequence[int],
    turns: int,
    check: Callable[[Contender, Team], None] = lambda *_: None,
) -> dict[str, Samples]:
    """`turn` has each timed step's micro-batches. A round starts new processes, and has `turns`.

    `check` is called before a round's first turn and after its last.
    """
    results = {name: Samples() for name in contenders}
    for number in range(options.rounds):
        order = list(contenders)[:: -1 if number % 2 else 1]
        print(f"round {number + 1} of {options.rounds}: {' and '.join(order)}", file=sys.stderr)
        with ExitStack() as stack:
            teams = {}
            for name in order:
                chosen = contenders[name]
                chosen = chosen._replace(settings=chosen.settings | options.overrides)
                team = launch("bench.trainer", {}, chosen, workload, options.cores)
                teams[name] = stack.enter_context(team)
                _take_steps(teams[name], [1] * WARM_UP_STEPS)
                check(chosen, teams[name])
            for _ in range(turns):
                for name in order:
                    _take_turn(teams[name], turn, results[name])
                order.reverse()
            for name in order:
                check(contenders[name], teams[name])
                step = functools.partial(_take_steps, teams[name], [1] * MEMORY_STEPS)
                results[name].peaks.append(teams[name].peaks_during(step))
            _check_agreement(teams)
    return results


def record(results: dict[str, Samples], ratios: Sequence[Ratio]) -> dict[str, Any]:
    samples = {
        name: {"seconds": each.seconds, "peaks": list(map(asdict, each.peaks))}
        for name, each in results.items()
    }
    return {"samples": samples, "ratios": list(map(asdict, ratios))}

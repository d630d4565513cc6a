"""The step of bench/step.py with a standby of each shard, beside the same cluster without.

The standbys get their sums over loopback TCP, and update on the cores that also train.
"""

import time
from statistics import median
from typing import Any

from bench import turns
from bench.launch import Team
from bench.options import BenchError, Options, paramctl
from bench.report import Ratio, print_section, spread
from bench.settings import STANDBY_CONTENDERS, STANDBY_MICRO_BATCHES, WORKLOAD, Contender

TURN = (1, 1, STANDBY_MICRO_BATCHES)
TARGETS = {STANDBY_MICRO_BATCHES: 1.05, 1: None}
FILL_SECONDS = 60


def check_survival(contender: Contender, team: Team) -> None:
    """A job with no room for a standby still runs, and would flatter the figure."""
    assert contender.daemons is not None
    expected = "NODE" if contender.daemons.own_nodes else "DAEMON"
    deadline = time.monotonic() + FILL_SECONDS
    while True:
        (job,) = paramctl("status", f"--address={team.address}")["jobs"]
        if job["survives"] == expected:
            return
        if time.monotonic() > deadline:
            raise BenchError(
                f"the job survives {job['survives']!r}, not {expected!r}: {job['why_not_more']}"
            )
        time.sleep(0.5)


def run(options: Options) -> dict[str, Any] | None:
    if options.only and not STANDBY_CONTENDERS.keys() & options.only:
        return None
    results = turns.measure(
        STANDBY_CONTENDERS, WORKLOAD, options, turn=TURN, turns=options.steps, check=check_survival
    )
    guarded, bare = results.values()
    times = {count: turns.time_ratios(guarded, bare, count) for count in TARGETS}
    ratios = [
        Ratio(f"time of a step of {count}, with / without", median(times[count]), None, most, 3)
        for count, most in TARGETS.items()
    ]
    ratios.append(
        Ratio("shard memory, with / without", turns.memory_ratio(guarded, bare, "shards"))
    )
    rows = [["micro-batches a step:", *(f"{count}, s/step" for count in TARGETS), "shards' GiB"]]
    for name, each in results.items():
        seconds = (spread(each.seconds[count]) for count in TARGETS)
        rows.append([name, *seconds, spread(each.gibibytes("shards"))])
    rows.append(["ratio in a pair of turns", *(spread(each, 3) for each in times.values()), ""])
    print_section("135M Llama with a standby of each shard, without snapshots", rows, ratios)
    return turns.record(results, ratios)

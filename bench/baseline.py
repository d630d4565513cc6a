"""The step of bench/step.py, beside that of a commit whose state did not outlive the daemon."""

import sys
from statistics import median
from typing import Any

from bench import history, turns
from bench.options import Options
from bench.report import Ratio, print_section, spread
from bench.settings import BASELINE, BASELINE_CONTENDERS, WORKLOAD

TURN = (1, 1, 1)


def run(options: Options) -> dict[str, Any] | None:
    if options.only and not BASELINE_CONTENDERS.keys() & options.only:
        return None
    if not history.is_in_checkout(BASELINE):
        print(f"baseline: skipped, since this checkout lacks commit {BASELINE}", file=sys.stderr)
        return None
    history.python_of(BASELINE)  # The build comes before any contender is running.
    results = turns.measure(
        BASELINE_CONTENDERS, WORKLOAD, options, turn=TURN, turns=2 * options.steps
    )
    now, then = results.values()
    times, total = turns.time_ratios(now, then, 1), turns.memory_ratio(now, then, "total")
    ratios = [
        Ratio(f"time of a step, now / {BASELINE}", median(times), at_most=1.02, digits=3),
        Ratio(f"total memory, now / {BASELINE}", total, at_most=1, digits=3),
    ]
    rows = [["", "s/step", "trainer's private GiB", "shards' GiB", "total GiB"]]
    for name, each in results.items():
        peaks = (spread(each.gibibytes(x), 3) for x in ("trainer_private", "shards", "total"))
        rows.append([name, spread(each.seconds[1]), *peaks])
    print_section(f"135M Llama, beside commit {BASELINE}, without snapshots", rows, ratios)
    print(f"\n  Over {len(times)} pairs of turns, the ratio of times is {spread(times, 3)}.")
    return turns.record(results, ratios)

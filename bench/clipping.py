"""The step of bench/step.py with the loop's own clip_grad_norm_, beside max_grad_norm=."""

from statistics import median
from typing import Any

from bench import turns
from bench.options import Options
from bench.report import Ratio, print_section, spread
from bench.settings import CLIPPING_CONTENDERS, WORKLOAD

TURN = (1, 1, 1)


def run(options: Options) -> dict[str, Any] | None:
    if options.only and not CLIPPING_CONTENDERS.keys() & options.only:
        return None
    results = turns.measure(
        CLIPPING_CONTENDERS, WORKLOAD, options, turn=TURN, turns=2 * options.steps
    )
    loop, shards = results.values()
    times = turns.time_ratios(loop, shards, 1)
    title = "time of a step, clip_grad_norm_ / max_grad_norm="
    ratios = [Ratio(title, median(times), at_most=1.02, digits=3)]
    rows = [["", "s/step"], *([name, spread(each.seconds[1])] for name, each in results.items())]
    print_section("135M Llama, clipped by the loop and by the shards", rows, ratios)
    print(f"\n  Over {len(times)} pairs of turns, the ratio of times is {spread(times, 3)}.")
    return turns.record(results, ratios)

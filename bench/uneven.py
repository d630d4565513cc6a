"""A step of several micro-batches whose lengths are long-tailed, beside one of even lengths."""

from statistics import fmean
from typing import Any

from bench.options import Options
from bench.report import Ratio, print_section
from bench.settings import MICRO_BATCHES, UNEVEN_CONTENDERS, UNEVEN_WORKLOAD
from bench.step import measure, record, step_seconds

LENGTHS = ("even", "uneven")
GROWTH_TARGET = 1.25


def run(options: Options) -> dict[str, Any] | None:
    """Steps differ in size, and all contenders take the same ones, so means are compared."""
    seconds, records = {}, {}
    for lengths in LENGTHS:
        workload = UNEVEN_WORKLOAD._replace(lengths=lengths)
        results, settings = measure(UNEVEN_CONTENDERS, workload, options)
        seconds[lengths] = {name: fmean(step_seconds(rounds)) for name, rounds in results.items()}
        records[lengths] = record(results, settings, [])
    if not (names := list(seconds["even"])):
        return None
    ratios = []
    for peer in (name for name in names if "fsdp2" in name):
        for ours in (name for name in names if "fsdp2" not in name):
            even, uneven = (seconds[each][peer] / seconds[each][ours] for each in LENGTHS)
            ratios.append(Ratio(f"speed of {ours} / {peer}, even", even))
            ratios.append(Ratio("the same, uneven", uneven))
            ratios.append(Ratio("growth of the lead", uneven / even, GROWTH_TARGET))
    rows = [(name, *(f"{seconds[each][name]:.2f}" for each in LENGTHS)) for name in names]
    title = f"135M Llama, {MICRO_BATCHES} micro-batches a trainer"
    print_section(title, [("mean s/step:", *LENGTHS), *rows], ratios)
    return records

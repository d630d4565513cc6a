"""What a checkpoint of the 135M Llama costs training, and how fast paramd's move."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from statistics import median
from typing import Any

from bench import disk
from bench.launch import WARM_UP_STEPS, Team, launch, step_ends, wait_for_steps
from bench.options import Options, paramctl
from bench.report import Ratio, print_section, spread
from bench.settings import CHECKPOINTERS, WORKLOAD

SAVES = 3  # In a round.
WINDOW_STEPS = 2  # A checkpoint is waited for at their end. As many undisturbed steps come between.
OURS, DCP = "paramd-snapshot", "dcp-async"

Samples = dict[str, list[float]]


def measure_losses(team: Team, saves: list[tuple[int, int]], samples: Samples) -> None:
    """A window with a checkpoint is compared with the undisturbed ones on both sides of it."""
    by_step = team.by_step()
    ends = step_ends(by_step)
    for first, last in saves:
        start, end = ends[first - 1], ends[last]
        before, after = start - ends[first - 1 - WINDOW_STEPS], ends[last + WINDOW_STEPS] - end
        samples["blocked"].append(max(record["blocked"] for record in by_step[first]))
        samples["lost"].append(end - start - (before + after) / 2)
        samples["step"].append((before + after) / 2 / WINDOW_STEPS)


def measure_rates(team: Team, samples: Samples) -> None:
    """The trainers are idle. The disk gets the same bytes, in as many files as there are shards."""

    def rate(verb: str, name: str) -> tuple[int, float]:
        start = time.monotonic()
        size = paramctl("--address", team.address, "snapshot", verb, "bench", name)["bytes"]
        return size, size / (time.monotonic() - start) / 1e9

    for index in range(SAVES):
        size, written = rate("create", f"timed-{index}")
        samples["write"].append(written)
        direct = disk.rates(team.folder, size, WORKLOAD.shards)
        samples["disk write"].append(direct[0] / 1e9)
        samples["disk read"].append(direct[1] / 1e9)
        samples["restore"].append(rate("restore", f"timed-{index}")[1])


def ratios(results: dict[str, Samples]) -> Iterator[Ratio]:
    if OURS not in results:
        return
    ours = {figure: median(samples) for figure, samples in results[OURS].items()}
    if DCP in results:
        share = ours["blocked"] / median(results[DCP]["blocked"])
        yield Ratio(f"time blocked, paramd / {DCP}", share, at_most=0.1)
    lost = {name: median(each["lost"]) for name, each in results.items() if name != OURS}
    for best in sorted(lost, key=lost.__getitem__)[:1]:
        yield Ratio(f"time lost, paramd / {best}", ours["lost"] / lost[best], at_most=0.5)
    for figure in ("write", "restore"):
        share = ours[figure] / ours["disk write"]
        yield Ratio(f"{figure} / the disk's direct, synced write", share, at_least=0.8)
    yield Ratio("restore / the disk's direct read", ours["restore"] / ours["disk read"])


def run(options: Options) -> dict[str, Any] | None:
    firsts = [WARM_UP_STEPS + (2 * index + 1) * WINDOW_STEPS for index in range(SAVES)]
    saves = [(first, first + WINDOW_STEPS - 1) for first in firsts]
    arguments = {"steps": firsts[-1] + 2 * WINDOW_STEPS, "saves": saves}
    results: dict[str, Samples] = defaultdict(lambda: defaultdict(list))
    for name in options.schedule(CHECKPOINTERS):
        contender = CHECKPOINTERS[name]
        contender = contender._replace(settings=contender.settings | options.overrides)
        with launch("bench.trainer", arguments, contender, WORKLOAD, options.cores) as team:
            wait_for_steps(team.ranks, firsts[-1] + 2 * WINDOW_STEPS)
            measure_losses(team, saves, results[name])
            if name == OURS:
                measure_rates(team, results[name])
    if not results:
        return None

    rows = [("", "call blocks, s", "training lost, s", "undisturbed s/step")]
    rows += [
        (name, spread(each["blocked"], 3), spread(each["lost"]), spread(each["step"]))
        for name, each in results.items()
    ]
    if OURS in results:
        figures = ("write", "restore", "disk write", "disk read")
        rows += [(f"{figure}, GB/s", spread(results[OURS][figure]), "", "") for figure in figures]
    comparisons = list(ratios(results))
    print_section("A checkpoint of the 135M Llama, with its optimizer", rows, comparisons)
    return {"samples": results, "ratios": list(map(asdict, comparisons))}

"""The training step of a 135M Llama: its time and its memory."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from statistics import median
from typing import Any

from bench.launch import Round, run_round
from bench.options import BenchError, Options
from bench.report import Ratio, print_section, print_table, spread
from bench.settings import CONTENDERS, TRAINERS, WORKLOAD, Contender, Workload

GIB = 1 << 30
# Against ZeRO-3, and against FSDP2.
SPEED_TARGETS = {"paramd-shm": (2.1, 1.6), "paramd-grpc": (1.5, 1.1)}
ZERO3 = ("zero3", "zero3-offload")
SHARD_BYTES_PER_ELEMENT = 16  # Master, two moments and the gradient sum.
SHARD_CONSTANT_BYTES = 64 << 20  # Code, threads, the catalog and transport buffers.

# Sums in different orders. torch adds a norm's squares in fp32, so norms differ more.
LOSS_TOLERANCE = 1e-4
NORM_TOLERANCE = 5e-3

Results = dict[str, list[Round]]


def check_agreement(
    name: str, result: Round, first_name: str, first: Round, loss_tolerance: float = LOSS_TOLERANCE
) -> None:
    """Adam would hide a wrongly scaled gradient from the losses, so the norms count too."""
    for what, ours, theirs, tolerance in (
        ("losses", result.losses, first.losses, loss_tolerance),
        ("gradient norms", result.norms, first.norms, NORM_TOLERANCE),
    ):
        pairs = zip(ours, theirs, strict=True)
        if not all(math.isclose(a, b, rel_tol=tolerance) for a, b in pairs):
            raise BenchError(f"the {what} disagree:\n{name}: {ours}\n{first_name}: {theirs}")


def step_seconds(rounds: list[Round]) -> list[float]:
    return [seconds for result in rounds for seconds in result.seconds]


def gibibytes(rounds: list[Round], peak: str) -> list[float]:
    return [getattr(result.peaks, peak) / GIB for result in rounds]


def ratios(results: Results) -> Iterator[Ratio]:
    """ZeRO-3 is represented by whichever of its two forms does better on the figure."""
    seconds = {name: median(step_seconds(rounds)) for name, rounds in results.items()}
    private, shards, total = (
        {name: median(gibibytes(rounds, peak)) for name, rounds in results.items()}
        for peak in ("trainer_private", "shards", "total")
    )

    def best_zero3(figures: dict[str, float]) -> list[str]:
        return sorted(figures.keys() & ZERO3, key=figures.__getitem__)[:1]

    for ours, (over_zero3, over_fsdp2) in SPEED_TARGETS.items():
        if ours not in results:
            continue
        targets: dict[str, float | None] = dict.fromkeys(best_zero3(seconds), over_zero3)
        for peer, target in (targets | {"fsdp2": over_fsdp2, "fsdp2-keep": None}).items():
            if peer in results:
                yield Ratio(f"speed of {ours} / {peer}", seconds[peer] / seconds[ours], target)
        if ours == "paramd-shm" and "plain" in results:
            yield Ratio(f"speed of {ours} / plain", seconds["plain"] / seconds[ours], 1)
        for peer in best_zero3(private):
            share = private[ours] / private[peer]
            yield Ratio(f"trainer's private memory, {ours} / {peer}", share, at_most=1 / 3)
        for peer in best_zero3(total):
            yield Ratio(f"total memory, {ours} / {peer}", total[ours] / total[peer])
        state_bytes = SHARD_BYTES_PER_ELEMENT * results[ours][0].elements
        yield Ratio(
            f"shard memory, {ours} / {SHARD_BYTES_PER_ELEMENT} bytes an element",
            shards[ours] * GIB / state_bytes,
            at_most=1.1 + WORKLOAD.shards * SHARD_CONSTANT_BYTES / state_bytes,
        )


def measure(
    contenders: dict[str, Contender],
    workload: Workload,
    options: Options,
    loss_tolerance: float = LOSS_TOLERANCE,
) -> tuple[Results, dict[str, Any]]:
    """Each chosen contender's rounds, and its settings."""
    results: Results = defaultdict(list)
    settings = {}
    for name in options.schedule(contenders):
        settings[name] = contenders[name].settings | options.overrides
        result = run_round(contenders[name]._replace(settings=settings[name]), workload, options)
        results[name].append(result)
        first_name = next(iter(results))
        check_agreement(name, result, first_name, results[first_name][0], loss_tolerance)
    return results, settings


def table(results: Results) -> list[tuple[str, ...]]:
    head = ("", "s/step", "trainer's private GiB", "shards' GiB", "total GiB", "last loss")
    rows = [
        (
            name,
            spread(step_seconds(rounds)),
            spread(gibibytes(rounds, "trainer_private")),
            spread(gibibytes(rounds, "shards")) if rounds[0].peaks.shards else "",
            spread(gibibytes(rounds, "total")),
            f"{rounds[0].losses[-1]:.5f}",
        )
        for name, rounds in results.items()
    ]
    return [head, *rows]


def record(results: Results, settings: dict[str, Any], comparisons: list[Ratio]) -> dict[str, Any]:
    return {
        "settings": settings,
        "rounds": {name: list(map(asdict, rounds)) for name, rounds in results.items()},
        "ratios": list(map(asdict, comparisons)),
    }


def run(options: Options) -> dict[str, Any] | None:
    results, settings = measure(CONTENDERS, WORKLOAD, options)
    if not results:
        return None
    comparisons = list(ratios(results))
    workload = f"{TRAINERS} trainers x {WORKLOAD.tokens_per_row} tokens, {WORKLOAD.shards} shards"
    print_section(f"135M Llama, fp32, AdamW, clipping, {workload}", table(results), comparisons)
    print(f"\n  The shards' target is 10% more, plus {SHARD_CONSTANT_BYTES >> 20} MiB a shard.\n")
    print_table([(name, json.dumps(chosen)) for name, chosen in settings.items()])
    return record(results, settings, comparisons)

"""What a killed trainer costs, and what slots gain beside a slow one."""

import math
import time
from collections import defaultdict
from dataclasses import asdict
from itertools import pairwise
from statistics import median
from typing import Any

from bench.launch import PATIENCE_SECONDS, WARM_UP_STEPS, launch
from bench.options import BenchError, Options
from bench.report import Ratio, print_section, spread
from bench.settings import CONTENDERS as STEP_CONTENDERS
from bench.settings import SMOLLM2_135M, WORKLOAD, Workload

CONTENDERS = ("killed-trainer", "straggler-slots", "straggler-ranks")
TINY_LLAMA = SMOLLM2_135M | {"vocab_size": 64, "hidden_size": 36, "num_hidden_layers": 1}
STRAGGLER_SLEEPS = [1, 1, 1, 3]


def train(
    workload: Workload, trainers: int, arguments: dict[str, Any], options: Options
) -> tuple[list[float], float]:
    """Each step's seconds, and the last one's gradient norm. Rank 0 may die."""
    contender = STEP_CONTENDERS["paramd-shm"]._replace(processes=trainers)
    deadline = time.monotonic() + PATIENCE_SECONDS
    with launch("bench.elastic_trainer", arguments, contender, workload, options.cores) as team:
        while True:
            records = [record for rank in team.ranks[1:] for record in rank.records()]
            if any(record["step"] == arguments["steps"] for record in records):
                break
            if time.monotonic() > deadline:
                raise BenchError(f"the trainers did not finish in {PATIENCE_SECONDS} s")
            time.sleep(0.1)
        if (team.ranks[0].process.poll() is not None) != ("fatal-step" in arguments):
            raise BenchError("rank 0 did not live as long as planned")
    starts = [
        min(record["at"] for record in records if record["step"] == step)
        for step in range(arguments["steps"] + 1)
    ]
    norm = max(records, key=lambda record: record["step"])["norm"]
    return [end - start for start, end in pairwise(starts)], norm


def steps_lost_to_a_kill(options: Options) -> float:
    """The kill comes at the worst moment, at the end of a backward pass. That step and the next,
    which two trainers take, are compared with those of three."""
    fatal_step = WARM_UP_STEPS + options.steps
    arguments = {"steps": fatal_step + 2, "fatal-step": fatal_step}
    seconds, _ = train(WORKLOAD._replace(rows=3), 3, arguments, options)
    return sum(seconds[fatal_step:]) / median(seconds[WARM_UP_STEPS:fatal_step]) - 2


def run(options: Options) -> dict[str, Any] | None:
    results: dict[str, list[float]] = defaultdict(list)
    norms = []
    for name in options.schedule(CONTENDERS):
        if name == "killed-trainer":
            results[name].append(steps_lost_to_a_kill(options))
            continue
        arguments = {"steps": 1 + options.steps, "fixed": name == "straggler-ranks"}
        workload = WORKLOAD._replace(llama=TINY_LLAMA, rows=8, tokens_per_row=16)
        seconds, norm = train(workload, 4, arguments | {"sleeps": STRAGGLER_SLEEPS}, options)
        results[name] += seconds[1:]
        norms.append(norm)
        if not math.isclose(norm, norms[0], rel_tol=1e-4):
            raise BenchError(f"the gradient norms disagree: {norms}")
    if not results:
        return None

    medians = {name: median(samples) for name, samples in results.items()}
    comparisons = []
    if "killed-trainer" in medians:
        lost = medians["killed-trainer"]
        comparisons.append(Ratio("steps lost to one killed trainer of three", lost, at_most=2))
    if medians.keys() >= {"straggler-slots", "straggler-ranks"}:
        gain = medians["straggler-ranks"] / medians["straggler-slots"]
        comparisons.append(Ratio("speed beside a slow trainer, slots / ranks", gain, at_least=1.7))
    rows = [
        (name, spread(samples), "steps lost" if name == "killed-trainer" else "s/step")
        for name, samples in results.items()
    ]
    print_section("Elastic training", rows, comparisons)
    return {"samples": results, "ratios": list(map(asdict, comparisons))}

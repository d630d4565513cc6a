"""Ten times the usual size. Time and memory must grow no faster than the work."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import pairwise
from statistics import median
from typing import Any

import psutil

from bench.launch import WARM_UP_STEPS, Team, run_round, start_team, step_ends, wait_for_steps
from bench.options import PROGRAMS, Options, paramctl, python_module
from bench.report import Ratio, print_section
from bench.settings import CONTENDERS as STEP_CONTENDERS
from bench.settings import SMOLLM2_135M, WORKLOAD

MIB = 1 << 20
LLAMA_1B = SMOLLM2_135M | {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 20,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}
# The shards' 16 bytes an element, the trainer's model until it has attached, and its working set.
LLAMA_1B_BYTES = 21 << 30
FLAT = 1.05

Figures = dict[str, float]


@contextmanager
def team_of(command: list[str], trainers: int, shards: int, options: Options) -> Iterator[Team]:
    contender = STEP_CONTENDERS["paramd-grpc"]._replace(processes=trainers)
    with start_team(command, contender, WORKLOAD._replace(shards=shards), options.cores) as team:
        yield team


def resources(team: Team) -> Figures:
    figures: Figures = {}
    for who, pids in (("shards", team.shards), ("trainers", [r.process.pid for r in team.ranks])):
        processes = [psutil.Process(pid) for pid in pids]
        figures[f"{who}' MiB"] = sum(each.memory_full_info().pss for each in processes) / MIB
        figures[f"{who}' threads"] = sum(each.num_threads() for each in processes)
        figures[f"{who}' descriptors"] = sum(each.num_fds() for each in processes)
    return figures


def intervals(team: Team) -> list[float]:
    return [end - start for start, end in pairwise(step_ends(team.by_step()))]


def of_model(llama: dict[str, Any], options: Options) -> Figures:
    contender = STEP_CONTENDERS["paramd-shm"]._replace(processes=1)
    result = run_round(contender, WORKLOAD._replace(llama=llama, rows=1), options)
    return {
        "millions of parameters": result.elements / 1e6,
        "s/step": median(result.seconds),
        "shards' MiB": result.peaks.shards / MIB,
        "trainer's private MiB": result.peaks.trainer_private / MIB,
    }


def of_tensors(count: int, options: Options) -> Figures:
    marks = list(range(1, WARM_UP_STEPS + options.steps + 1))
    command = python_module("bench.scale_trainer", tensors=count, transport="grpc", marks=marks)
    with team_of(command, 1, 2, options) as team:
        wait_for_steps(team.ranks, 2 + len(marks))
        attach, *steps = intervals(team)
        figures = {"tensors": count, "attach, s": attach, "s/step": median(steps[WARM_UP_STEPS:])}
        figures |= resources(team)
        for verb in ("create", "restore"):
            start = time.monotonic()
            paramctl("snapshot", verb, "bench", "timed", f"--address={team.address}")
            figures[f"snapshot {verb}, s"] = time.monotonic() - start
    return figures


def of_trainers(count: int, options: Options) -> Figures:
    steps = 100
    command = [str(PROGRAMS / "light_trainer"), f"--steps={steps}", "--transport=grpc"]
    with team_of(command, count, 8, options) as team:
        wait_for_steps(team.ranks, steps, poll_seconds=1)
        return {"trainers": count, "ms/step": 1000 * median(intervals(team))} | resources(team)


def grow(title: str, small: Figures, large: Figures, flat: tuple[str, ...] = ()) -> Any:
    """The first figure is the work. The others may grow as it does, unless they end in `flat`."""
    work, *others = small
    growth = large[work] / small[work]
    ratios = [
        Ratio(name, large[name] / small[name], at_most=FLAT if name.endswith(flat) else growth)
        for name in others
    ]
    print_section(title, [(n, f"{small[n]:.5g}", f"{large[n]:.5g}") for n in small], ratios)
    return {"small": small, "large": large, "ratios": list(map(asdict, ratios))}


def model(options: Options) -> Any:
    if psutil.virtual_memory().available < LLAMA_1B_BYTES:
        print(f"\nscale-model: skipped, since it needs {LLAMA_1B_BYTES >> 30} GiB of free memory")
        return None
    small, large = (of_model(llama, options) for llama in (SMOLLM2_135M, LLAMA_1B))
    return grow("A larger Llama, on 1 trainer and 2 shards", small, large)


def tensors(options: Options) -> Any:
    small, large = (of_tensors(count, options) for count in (5_000, 50_000))
    return grow("More tensors, on 1 trainer and 2 shards", small, large, ("threads", "descriptors"))


def trainers(options: Options) -> Any:
    small, large = (of_trainers(count, options) for count in (8, 64))
    return grow("More C++ trainers, on 8 shards", small, large)


def steps(options: Options) -> Any:
    results = {}
    # The second and the third are sampled: between two snapshots, while the trainers go on.
    marks = [1, 1_250, 10_250, 10_450]
    for transport in ("grpc", "shm"):
        command = python_module(
            "bench.scale_trainer", tensors=8, transport=transport, marks=marks, snapshot_every=500
        )
        with team_of(command, 2, 2, options) as team:
            samples = []
            for index in (1, 2):
                wait_for_steps(team.ranks, 3 + index)
                figures = resources(team)
                pace = 1000 * intervals(team)[1 + index] / (marks[index] - marks[index - 1])
                samples.append({"step": marks[index], "ms/step": pace} | figures)
        early, late = samples
        results[transport] = grow(f"A long run over {transport}", early, late, tuple(late))
    return results


CASES: dict[str, Callable[[Options], Any]] = {
    "scale-model": model,
    "scale-tensors": tensors,
    "scale-trainers": trainers,
    "scale-steps": steps,
}


def run(options: Options) -> dict[str, Any] | None:
    chosen = (name for name in CASES if not options.only or name in options.only)
    return {name: CASES[name](options) for name in chosen} or None

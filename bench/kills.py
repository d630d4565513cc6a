"""Useful steps while processes are killed: under paramd-run, and ZeRO-3 under torchrun.

Both launchers restart all trainers when one dies. paramd has its default snapshots.
"""

import itertools
import json
import math
import random
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import psutil

from bench import script
from bench.launch import PATIENCE_SECONDS, WARM_UP_STEPS, remove_deepspeed_buffers
from bench.options import ROOT, BenchError, Options, child_environment, python_module
from bench.report import Ratio, print_section, spread
from bench.settings import CHECKPOINTERS, TRAINERS, WORKLOAD, Contender
from bench.step import LOSS_TOLERANCE

OURS, UNHARMED, PEER = "paramd-killed", "paramd-unharmed", "zero3-killed"
CONTENDERS = {
    OURS: CHECKPOINTERS["paramd-snapshot"],
    UNHARMED: CHECKPOINTERS["paramd-snapshot"],
    PEER: CHECKPOINTERS["zero3-save"],  # Of DeepSpeed's writers, this one costs training least.
}
TRIAL_STEPS = 3
STEPS_ALIKE = 5  # Later, rounding has taken the two engines' losses apart.

_Found = TypeVar("_Found")


@dataclass(frozen=True)
class Outcome:
    seconds: float
    useful_steps: int
    kills: list[tuple[float, str]]  # Each one's second and victim.
    records: list[Any]  # Rank 0's, with the warm-up's and those of repeated steps.

    @property
    def rate(self) -> float:
        return self.useful_steps / self.seconds


class Run:
    def __init__(self, launcher: subprocess.Popen[bytes], folder: Path) -> None:
        self._launcher = launcher
        self._folder = folder

    def records(self) -> list[Any]:
        report = self._folder / "rank0.jsonl"
        lines = report.read_text().split("\n")[:-1] if report.exists() else []
        return list(map(json.loads, lines))

    def first_record(self, matches: Callable[[Any], bool]) -> Any:
        return self._await(lambda: next(filter(matches, self.records()), None))

    def kill(self, victim: str) -> None:
        """If the victim is being restarted, this waits for it."""
        self._await(lambda: self._processes().get(victim)).kill()

    def _processes(self) -> dict[str, psutil.Process]:
        found = {}
        for child in psutil.Process(self._launcher.pid).children():
            with suppress(psutil.Error):
                words = child.cmdline()
                if "--shard-index" in words:
                    found[f"shard {words[words.index('--shard-index') + 1]}"] = child
                elif rank := child.environ().get("RANK"):
                    found[f"rank {rank}"] = child
        return found

    def _await(self, find: Callable[[], _Found | None]) -> _Found:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._launcher.poll() is None and time.monotonic() < deadline:
            if (found := find()) is not None:
                return found
            time.sleep(0.2)
        raise BenchError(f"the run has ended or stalled:\n{(self._folder / 'log').read_text()}")


def stop(launcher: subprocess.Popen[bytes]) -> None:
    """Kills it with all that it has started, so that nothing is saved."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(launcher.pid)
        root.suspend()  # Or it would start new processes meanwhile.
        for process in [*root.children(recursive=True), root]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    launcher.wait()


@contextmanager
def start(contender: Contender, save_every: int, options: Options) -> Iterator[Run]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        port = script.free_port()
        stack.callback(remove_deepspeed_buffers, port)
        command = script.TORCHRUN.copy()
        if contender.engine == "paramd":
            command = [*script.CONTENDERS[script.OURS], f"--data-dir={folder / 'shards'}"]
        command += [f"--nproc-per-node={TRAINERS}", f"--max-restarts={2 * options.kills}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        command += python_module(
            "bench.restarting_trainer",
            engine=contender.engine,
            settings=contender.settings | options.overrides,
            workload=WORKLOAD,
            save_every=save_every,
            folder=str(folder),
        )[1:]
        environment = child_environment(max(1, options.cores // TRAINERS))
        environment |= {"CROSS_RANK": "0", "CROSS_SIZE": "1"}  # As DeepSpeed's launcher says.
        environment.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # The peer gets paramd-run's too.
        with (folder / "log").open("w") as log:
            launcher = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
        stack.callback(stop, launcher)
        yield Run(launcher, folder)


def plan_kills(contender: Contender, options: Options) -> list[tuple[float, str]]:
    """Each comes in the middle half of its period, at the same second for all contenders.

    No process is killed again before all others have been. A keeper's death costs nothing, so
    keepers are no victims.
    """
    moments, order = random.Random(0), random.Random(1)
    names = [f"rank {rank}" for rank in range(TRAINERS)]
    if contender.engine == "paramd":
        names += [f"shard {index}" for index in range(WORKLOAD.shards)]
    victims = (name for _ in itertools.count() for name in order.sample(names, len(names)))
    return [
        ((period + moments.uniform(0.25, 0.75)) * options.seconds_per_kill, next(victims))
        for period in range(options.kills)
    ]


def best_interval(step_seconds: float, save_seconds: float, seconds_per_kill: float) -> int:
    """Steps between checkpoints. A kill loses half of a cycle on average, as in Young's formula."""

    def useful_share(steps: int) -> float:
        cycle = steps * step_seconds + save_seconds
        return steps * step_seconds / cycle * (1 - cycle / 2 / seconds_per_kill)

    return max(range(1, 2 + int(seconds_per_kill / step_seconds)), key=useful_share)


def step_seconds(records: list[Any]) -> list[float]:
    """Leaves out checkpoints, restarts and the first warm-up."""
    return [
        after["end"] - after["saving"] - before["end"]
        for before, after in itertools.pairwise(records[WARM_UP_STEPS - 1 :])
        if before["pid"] == after["pid"]
    ]


def choose_interval(options: Options) -> tuple[int, str]:
    """Times the peer's steps and checkpoints in a short run. Also returns a line for the report."""
    with start(CONTENDERS[PEER], 1, options) as run:
        run.first_record(lambda record: record["step"] == WARM_UP_STEPS + TRIAL_STEPS)
        records = run.records()
    step = median(step_seconds(records))
    save = median(record["saving"] for record in records[WARM_UP_STEPS:])
    steps = best_interval(step, save, options.seconds_per_kill)
    reason = f"in a trial, a step took {step:.2f} s and a checkpoint {save:.2f} s"
    return steps, f"ZeRO-3 saves every {steps} steps, its best interval: {reason}."


def train(name: str, save_every: int, options: Options) -> Outcome:
    """Counts from the end of the warm-up to the end of the first step after the time is up."""
    kills = [] if name == UNHARMED else plan_kills(CONTENDERS[name], options)
    seconds = options.seconds_per_kill * max(1, len(kills))
    # The peer begins with a checkpoint, so that it cannot lose steps that were never counted.
    warm_up = math.ceil(WARM_UP_STEPS / save_every) * save_every
    with start(CONTENDERS[name], save_every, options) as run:
        first = run.first_record(lambda record: record["step"] == warm_up)
        for second, victim in kills:
            time.sleep(max(0, first["end"] + second - time.monotonic()))
            run.kill(victim)
        end = max(first["end"] + seconds, time.monotonic())
        time.sleep(max(0, end - time.monotonic()))
        last = run.first_record(lambda record: record["end"] >= end)
        return Outcome(last["end"] - first["end"], last["step"] - warm_up, kills, run.records())


def check_agreement(results: dict[str, Outcome]) -> None:
    """A step has the same loss when it is repeated after a kill, and in the unharmed run."""
    seen: dict[tuple[str, int], tuple[str, float]] = {}
    for name, outcome in results.items():
        for record in outcome.records:
            step, loss = record["step"], record["loss"]
            engine = CONTENDERS[name].engine if step > STEPS_ALIKE else "any"
            other, expected = seen.setdefault((engine, step), (name, loss))
            if not math.isclose(loss, expected, rel_tol=LOSS_TOLERANCE):
                raise BenchError(f"step {step}'s loss is {loss} in {name}, {expected} in {other}")


def run(options: Options) -> dict[str, Any] | None:
    results: dict[str, Outcome] = {}
    note = ""
    for name in replace(options, rounds=1).schedule(CONTENDERS):
        save_every = 1
        if name == PEER:
            save_every, note = choose_interval(options)
        results[name] = train(name, save_every, options)
        check_agreement(results)
    if not results:
        return None

    ratios = [
        Ratio(f"useful steps, {OURS} / {other}", results[OURS].rate / results[other].rate, target)
        for other, target in ((PEER, 3.0), (UNHARMED, 0.9))
        if results.keys() >= {OURS, other}
    ]
    rows = [["", "useful steps", "seconds", "a minute", "s/step", "killed"]]
    for name, each in results.items():
        counts = [str(each.useful_steps), f"{each.seconds:.0f}", f"{60 * each.rate:.1f}"]
        victims = ", ".join(victim for _, victim in each.kills)
        rows.append([name, *counts, spread(step_seconds(each.records)), victims])
    title = f"135M Llama, with a process killed every {options.seconds_per_kill} s"
    print_section(title, rows, ratios)
    if note:
        print(f"\n  {note}")
    outcomes = {name: asdict(each) for name, each in results.items()}
    return {"outcomes": outcomes, "interval": note, "ratios": list(map(asdict, ratios))}

"""Runs one contender's processes for one round of training."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from bench import memory
from bench.options import ROOT, BenchError, Options, child_environment
from bench.settings import Contender, Workload

# The first step allocates the optimizer's state; in the second, prefetchers first use their trace.
WARM_UP_STEPS = 2
MEMORY_STEPS = 1
PATIENCE_SECONDS = 900  # DeepSpeed's first run compiles its kernels.


@dataclass(frozen=True)
class Round:
    seconds: list[float]  # Of the timed steps.
    losses: list[float]  # Of every step, averaged over the ranks.
    norms: list[float]
    peaks: memory.Peaks
    elements: int


class Rank:
    def __init__(self, command: list[str], environment: dict[str, str], folder: Path) -> None:
        self._report = folder / f"rank{environment['RANK']}.jsonl"
        self._report.touch()
        self._log = self._report.with_suffix(".log")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, f"--report={self._report}"],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # So that a checkpoint writer ends with it.
            )

    def records(self) -> list[Any]:
        if self.process.poll() is not None:
            raise BenchError(f"a trainer ended early:\n{self._log.read_text()}")
        return [json.loads(line) for line in self._report.read_text().split("\n")[:-1]]

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()


def wait_for_steps(ranks: list[Rank], steps: int) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while min(len(rank.records()) for rank in ranks) < steps:
        if time.monotonic() > deadline:
            raise BenchError(f"the trainers did not reach step {steps} in {PATIENCE_SECONDS} s")
        time.sleep(0.02)


def remove_deepspeed_buffers(port: str) -> None:
    for path in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_{os.getuid()}_*_{port}_*"):
        path.unlink()


@dataclass(frozen=True)
class Team:
    ranks: list[Rank]
    shards: list[int]  # Process ids.
    address: str
    folder: Path

    def by_step(self) -> list[tuple[Any, ...]]:
        return list(zip(*(rank.records() for rank in self.ranks), strict=True))


def step_ends(by_step: list[tuple[Any, ...]]) -> list[float]:
    """From the end of one step to the end of the next, work that is deferred still counts."""
    return [max(record["end"] for record in records) for records in by_step]


@contextmanager
def launch(
    module: str, arguments: dict[str, Any], contender: Contender, workload: Workload, cores: int
) -> Iterator[Team]:
    """Starts the contender's trainers, which get `arguments` as JSON."""
    arguments = arguments | {"settings": contender.settings, "workload": workload}
    command = [sys.executable, "-m", module, f"--engine={contender.engine}"]
    command += [f"--{name}={json.dumps(value)}" for name, value in arguments.items()]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        environment = child_environment(max(1, cores // contender.processes)) | {
            "WORLD_SIZE": str(contender.processes),
            "CROSS_RANK": "0",  # Of the machines, as DeepSpeed's launcher says.
            "CROSS_SIZE": "1",
            "DS_ACCELERATOR": workload.device.partition(":")[0],
            "BENCH_RENDEZVOUS": f"file://{folder}/rendezvous",
            # Nothing listens there. DeepSpeed names shared memory after it, and leaves that behind.
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(os.getpid()),
        }
        stack.callback(remove_deepspeed_buffers, environment["MASTER_PORT"])

        shards: list[int] = []
        if contender.engine == "paramd":
            from paramd import LocalCluster

            cluster = stack.enter_context(LocalCluster(workload.shards, device=workload.device))
            environment["PARAMD_ADDRESS"] = cluster.address
            shards = list(cluster.pids)

        ranks = []
        for index in map(str, range(contender.processes)):
            ranks.append(Rank(command, environment | {"RANK": index, "LOCAL_RANK": index}, folder))
            stack.callback(ranks[-1].stop)
        yield Team(ranks, shards, environment.get("PARAMD_ADDRESS", ""), folder)


def run_round(contender: Contender, workload: Workload, options: Options) -> Round:
    timed_until = WARM_UP_STEPS + options.steps
    steps = timed_until + MEMORY_STEPS
    with launch("bench.trainer", {"steps": steps}, contender, workload, options.cores) as team:
        wait_for_steps(team.ranks, timed_until)
        trainers = [rank.process.pid for rank in team.ranks]
        peaks = memory.peaks_during(
            lambda: wait_for_steps(team.ranks, steps), trainers, team.shards
        )
        by_step = team.by_step()

    ends = step_ends(by_step)
    return Round(
        seconds=[end - start for start, end in pairwise(ends[WARM_UP_STEPS - 1 : timed_until])],
        losses=[fmean(record["loss"] for record in records) for records in by_step],
        norms=[records[0]["norm"] for records in by_step],
        peaks=peaks,
        elements=by_step[0][0]["elements"],
    )

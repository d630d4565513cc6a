"""Runs one contender's processes for one round of the training step."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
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
            )

    def records(self) -> list[Any]:
        if self.process.poll() is not None:
            raise BenchError(f"a trainer ended early:\n{self._log.read_text()}")
        return [json.loads(line) for line in self._report.read_text().split("\n")[:-1]]

    def stop(self) -> None:
        self.process.kill()
        self.process.communicate()


def _wait_for_steps(ranks: list[Rank], steps: int) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while min(len(rank.records()) for rank in ranks) < steps:
        if time.monotonic() > deadline:
            raise BenchError(f"the trainers did not reach step {steps} in {PATIENCE_SECONDS} s")
        time.sleep(0.02)


def _remove_deepspeed_buffers(port: str) -> None:
    for path in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_{os.getuid()}_*_{port}_*"):
        path.unlink()


def run_round(contender: Contender, workload: Workload, options: Options) -> Round:
    timed_until = WARM_UP_STEPS + options.steps
    steps = timed_until + MEMORY_STEPS
    command = [sys.executable, "-m", "bench.trainer", f"--engine={contender.engine}"]
    command += [f"--settings={json.dumps(contender.settings)}", f"--steps={steps}"]
    command += [f"--workload={json.dumps(workload)}"]

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        environment = child_environment(max(1, options.cores // contender.processes)) | {
            "WORLD_SIZE": str(contender.processes),
            "DS_ACCELERATOR": workload.device.partition(":")[0],
            "BENCH_RENDEZVOUS": f"file://{folder}/rendezvous",
            # Nothing listens there. DeepSpeed names shared memory after it, and leaves that behind.
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(os.getpid()),
        }
        stack.callback(_remove_deepspeed_buffers, environment["MASTER_PORT"])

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

        _wait_for_steps(ranks, timed_until)
        trainers = [rank.process.pid for rank in ranks]
        peaks = memory.peaks_during(lambda: _wait_for_steps(ranks, steps), trainers, shards)
        by_step = list(zip(*(rank.records() for rank in ranks), strict=True))

    # From the end of one step to the end of the next, so work that is deferred still counts.
    ends = [max(record["end"] for record in records) for records in by_step]
    return Round(
        seconds=[end - start for start, end in pairwise(ends[WARM_UP_STEPS - 1 : timed_until])],
        losses=[fmean(record["loss"] for record in records) for records in by_step],
        norms=[records[0]["norm"] for records in by_step],
        peaks=peaks,
        elements=by_step[0][0]["elements"],
    )

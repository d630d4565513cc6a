"""Runs one contender's processes for one round of training."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from bench import history, hosts, memory, shards
from bench.options import ROOT, BenchError, Options, child_environment, python_module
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
    link_bytes: float  # Of rank 0's host, in a timed step.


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


def wait_for_steps(ranks: list[Rank], steps: int, poll_seconds: float = 0.02) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while min(len(rank.records()) for rank in ranks) < steps:
        if time.monotonic() > deadline:
            raise BenchError(f"the trainers did not reach step {steps} in {PATIENCE_SECONDS} s")
        time.sleep(poll_seconds)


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
        """The steps that every rank has reported."""
        return list(zip(*(rank.records() for rank in self.ranks), strict=False))

    def peaks_during(self, wait: Callable[[], None]) -> memory.Peaks:
        trainers = [rank.process.pid for rank in self.ranks]
        return memory.peaks_during(wait, trainers, self.shards + shards.keepers_of(self.shards))


def step_ends(by_step: list[tuple[Any, ...]]) -> list[float]:
    """From the end of one step to the end of the next, work that is deferred still counts."""
    return [max(record["end"] for record in records) for records in by_step]


def launch(
    module: str, arguments: dict[str, Any], contender: Contender, workload: Workload, cores: int
) -> AbstractContextManager[Team]:
    """Starts trainers that are a Python module, and tells them the contender and the workload."""
    described = {"engine": contender.engine, "settings": contender.settings, "workload": workload}
    command = python_module(module, **described, **arguments)
    if contender.daemons:
        command[0] = str(history.python_of(contender.daemons.commit))
    return start_team(command, contender, workload, cores)


@contextmanager
def start_team(
    command: list[str], contender: Contender, workload: Workload, cores: int
) -> Iterator[Team]:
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

        sites: list[hosts.Host] = []
        if contender.link:
            sites = stack.enter_context(hosts.network(workload.shards, contender.link))
            environment["GLOO_SOCKET_IFNAME"] = hosts.INTERFACE

        cluster = shards.Cluster("", [])
        if contender.engine.startswith("paramd"):
            if sites:
                running = shards.on_hosts(sites, folder, contender.standbys, contender.relays)
            elif contender.daemons:
                running = shards.by_hand(workload.shards, contender.daemons, folder)
            else:
                running = shards.on_this_host(workload, folder if contender.secured else None)
            cluster = stack.enter_context(running)
            environment["PARAMD_ADDRESS"] = cluster.address
            environment["PARAMD_CREDENTIALS"] = str(folder) if contender.secured else ""

        ranks = []
        for index in range(contender.processes):
            own = {"RANK": str(index), "LOCAL_RANK": str(index)}
            site = index * len(sites) // contender.processes
            with sites[site].entered() if sites else nullcontext():
                ranks.append(Rank(command, environment | own, folder))
            stack.callback(ranks[-1].stop)
        yield Team(ranks, cluster.pids, cluster.address, folder)


def run_round(contender: Contender, workload: Workload, options: Options) -> Round:
    timed_until = WARM_UP_STEPS + options.steps
    steps = timed_until + MEMORY_STEPS
    with launch("bench.trainer", {"steps": steps}, contender, workload, options.cores) as team:
        wait_for_steps(team.ranks, timed_until)
        peaks = team.peaks_during(lambda: wait_for_steps(team.ranks, steps))
        by_step = team.by_step()

    ends = step_ends(by_step)
    moved = [records[0]["link_bytes"] for records in by_step]
    return Round(
        seconds=[end - start for start, end in pairwise(ends[WARM_UP_STEPS - 1 : timed_until])],
        losses=[fmean(record["loss"] for record in records) for records in by_step],
        norms=[records[0]["norm"] for records in by_step],
        peaks=peaks,
        elements=by_step[0][0]["elements"],
        link_bytes=(moved[timed_until - 1] - moved[WARM_UP_STEPS - 1]) / options.steps,
    )

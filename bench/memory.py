"""Measures memory, the same way for every contender."""

import contextlib
import ctypes
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Event


@dataclass(frozen=True)
class Peaks:
    """In bytes."""

    # Anonymous memory of the largest trainer. Mappings shared with shards count below.
    trainer_private: int
    # Resident memory of all shards and their keepers, with everything they map.
    shards: int
    # Proportional set sizes of trainers and shards, in which a shared page counts once.
    total: int


def _read(pid: int, file: str, field: str) -> int:
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def peaks_during(wait: Callable[[], None], trainers: Sequence[int], shards: Sequence[int]) -> Peaks:
    """Takes process ids. Sampling slows the processes, so nothing should be timed meanwhile."""
    done = Event()

    def peak(sample: Callable[[], int], interval_seconds: float) -> int:
        largest = sample()
        while not done.is_set():
            time.sleep(interval_seconds)
            largest = max(largest, sample())
        return largest

    with ThreadPoolExecutor(3) as pool:
        private = pool.submit(
            peak, lambda: max(_read(pid, "status", "RssAnon") for pid in trainers), 0.003
        )
        resident = pool.submit(
            peak, lambda: sum(_read(pid, "status", "VmRSS") for pid in shards), 0.01
        )
        # Reading this walks the page tables, hence the longer interval.
        total = pool.submit(
            peak, lambda: sum(_read(p, "smaps_rollup", "Pss") for p in [*trainers, *shards]), 0.05
        )
        try:
            wait()
        finally:
            done.set()
    return Peaks(private.result(), resident.result(), total.result())


@contextlib.contextmanager
def own_peak() -> Iterator[Callable[[], int]]:
    """Gives a function that tells, afterwards, by how much this process grew at most."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _read(os.getpid(), "status", "VmRSS")
    yield lambda: highest - before
    highest = _read(os.getpid(), "status", "VmHWM")

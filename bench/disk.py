"""The disk's own rates: large direct transfers, with nothing else to do."""

import mmap
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BLOCK_BYTES = 8 << 20


def _write(path: Path, blocks: int, block: mmap.mmap) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    os.posix_fallocate(descriptor, 0, blocks * BLOCK_BYTES)
    for _ in range(blocks):
        os.write(descriptor, block)
    os.fsync(descriptor)
    os.close(descriptor)


def _read(path: Path, blocks: int, block: mmap.mmap) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    for _ in range(blocks):
        os.readv(descriptor, [block])
    os.close(descriptor)


def rates(folder: Path, size: int, streams: int) -> tuple[float, float]:
    """Bytes a second, of a synced write and of a read, over that many files at once."""
    blocks = size // streams // BLOCK_BYTES
    paths = [folder / f"stream-{index}" for index in range(streams)]
    buffers = [mmap.mmap(-1, BLOCK_BYTES) for _ in paths]
    for buffer in buffers:
        buffer.write(os.urandom(BLOCK_BYTES))  # A virtual disk may skip zeros.

    def rate(move: Callable[[Path, int, mmap.mmap], None]) -> float:
        start = time.monotonic()
        with ThreadPoolExecutor(streams) as pool:
            list(pool.map(move, paths, [blocks] * streams, buffers))
        return streams * blocks * BLOCK_BYTES / (time.monotonic() - start)

    result = rate(_write), rate(_read)
    for path in paths:
        path.unlink()
    return result

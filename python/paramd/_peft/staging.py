"""The hidden folder that an export collects its files in.

The names and locks are those of client/export_folder.cc, so that either kind of export removes what
a killed one has left, and spares one that is under way.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

_PREFIX = ".paramd-export-"
_LOCK = ".paramd-lock"


@contextlib.contextmanager
def staging_in(folder: Path) -> Iterator[Path]:
    staging = folder / f"{_PREFIX}{secrets.token_hex(8)}"
    with contextlib.ExitStack() as stack:
        with locked(folder):  # Until it has its own lock, a new one looks abandoned.
            for other in list(folder.glob(f"{_PREFIX}*")):
                if _is_free(other):
                    shutil.rmtree(other, ignore_errors=True)  # Its owner may be doing the same.
            staging.mkdir()
            stack.callback(shutil.rmtree, staging, ignore_errors=True)
            stack.enter_context(locked(staging))
        yield staging


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Waits for the holder. On a file system without locks, it excludes nobody."""
    path = folder / _LOCK
    while True:
        with _opened(path, os.O_CREAT) as descriptor:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if not _is_at(path, descriptor):  # The previous holder has removed it.
                continue
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    path.unlink()
                with contextlib.suppress(OSError):  # Closing is not enough after a fork.
                    fcntl.flock(descriptor, fcntl.LOCK_UN)
            return


def _is_free(folder: Path) -> bool:
    """False if that cannot be known."""
    try:
        with _opened(folder / _LOCK) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return path.stat().st_ino == os.fstat(descriptor).st_ino
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def _opened(path: Path, flags: int = 0) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)

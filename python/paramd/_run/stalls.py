"""Finds workers that are alive, but that the cluster has expelled as frozen or hung.

The other ranks would wait for such a worker in their next collective, for half an hour.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable

from paramd._run.progress import Progress, Stall

_POLL_SECONDS = 2


class StallWatch:
    """Asks the cluster from a thread, since an answer may take seconds. Call `stop` in any case."""

    def __init__(self, read: Callable[[float], Progress | None], before: Progress) -> None:
        self.stalls: frozenset[Stall] = frozenset()  # These began after `before`.
        self.is_ready = True  # Whether the cluster was, when last asked.
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._poll, args=(read, before), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _poll(self, read: Callable[[float], Progress | None], before: Progress) -> None:
        while not self._stopping.wait(_POLL_SECONDS):
            with contextlib.suppress(OSError):  # The machine may be short of processes for a while.
                now = read(_POLL_SECONDS)
                self.is_ready = now is not None and now.ready
                self.stalls = frozenset() if now is None else now.stalls - before.stalls


def session_of(stall: Stall) -> int | None:
    """The Unix session of a trainer that is alive on this machine. Each worker leads one."""
    host, _, pid = stall.label.rpartition(" pid ")
    if host != socket.gethostname() or not pid.isdecimal():
        return None
    try:
        return os.getsid(int(pid))
    except (OSError, OverflowError):
        return None

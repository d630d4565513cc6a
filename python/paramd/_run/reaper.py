"""Cleans up after the launcher, even if that is killed. The watching process runs this file."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path


class Reaper:
    """When it is closed, or the launcher dies, it kills the watched groups and removes `folder`."""

    def __init__(self, folder: Path) -> None:
        self._groups: list[int] = []
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )

    def watch(self, groups: Iterable[int]) -> None:
        """Replaces the watched groups."""
        self._groups = list(groups)
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(" ".join(map(str, self._groups)).encode() + b"\n")

    def forget_ended(self) -> None:
        """Call this often: the id of a group that has ended may go to a stranger."""
        alive = [group for group in self._groups if _signal(group, 0)]
        if alive != self._groups:
            self.watch(alive)

    def kill_group(self, group: int) -> None:
        if group in self._groups:
            _signal(group, signal.SIGKILL)

    def kill(self) -> None:
        """Ends what is left of the groups, such as a dead worker's loader processes."""
        for group in self._groups:
            _signal(group, signal.SIGKILL)
        self.watch([])

    def close(self) -> None:
        self.kill()
        self._process.communicate()


def _signal(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


if __name__ == "__main__":
    for word in ["", *sys.stdin][-1].split():
        _signal(int(word), signal.SIGKILL)
    shutil.rmtree(sys.argv[1], ignore_errors=True)

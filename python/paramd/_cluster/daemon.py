"""One daemon that runs as a child of this process."""

from __future__ import annotations

import os
import select
import subprocess
from pathlib import Path

from paramd._native import Error

_ANNOUNCEMENT = "paramd listening on "


class Daemon:
    """The daemon stops by itself when its stdin closes, so it ends even if its parent is killed."""

    def __init__(
        self, index: int, command: list[str], environment: dict[str, str], log: Path
    ) -> None:
        self.index = index
        self._log = log
        with open(log, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            self._log_start = file.tell()
            self.process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                env=environment,
                start_new_session=True,  # The terminal's Ctrl-C is for the parent to handle.
            )

    def read_address(self, timeout: float) -> str:
        assert self.process.stdout is not None
        output = select.poll()
        output.register(self.process.stdout, select.POLLIN)
        if not output.poll(timeout * 1000):
            raise Error(f"shard {self.index} did not start in {timeout} s: {self.last_log_line()}")
        line = self.process.stdout.readline().decode(errors="replace").strip()
        if line.startswith(_ANNOUNCEMENT):
            return line.removeprefix(_ANNOUNCEMENT)
        if line:
            raise Error(f"shard {self.index} printed {line!r} instead of its address")
        self.process.wait(timeout)
        raise Error(self.describe_exit())

    def describe_exit(self) -> str:
        status = self.process.returncode
        if status < 0:
            return f"shard {self.index} was ended by signal {-status}"
        return f"shard {self.index} exited with status {status}: {self.last_log_line()}"

    def last_log_line(self) -> str:
        try:
            with self._log.open("rb") as file:
                file.seek(max(self._log_start, file.seek(0, os.SEEK_END) - 4096))
                lines = file.read().decode(errors="replace").splitlines()
        except OSError:
            lines = []
        return lines[-1] if lines else "it logged nothing"

    def close_pipes(self) -> None:
        for pipe in (self.process.stdin, self.process.stdout):
            if pipe is not None:
                pipe.close()

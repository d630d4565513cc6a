"""What the launcher tells the user."""

import contextlib
import sys


class RunError(Exception):
    """Ends the run with one message, and with `status` as the exit status."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def say(message: str) -> None:
    # A terminal or pipe that has closed must not keep the shards from saving.
    with contextlib.suppress(OSError):
        sys.stderr.write(f"paramd-run: {message}\n")
        sys.stderr.flush()

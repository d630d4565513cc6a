"""Finds and runs the programs that these tests need."""

import contextlib
import os
import shutil
import subprocess
import threading
import time
import traceback
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DEADLINE = 120


def unavailable(reason):
    (pytest.fail if os.environ.get("PARAMD_REQUIRE_TOOLS") == "1" else pytest.skip)(reason)


def tool(name):
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folders = [cache / "paramd/cluster-tools/bin", *os.get_exec_path(), "/usr/sbin"]
    path = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    if path is None:
        unavailable(f"{name} is not installed; see scripts/install-cluster-tools.sh")
    return path


class CommandError(Exception):
    pass


def run(name, *words, env=None, input=""):
    """Inherits no variables, so the user's own clusters and proxies stay out of reach."""
    result = subprocess.run(
        [tool(name), *map(str, words)],
        env=env or {},
        input=input,
        capture_output=True,
        text=True,
        timeout=DEADLINE + 30,
    )
    if result.returncode != 0:
        raise CommandError(f"{name} exited with {result.returncode}:\n{result.stderr}")
    return result.stdout


def spawn(name, *words, log):
    """The process dies with the calling thread, even if the tests are killed."""
    with open(log, "ab") as output:
        return subprocess.Popen(
            [tool("setpriv"), "--pdeathsig", "KILL", tool(name), *map(str, words)],
            env={},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def wait_until(condition, what):
    deadline = time.monotonic() + DEADLINE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.1)
    return result


@contextlib.contextmanager
def repeating(step):
    """Calls `step` from a thread, several times a second. Its failures fail the block's end."""
    stop = threading.Event()
    failures = []

    def loop():
        while not stop.wait(0.2):
            try:
                step()
            except Exception:
                traceback.print_exc()
                failures.append(traceback.format_exc())

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert not failures, failures[0]

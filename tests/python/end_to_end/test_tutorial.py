"""Types the commands of docs/tutorial.md into one shell, and checks what the page says of them."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sysconfig
import time
from pathlib import Path

import pytest

from monitoring import ROOT, program, unshare

BLOCKS = re.findall(
    r"^```(\w+)\n(.*?)^```", (ROOT / "docs" / "tutorial.md").read_text(), re.MULTILINE | re.DOTALL
)
PATIENCE_SECONDS = 240


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, Path("run.log").read_text()
        time.sleep(0.2)
    return result


def wait_for_log(text):
    wait_for(lambda: text in Path("run.log").read_text())


class Shell:
    def __init__(self, process):
        self._process = process

    def type(self, commands):
        """Returns what the commands print. The last must succeed."""
        status = Path(".status")
        status.write_text("")
        self._process.stdin.write(f"{{ {commands}\n}} </dev/null &>.output; echo $? >{status}\n")
        self._process.stdin.flush()
        wait_for(status.read_text)
        output = Path(".output").read_text()
        assert status.read_text() == "0\n", commands + output
        return output

    def wait_for_a_step(self):
        """A reader is slower than this test, and so always finds training under way again."""
        before = self.step()
        wait_for(lambda: self.step() > before)

    def step(self):
        jobs = wait_for(self._status_if_ready)["jobs"]
        return sum(job["step"] for job in jobs)

    def _status_if_ready(self):
        status = json.loads(self.type("paramctl --json --timeout 1 status 2>/dev/null || echo {}"))
        return status if status.get("ready") else None


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PARAMD_ADDRESS", raising=False)
    monkeypatch.setenv("PARAMD_REGISTRY", str(tmp_path / ".registry"))
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    command = [*unshare("--net"), "bash"]  # paramctl also tries the default port.
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, process_group=0) as process:
        process.stdin.write(f"{program('ip')} link set lo up\n")
        yield Shell(process)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)


def without_particulars(text):
    """Leaves out the job's suffix, step numbers, and gRPC's words for a lost connection."""
    return re.sub(r"(?<=run1-)\w+|(?<=after step )\d+|(?<=coordinator \().*(?=\);)", "", text)


@pytest.mark.slow
def test_the_tutorial(shell):
    program("pkill")
    output = ""
    for language, text in BLOCKS:
        if language == "python":
            Path("train.py").write_text(text)
        elif language == "text":
            for line in text.splitlines():
                assert without_particulars(line) in without_particulars(output)
        elif not text.startswith("make "):  # CI has built the project already.
            output = shell.type(text)
            if text.startswith("pkill "):
                wait_for_log("goes on" if "train.py" in text else "rejoining")
            if text.startswith(("PAUSE=", "pkill ")):
                shell.wait_for_a_step()
            if "job history" in text:
                history = json.loads(shell.type("paramctl --json job history run1"))["steps"]
                assert [each["step"] for each in history] == list(range(1, len(history) + 1))

    log = Path("run.log").read_text()
    assert log.count("restarting the workers") == 1
    assert "--job-name run1 --data-dir data train.py broken" in log.splitlines()[-1]
    assert not list(Path().glob("paramd-data-*"))

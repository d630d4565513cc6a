"""Starts paramd-run, and reads what it and run_script.py leave behind."""

import contextlib
import json
import os
import subprocess
import tempfile
from pathlib import Path

import psutil
import torch

import run_script
from launching import PARAMD_RUN
from support import DEADLINE, adamw, assert_close, mlp, train, wait_until

SCRIPT = run_script.__file__


class Launcher:
    def __init__(self, command, folder, environment, log):
        self._log = log
        inherited = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
        # Tests that are started under nohup would pass on its ignoring of SIGHUP.
        self.process = subprocess.Popen(
            ["env", "--default-signal=HUP", *command],
            cwd=folder,
            env=inherited | {"CUDA_VISIBLE_DEVICES": ""} | environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

    @property
    def output(self):
        return Path(self._log.name).read_text()

    @property
    def messages(self):
        """The launcher's own."""
        lines = [line.partition("paramd-run: ") for line in self.output.splitlines()]
        return [message for _, prefix, message in lines if prefix]

    def ends_with(self, status):
        assert self.process.wait(DEADLINE * 2) == status, self.output
        assert "paramd/_run/" not in self.output
        assert "frame #" not in self.output
        return self

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None, DEADLINE)
        assert condition(), self.output

    def descendants(self, name=None):
        found = []
        for each in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):  # The launcher's paramctl is brief.
                if name in (None, each.name()):
                    found.append(each)
        return found


@contextlib.contextmanager
def launchers(folder):
    """Gives a function that starts paramd-run in `folder`, or another `program`."""
    with contextlib.ExitStack() as stack:

        def launch(*words, program=PARAMD_RUN, **environment):
            log = stack.enter_context(tempfile.NamedTemporaryFile())
            launcher = Launcher([program, *map(str, words)], folder, environment, log)
            stack.callback(launcher.process.wait)
            stack.callback(launcher.process.kill)
            return launcher

        yield launch


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def starts(folder):
    return [json.loads(line) for line in (folder / "starts.jsonl").read_text().splitlines()]


def data_dirs(folder):
    return list(folder.glob("paramd-data-*"))


def assert_trained_as_one_process(folder):
    torch.manual_seed(0)
    reference = mlp()
    train(reference, adamw(reference), run_script.STEPS)
    assert_close(torch.load(folder / "weights.pt"), reference.state_dict())

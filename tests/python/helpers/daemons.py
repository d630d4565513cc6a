"""Runs the paramd program, and calls it as any gRPC client would."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from paramd._cluster.programs import find_program

PARAMD = Path(find_program("paramd"))


def run_paramd(*args, env=None, **options):
    return subprocess.run(
        [PARAMD, *args],
        capture_output=True,
        text=True,
        timeout=60,
        env=os.environ | (env or {}),
        **options,
    )


def the_complaint(result):
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    return result.stderr


def as_user(uid):
    """A prefix that runs a command as that user, who may still use root's files."""
    if os.geteuid() != 0:
        pytest.skip("only root can run a program as another user")
    ids = [f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
    kept = ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    return ["setpriv", *ids, "--securebits=+no_setuid_fixup", *kept]


class Daemon:
    """One that nothing restarts. It listens once this returns."""

    def __init__(self, folder, *args, env=None, prefix=(), program=PARAMD):
        folder.mkdir(exist_ok=True)
        self._log = folder / "log"
        self.data_dir = folder / "data"
        defaults = {"PARAMD_LISTEN": "127.0.0.1:0", "PARAMD_DATA_DIR": str(self.data_dir)}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, program, "--exit-with-stdin", *args],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | defaults | (env or {}),
            )
        line = self.process.stdout.readline()
        assert line.startswith("paramd listening on "), self.log()
        self.address = line.split()[-1]

    def log(self):
        return self._log.read_text()

    def address_of(self, service):
        return re.search(rf"serving {service} on ([\d.:\[\]]+)", self.log())[1]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        """Kills it, and takes its memory too, as a power cut would."""
        with self.process:
            self.process.kill()
        (self.data_dir / "keeper").unlink(missing_ok=True)

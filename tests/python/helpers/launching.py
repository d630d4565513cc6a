"""Starts a script under paramd-run."""

import subprocess
import sysconfig
from pathlib import Path

PARAMD_RUN = Path(sysconfig.get_path("scripts"), "paramd-run")


def paramd_run(folder, *words):
    command = [PARAMD_RUN, *words]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=580)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr

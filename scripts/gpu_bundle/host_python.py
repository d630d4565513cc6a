"""Finds or installs a Python of the GPU host's version, and prints its path."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paramd"
PYTHON = "3.12"


def find_python() -> Path:
    """One with headers. Debian 12 has none of this version, so conda-forge's may be needed."""
    prefix = CACHE / f"python{PYTHON}"
    for python in (Path(f"python{PYTHON}"), prefix / "bin" / "python"):
        # It may be missing, or a version manager's shim that does not run.
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            if (include_of(python) / "Python.h").exists():
                return python
    if not shutil.which("micromamba"):
        sys.exit(f"gpu-bundle: put python{PYTHON} with its headers, or micromamba, on PATH")
    command = ["micromamba", "create", "-qy", "-p", str(prefix), "-c", "conda-forge"]
    subprocess.run([*command, f"python={PYTHON}"], check=True, stdout=sys.stderr)
    return prefix / "bin" / "python"


def include_of(python: Path) -> Path:
    command = [str(python), "-c", "import sysconfig; print(sysconfig.get_path('include'))"]
    return Path(subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True).strip())


if __name__ == "__main__":
    print(find_python())

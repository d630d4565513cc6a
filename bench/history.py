"""Builds an earlier commit of this repository, in a folder that git ignores."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from bench.options import ROOT, BenchError

_SETTINGS_TO_MATCH = (
    "CMAKE_BUILD_TYPE",
    "CMAKE_CXX_COMPILER",
    "CMAKE_CUDA_ARCHITECTURES",
    "PARAMD_CUDA",
    "PARAMD_WERROR",
)


def is_in_checkout(commit: str) -> bool:
    """It is not in a shallow clone or a source archive."""
    command = ["git", "cat-file", "-e", f"{commit}^{{commit}}"]
    has_git = shutil.which("git") is not None
    return has_git and subprocess.run(command, cwd=ROOT, capture_output=True).returncode == 0


def python_of(commit: str) -> Path:
    """Returns a Python with that commit's package and programs, and all else from this one.

    An empty `commit` means this checkout.
    """
    if not commit:
        return Path(sys.executable)
    folder = ROOT / f"build-{commit}"
    python = folder / ".venv" / "bin" / "python"
    if not (folder / "built").exists():
        print(f"building commit {commit} in {folder}", file=sys.stderr)
        _unpack(commit, folder)
        _compile(folder)
        _make_environment(folder)
        (folder / "built").touch()
    return python


def _call(*command: str | Path, folder: Path) -> None:
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode != 0:
        raise BenchError(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")


def _unpack(commit: str, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    archive = folder / "source.tar"
    _call("git", "archive", f"--output={archive}", commit, folder=ROOT)
    _call("tar", "--extract", f"--file={archive}", folder=folder)
    archive.unlink()


def _compile(folder: Path) -> None:
    """Uses the settings of this checkout's own build. That commit may need other packages."""
    _call(folder / "scripts" / "install-packages.sh", "build", folder=folder)
    cache = (ROOT / "build" / "CMakeCache.txt").read_text().splitlines()
    flags = [f"-D{line}" for line in cache if line.partition(":")[0] in _SETTINGS_TO_MATCH]
    flags += ["-DPARAMD_TESTS=OFF", f"-DPython_EXECUTABLE={sys.executable}"]
    _call("cmake", "-S", ".", "-B", "build", "-G", "Ninja", *flags, folder=folder)
    targets = ["paramd", "paramctl", "_native", "_kernels"]
    _call("cmake", "--build", "build", "--target", *targets, folder=folder)


def _make_environment(folder: Path) -> None:
    """Python reads no .pth file in a folder that it is led to by one, so our package stays out."""
    environment = folder / ".venv"
    venv.create(environment, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
    (packages / "paramd.pth").write_text(f"{folder / 'python'}\n{sysconfig.get_path('purelib')}\n")
    for program in ("paramd", "paramctl"):
        (environment / "bin" / program).symlink_to(folder / "build" / "bin" / program)

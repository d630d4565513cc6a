"""Makes the folder that proves paramd on a GPU host without a network, gRPC or RocksDB.

It holds run.py and one archive, laid out as this checkout is.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from host_python import PYTHON, find_python, include_of

ROOT = Path(__file__).resolve().parents[2]
MAX_BYTES = 50 << 20

PROGRAMS = [
    *("paramd", "paramctl", "bare_shard", "optimizer_bench", "gather_bench"),
    *("cuda_kernels_test", "device_test", "transport_test", "client_test"),
]
SOURCES = [
    *("pyproject.toml", "bench/*.py", "python/paramd/**/*.py", "python/paramd/*.so"),
    "tests/python/conftest.py",
    *(f"tests/python/{folder}/*.py" for folder in ("helpers", "job", "ops", "fuse")),
]
# What the host has, in a version that must be used.
HOST_PACKAGES = ["numpy", "torch", "transformers", "triton"]
HOST_LIBRARIES = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|gcc_s|gomp|stdc\+\+))\.so")


def run(*command: str | Path, **environment: str) -> str:
    return subprocess.check_output(command, cwd=ROOT, env=os.environ | environment, text=True)


def build(python: Path) -> None:
    run("cmake", "-B", "build", f"-DPARAMD_BUNDLE_PYTHON_INCLUDE={include_of(python)}")
    if "cuda_kernels_test" not in run("cmake", "--build", "build", "--target", "help"):
        sys.exit("gpu-bundle: the build has no CUDA; put nvcc on PATH and run `make clean`")
    command = [
        "cmake",
        "--build",
        "build",
        "--target",
        "bundle_native",
        "bundle_kernels",
        *PROGRAMS,
    ]
    subprocess.run(command, cwd=ROOT, check=True)


def copy(source: Path, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(source, folder))


def collect(tree: Path) -> None:
    for pattern in SOURCES:
        for source in ROOT.glob(pattern):
            copy(source, tree / source.parent.relative_to(ROOT))
    for extension in (ROOT / "build" / "bundle").glob("*.so"):
        copy(extension, tree / "python" / "paramd")
    binaries = [copy(ROOT / "build" / "bin" / name, tree / "build" / "bin") for name in PROGRAMS]
    binaries += tree.glob("python/paramd/*.so")
    run("strip", *binaries)
    for library in set(re.findall(r"=> (/.+) \(", run("ldd", *binaries))):
        if not HOST_LIBRARIES.match(Path(library).name):
            copy(Path(library), tree / "lib")


def add_packages(tree: Path) -> None:
    with tempfile.NamedTemporaryFile("w") as excluded:
        print(*HOST_PACKAGES, sep="\n", file=excluded, flush=True)
        options = ["--group=bundle", f"--python-version={PYTHON}", f"--excludes={excluded.name}"]
        options += [f"--target={tree / 'packages'}", "--no-compile-bytecode", "--quiet"]
        run(sys.executable, "scripts/uv_pip.py", "install", *options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.absolute()
    python = find_python()
    build(python)
    with tempfile.TemporaryDirectory() as temporary:
        tree = Path(temporary)
        collect(tree)
        add_packages(tree)
        paths = {"PYTHONPATH": f"{tree}/python/paramd", "LD_LIBRARY_PATH": f"{tree}/lib"}
        run(python, "-B", "-c", "import _kernels, _native; _native.Device('cpu', print)", **paths)
        copy(Path(__file__).with_name("run.py"), folder)
        run("tar", "-C", tree, "-cJf", folder / "paramd.tar.xz", ".", XZ_OPT="-1 -T0")
    size = (folder / "paramd.tar.xz").stat().st_size
    if size > MAX_BYTES:
        sys.exit(f"gpu-bundle: it has {size >> 20} MiB, and may have {MAX_BYTES >> 20}")
    print(f"{folder} has {size >> 20} MiB. Copy it to the GPU host, and there run: python3 run.py")


if __name__ == "__main__":
    main()

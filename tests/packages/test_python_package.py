"""The wheel and `pip install git+file://`, each in a new environment outside the checkout."""

import os
import re
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# What every manylinux system has, and what torch brings.
NOT_CARRIED = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+|z|gomp))\.so")
TRAINING = """
import copy, os, torch, paramd

torch.manual_seed(0)
plain = torch.nn.Linear(8, 8)
model = copy.deepcopy(plain)
optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (plain, model)]
job = paramd.attach(model, optimizers[1], name="installed")
rows = torch.randn(4, 8)
for _ in range(3):
    (torch.nn.functional.silu(plain(rows)) * rows).sum().backward()
    paramd.ops.swiglu(model(rows), rows).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
torch.testing.assert_close(job.state_dict(), plain.state_dict())
pools = {line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}
os.write(1, f"step {job.step}, {len(pools)} OpenMP, from {paramd.__file__}\\n".encode())
"""

pytestmark = pytest.mark.timeout(3600)  # Without ccache's objects, pip builds everything.


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def uv_install(prefix, *words):
    install = [sys.executable, ROOT / "scripts" / "uv_pip.py", "install"]
    run(*install, "--python", prefix / "bin/python", "--no-compile-bytecode", *words)


def assert_works(prefix):
    environment = {"PATH": f"{prefix}/bin:{os.defpath}", "HOME": str(prefix)}
    for program in ("paramd", "paramctl"):
        version = run(program, "--version", env=environment)
        assert re.fullmatch(rf"{program} [\d.]+\n", version)
    (prefix / "train.py").write_text(TRAINING)
    output = run("paramd-run", "--nproc-per-node=2", "train.py", env=environment, cwd=prefix)
    assert output.count(f"step 3, 1 OpenMP, from {prefix}/") == 2


@pytest.fixture
def prefix(tmp_path):
    venv.create(tmp_path / "new environment")
    return tmp_path / "new environment"


@pytest.fixture
def wheel():
    wheels = list(ROOT.glob("out/wheel/*.whl"))
    assert len(wheels) == 1, "run `make wheel` first"
    return wheels[0]


def test_the_wheel_trains_and_carries_its_libraries(prefix, wheel):
    uv_install(prefix, wheel)
    assert_works(prefix)
    (packages,) = prefix.glob("lib/*/site-packages")
    binaries = [*packages.glob("paramd/*.so"), *packages.glob("paramd.scripts/*")]
    assert len(binaries) == 4
    loaded = dict(re.findall(r"(\S+) => (.+?)(?: \(0x.*)?$", run("ldd", *binaries), re.MULTILINE))
    foreign = {name for name, path in loaded.items() if not path.startswith(str(prefix))}
    assert {name for name in foreign if not NOT_CARRIED.match(name)} == set()
    notices = " ".join(path.name for path in packages.glob("paramd/notices/*"))
    for library in ("grpc", "rocksdb", "gnutls", "ncurses", "cli11", "nanobind", "common-licenses"):
        assert library in notices


def test_pip_builds_the_last_commit(prefix):
    uv_install(prefix, "pip", "--requirements", ROOT / "pyproject.toml")  # Sooner than pip would.
    run(prefix / "bin/python", "-m", "pip", "install", f"git+{ROOT.as_uri()}", cwd=prefix)
    assert_works(prefix)

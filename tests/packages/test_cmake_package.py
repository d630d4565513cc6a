"""`cmake --install`, and what a build says when it lacks something."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import paramd

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "cpp.md").read_text()
# Around the manual's lines on the kernels. The mean square of 3 and 4 is 12.5.
KERNEL_PROGRAM = """
#include <cmath>
#include "core/gpu.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/cpu/training.h"
int main() {
  const std::size_t rows = 1, width = 2;
  float x[] = {3, 4}, weight[] = {1, 2}, y[2] = {}, statistics[2];
  paramd::kernels::cpu::ThreadPool threads(1);
  %s
  return std::abs(y[1] - 8 / std::sqrt(12.5F)) < 1e-5 && !paramd::OpenGpu(99).ok() ? 0 : 1;
}
"""


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def block(language):
    return re.search(rf"^```{language}\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)[1]


def including_all(folder):
    """Compiles if the headers need no other, and leave common macro names to the user."""
    names = {str(path.relative_to(folder)) for path in folder.rglob("*.h")} - {"core/status.h"}
    lines = [f'#include "{name}"' for name in sorted(names)]
    return "\n".join([*lines, "#ifdef RETURN_IF_ERROR", "#error", "#endif", ""])


def test_an_outside_project_builds_the_manuals_examples(tmp_path):
    run("cmake", "--install", ROOT / "build", "--prefix", tmp_path / "first place")
    prefix = (tmp_path / "first place").rename(tmp_path / "moved")
    assert not [file for file in prefix.rglob("*.cmake") if str(ROOT) in file.read_text()]
    project = tmp_path / "project"
    project.mkdir()
    shutil.copy(ROOT / "examples" / "linear_regression.cc", project)
    (project / "norm.cc").write_text(KERNEL_PROGRAM % block("cpp"))
    norm = "add_executable(norm norm.cc)\ntarget_link_libraries(norm paramd::kernels paramd::gpu)\n"
    (project / "headers.cc").write_text(including_all(prefix / "include" / "paramd"))
    headers = "add_library(headers headers.cc)\ntarget_link_libraries(headers paramd::client)\n"
    (project / "CMakeLists.txt").write_text(block("cmake") + norm + headers)
    build = tmp_path / "build"
    run("cmake", "-S", project, "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)

    run(build / "norm")
    assert run(prefix / "bin" / "paramd", "--version") == f"paramd {paramd.__version__}\n"
    with paramd.LocalCluster(1) as cluster:
        last = run(build / "trainer", cluster.address).splitlines()[-1]
    assert last.startswith("step 200 loss ")
    assert float(last.split()[-1]) < 1e-6


@pytest.mark.parametrize(
    ("flags", "named", "package"),
    [
        (["-DCMAKE_DISABLE_FIND_PACKAGE_absl=ON"], "Abseil", "libabsl-dev"),
        (
            ["-DROCKSDB_LIBRARY=", "-DGRPC_CPP_PLUGIN="],
            "RocksDB, grpc_cpp_plugin",
            "librocksdb-dev",
        ),
        (["-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON"], "Python 3.11", "python3-dev"),
    ],
)
def test_a_missing_dependency_comes_with_its_command(tmp_path, flags, named, package):
    command = ["cmake", "-S", ROOT, "-B", tmp_path, "-G", "Ninja", "-DPARAMD_CUDA=OFF", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode != 0
    assert f"cannot be built without: {named}" in result.stderr
    assert re.search(rf"sudo apt-get install .* {package} ", result.stderr)

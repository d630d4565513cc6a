"""Runs paramd's GPU tests and benchmarks from the archive beside this file, and writes a report.

The host needs Python 3.12, torch 2.11 or later, Transformers and compute-sanitizer. It exits with
1 if any part fails; a missed speed target is only reported.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

HERE = Path(__file__).resolve().parent
TEST_SECONDS = 270
TOTAL_SECONDS = 580
# A benchmark may take this share of the time that is left, so that a hang leaves some to the rest.
MOST_SHARE = 0.6
DESCRIBE_HOST = """
import sys, torch, transformers, paramd
print("Python", sys.version.split()[0], "| torch", torch.__version__, end=" | ")
print("Transformers", transformers.__version__, "| paramd", paramd.__version__, paramd.__file__)
print([torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())] or "no GPU")
"""


@dataclass
class Part:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    is_optional: bool = False  # It needs something that a host may lack.
    verdict: str = "not run"
    seconds: float = 0
    output: str = ""

    def run(self, tree: Path, deadline: float) -> None:
        start = time.monotonic()
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            try:
                process = subprocess.Popen(
                    self.command,
                    cwd=tree,
                    env=environment_for(tree) | self.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                self.verdict, self.output = "FAILED to start", str(error)
                return
            try:
                status = process.wait(deadline - start)
                self.verdict = "passed" if status == 0 else f"FAILED with status {status}"
            except subprocess.TimeoutExpired:
                self.verdict = "FAILED: out of time"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            log.seek(0)
            self.output = log.read()
        self.seconds = time.monotonic() - start
        print(f"{self.name}: {self.verdict} in {self.seconds:.0f} s", flush=True)


def unpack(tree: Path) -> None:
    """Leaves out the packages that the host has, since its others may need those very versions."""
    with tarfile.open(HERE / "paramd.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Since 3.11.4.
        archive.extractall(tree)
    for carried in list(metadata.distributions(path=[str(tree / "packages")])):
        if any(metadata.distributions(name=carried.name)):
            for file in carried.files or ():
                Path(file.locate()).unlink(missing_ok=True)
    for folder, _, _ in os.walk(tree / "packages", topdown=False):
        if not os.listdir(folder):
            os.rmdir(folder)


def environment_for(tree: Path) -> dict[str, str]:
    torchs_nccl = [Path(folder) / "nvidia" / "nccl" / "lib" for folder in sys.path]
    searched = {
        "PATH": [tree / "build" / "bin"],
        "PYTHONPATH": [tree / "python", tree / "packages"],
        "LD_LIBRARY_PATH": [tree / "lib", *filter(Path.is_dir, torchs_nccl)],
    }
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    for name, folders in searched.items():
        environment[name] = os.pathsep.join(filter(None, [*map(str, folders), os.getenv(name)]))
    return environment


def tests(device: str) -> list[Part]:
    parts = []
    fusion = ["fuse/test_fuse", "fuse/test_fuse_logits", "fuse/test_fuse_wrappers"]
    for name in ["job/test_gpu", "ops/test_ops", "ops/test_losses", *fusion]:
        pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"tests/python/{name}.py"]
        parts.append(Part(f"{name}.py", pytest, {"PARAMD_TEST_DEVICE": device}))
    # Starting CUDA and NCCL in each test's processes takes most of the time, so suites are split.
    pieces = 1 if device == "cpu" else 3
    for suite, count in (("device", 1), ("transport", pieces), ("client", pieces)):
        for index in range(count):
            settings = {"GTEST_TOTAL_SHARDS": str(count), "GTEST_SHARD_INDEX": str(index)}
            command = [f"build/bin/{suite}_test", "--gtest_brief=1"]
            name = f"{suite} {index + 1} of {count}"
            parts.append(Part(name, command, settings | {"PARAMD_TEST_DEVICE": device}))
    if device != "cpu":
        kernels = ["build/bin/cuda_kernels_test", "--gtest_brief=1"]
        parts.append(Part("kernels", kernels))
        for tool in ("memcheck", "racecheck", "initcheck"):
            checked = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", *kernels]
            parts.append(Part(f"kernels under {tool}", [*checked, "--gtest_filter=-*Past*"]))
    return parts


def benchmarks(device: str) -> list[Part]:
    """The headlines come first. Each has its own process, so that no failure hides the rest."""
    command = [sys.executable, "-m", "bench.gpu", f"--device={device}"]
    if device == "cpu":
        return [Part("benchmarks", [*command, "--rehearse"])]
    sections = ("step", "offload", "update", "ops", "gather", "fused-step", "several-gpus")
    parts = [Part(f"benchmark {name}", [*command, f"--sections={name}"]) for name in sections]
    cute = {"LIGER_KERNEL_IMPL": "cutedsl"}
    name = "benchmark ops beside Liger's CuTe kernels"
    return [*parts, Part(name, [*command, "--sections=ops"], cute, is_optional=True)]


def write_report(path: Path, host: Part, parts: list[Part]) -> None:
    lines = ["# paramd on this host", "", "```", host.output.strip(), "```", ""]
    lines += ["| Part | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {part.name} | {part.verdict} | {part.seconds:.0f} |" for part in parts]
    for part in reversed(parts):
        kept = [line for line in part.output.splitlines() if "[paramd] [info]" not in line]
        lines += ["", f"## {part.name}", "", "````", *kept[-300:], "````"]
    path.write_text("\n".join(lines) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("report.md"))
    parser.add_argument("--only", choices=["tests", "benchmarks"])
    parser.add_argument("--cpu", action="store_true", help="rehearse what needs no GPU")
    arguments = parser.parse_args()
    device = "cpu" if arguments.cpu else "cuda:0"
    start = time.monotonic()

    host = Part("host", [sys.executable, "-c", DESCRIBE_HOST])
    parts = [] if arguments.only == "benchmarks" else tests(device)
    with tempfile.TemporaryDirectory() as temporary:
        tree = Path(temporary)
        unpack(tree)
        deadline = start + (TEST_SECONDS if arguments.only is None else TOTAL_SECONDS)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(lambda part: part.run(tree, deadline), [host, *parts]))
        timed = [] if arguments.only == "tests" else benchmarks(device)
        for part in timed:
            now, share = time.monotonic(), 1 if part is timed[-1] else MOST_SHARE
            part.run(tree, now + share * (start + TOTAL_SECONDS - now))
            parts.append(part)
    write_report(arguments.report, host, parts)
    print(f"The report is {arguments.report}")
    return 0 if all(part.verdict == "passed" or part.is_optional for part in [host, *parts]) else 1


if __name__ == "__main__":
    sys.exit(main())

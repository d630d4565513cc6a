"""Runs clang-tidy on the translation units that have not passed before in their present form.

A pass is remembered outside the checkout, under a hash of all that decides it: the tool, its
configuration, the flags and every file that the unit includes. So no base commit is needed, and
checkouts in different folders share their results.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paramd" / "tidy"
TIDY = ["clang-tidy-19", "--quiet", f"--config-file={ROOT / '.clang-tidy'}"]


@dataclass(frozen=True)
class Unit:
    source: Path
    directory: Path
    command: list[str]  # The compiler's, without the output file.

    def inputs(self) -> list[Path]:
        """Asks the compiler, since the build's own record is as old as the last build."""
        rule = subprocess.check_output([*self.command, "-M"], cwd=self.directory, text=True)
        names = re.findall(r"(?:\\ |[^\s\\])+", rule.partition(": ")[2])
        return [self.directory / name.replace("\\ ", " ") for name in names]


def project_units(build: Path) -> list[Unit]:
    units = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve()
        foreign = source.is_relative_to(build) or source.is_relative_to(ROOT / ".venv")
        # CUDA source is checked where the emulation includes it.
        if source.is_relative_to(ROOT) and not foreign and source.suffix == ".cc":
            command = shlex.split(entry["command"])
            output = command.index("-o")
            del command[output : output + 2]
            units.append(Unit(source, Path(entry["directory"]), command))
    return units


@functools.cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@functools.cache
def tool_version() -> str:
    return subprocess.check_output([TIDY[0], "--version"], text=True).splitlines()[0]


def fingerprint(unit: Unit, inputs: list[Path], build: Path) -> str:
    files = [f"{path} {digest(path)}" for path in [ROOT / ".clang-tidy", *inputs]]
    text = "\n".join([tool_version(), *TIDY, *unit.command, *files])
    text = text.replace(str(build), "<build>").replace(str(ROOT), "<root>")
    return hashlib.sha256(text.encode()).hexdigest()


def check(unit: Unit, build: Path) -> bool:
    name = unit.source.relative_to(ROOT)
    try:
        inputs = unit.inputs()
    except subprocess.CalledProcessError:
        print(f"{name}: cannot be preprocessed; are the generated headers built?", flush=True)
        return False
    passed = CACHE / fingerprint(unit, inputs, build)
    if passed.exists():
        return True

    start = time.monotonic()
    result = subprocess.run([*TIDY, "-p", build, unit.source], capture_output=True, text=True)
    if result.returncode != 0:
        print(f"{result.stdout}{result.stderr}{name}: FAILED", flush=True)
        return False
    print(f"{name}: passed in {time.monotonic() - start:.0f} s", flush=True)
    # After an edit during the run, what passed is not what was hashed.
    if all(digest(path) == digest.__wrapped__(path) for path in inputs):
        passed.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help=".cc files or folders (default: all)")
    parser.add_argument("-p", "--build", type=Path, default=ROOT / "build", help="build folder")
    parser.add_argument("-j", "--jobs", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    build = arguments.build.resolve()
    if not (build / "compile_commands.json").exists():
        parser.error(f"{build} has no compile_commands.json: run `make build`")

    known = project_units(build)
    units: dict[Path, Unit] = {}
    for path in arguments.paths or [ROOT]:
        found = {unit.source: unit for unit in known if unit.source.is_relative_to(path.resolve())}
        if not found:
            parser.error(f"{build} compiles nothing at {path}")
        units |= found

    CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(lambda unit: check(unit, build), units.values()))
    print(f"clang-tidy: {sum(results)} of {len(results)} translation units are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Runs clang-tidy on the translation units that have not passed before in their present form.

A pass is remembered outside the checkout, under a hash of all that decides it: the tool, its
configuration, the flags and every file that the unit includes. So no base commit is needed, and
checkouts in different folders share their results.

Nearly all of a unit's time goes to library headers, so units of one folder are checked as one file.
A unit with a finding is checked again alone. Units that share a private name end up apart.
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
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paramd" / "tidy"
TIDY = ["clang-tidy-19", "--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
BATCH_UNITS = 8


@dataclass(frozen=True)
class Unit:
    source: Path
    directory: Path
    command: list[str]  # The compiler's, without the output file.

    def flags(self) -> tuple[str, ...]:
        return tuple(self.command[1 : self.command.index("-c")])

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


@dataclass(frozen=True)
class Pending:
    unit: Unit
    inputs: list[Path]
    mark: Path

    def mark_passed(self) -> None:
        # After an edit during the run, what passed is not what was hashed.
        if all(digest(path) == digest.__wrapped__(path) for path in self.inputs):
            self.mark.touch()


def look_up(unit: Unit, build: Path) -> Pending:
    try:
        inputs = unit.inputs()
    except subprocess.CalledProcessError:
        sys.exit(f"{unit.source}: cannot be preprocessed; are the generated headers built?")
    return Pending(unit, inputs, CACHE / fingerprint(unit, inputs, build))


def batches(pending: list[Pending]) -> Iterator[list[Pending]]:
    groups = defaultdict(list)
    for each in pending:
        # Highway's sources include themselves.
        is_alone = "HWY_TARGET_INCLUDE" in each.unit.source.read_text()
        place = each.unit.source if is_alone else each.unit.source.parent
        groups[place, each.unit.flags()].append(each)
    for group in groups.values():
        count = -(-len(group) // BATCH_UNITS)
        yield from (group[start::count] for start in range(count))


def concatenate(sources: list[Path]) -> Iterator[tuple[Path, str]]:
    """Leaves out what an earlier file has included, which would count as a duplicate."""
    included: set[str] = set()
    for source in sources:
        lines = source.read_text().splitlines(keepends=True)
        yield from ((source, line) for line in lines if line not in included)
        included.update(line for line in lines if line.startswith("#include"))


def find_suspects(units: list[Unit]) -> set[Path] | None:
    """The sources that have findings; nothing if they do not compile together, or a header has."""
    lines = list(concatenate([unit.source for unit in units]))
    with tempfile.NamedTemporaryFile("w", suffix=".cc") as whole:
        whole.writelines(line for _, line in lines)
        whole.flush()
        command = [*TIDY, whole.name, "--", *units[0].flags()]
        result = subprocess.run(command, cwd=units[0].directory, capture_output=True, text=True)
    if result.returncode == 0:
        return set()
    places = re.findall(r"^(.*):(\d+):\d+: error: ", result.stdout, re.MULTILINE)
    if {path for path, _ in places} != {whole.name} or "clang-diagnostic-error" in result.stdout:
        return None
    return {lines[int(number) - 1][0] for _, number in places}


def count_failures(batch: list[Pending], build: Path) -> int:
    start = time.monotonic()
    suspects: set[Path] | None = set()
    if len(batch) > 1:
        suspects = find_suspects([each.unit for each in batch])
    else:
        source = batch[0].unit.source
        result = subprocess.run([*TIDY, "-p", build, source], capture_output=True, text=True)
        if result.returncode != 0:
            print(f"{result.stdout}{result.stderr}{source.relative_to(ROOT)}: FAILED", flush=True)
            return 1
    if suspects is None:
        half = len(batch) // 2
        return count_failures(batch[:half], build) + count_failures(batch[half:], build)
    for each in batch:
        if each.unit.source not in suspects:
            each.mark_passed()
            name = each.unit.source.relative_to(ROOT)
            print(f"{name}: passed in {(time.monotonic() - start) / len(batch):.0f} s", flush=True)
    return sum(count_failures([each], build) for each in batch if each.unit.source in suspects)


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
        known_units = pool.map(lambda unit: look_up(unit, build), units.values())
        pending = [each for each in known_units if not each.mark.exists()]
        failures = sum(pool.map(lambda batch: count_failures(batch, build), batches(pending)))
    print(f"clang-tidy: {len(units) - failures} of {len(units)} translation units are clean")
    return 0 if failures == 0 else 1


if __name__ == "__main__":
    sys.exit(main())

"""Runs clang-tidy on the translation units that have not passed before in their present form.

A pass is remembered outside the checkout, under a hash of all that decides it: the tool, its
configuration, the flags and every file that the unit includes. So no base commit is needed, and
checkouts in different folders share their results.

The units are the build's, so most are a whole folder. Such a unit's sources are joined into one
file, since some checks skip whatever is only included.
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
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paramd" / "tidy"
TIDY = ["clang-tidy-22", "--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
# Highway would repeat the same source for each instruction set.
EXTRA_FLAGS = ["-DHWY_COMPILE_ONLY_STATIC"]


@dataclass(frozen=True)
class Unit:
    sources: list[Path]
    directory: Path
    compiler: str
    flags: list[str]

    @property
    def name(self) -> str:
        first = self.sources[0].relative_to(ROOT)
        return str(first if len(self.sources) == 1 else first.with_name("*.cc"))

    def lines(self) -> Iterator[tuple[str, str]]:
        """Gives each line's place and text, but for includes that an earlier source has made."""
        included: set[str] = set()
        for source in self.sources:
            lines = source.read_text().splitlines(keepends=True)
            numbered = enumerate(lines, start=1)
            yield from ((f"{source}:{n}", line) for n, line in numbered if line not in included)
            included.update(line for line in lines if line.startswith("#include"))

    def inputs(self) -> list[Path]:
        """Asks the compiler, since the build's own record is as old as the last build."""
        result = subprocess.run(
            [self.compiler, *self.flags, "-M", "-x", "c++", "-"],
            input="".join(f'#include "{source}"\n' for source in self.sources),
            cwd=self.directory,
            stdout=subprocess.PIPE,
            text=True,
        )
        if result.returncode != 0:
            sys.exit(f"{self.name}: cannot be preprocessed; are the generated headers built?")
        names = re.findall(r"(?:\\ |[^\s\\])+", result.stdout.partition(": ")[2])
        return [self.directory / name.replace("\\ ", " ") for name in names]


def project_units(build: Path) -> Iterator[Unit]:
    for entry in json.loads((build / "compile_commands.json").read_text()):
        sources = [Path(entry["file"])]
        if sources[0].parent.name == "Unity":
            sources = list(map(Path, re.findall(r'#include "(.*)"', sources[0].read_text())))
        first = sources[0].resolve()
        foreign = first.is_relative_to(build) or first.is_relative_to(ROOT / ".venv")
        # CUDA source is checked where the emulation includes it.
        if first.is_relative_to(ROOT) and not foreign and first.suffix == ".cc":
            compiler, *flags = shlex.split(entry["command"])
            sources = [source.resolve() for source in sources]
            yield Unit(sources, Path(entry["directory"]), compiler, flags[: flags.index("-o")])


@functools.cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@functools.cache
def tool_version() -> str:
    return subprocess.check_output([TIDY[0], "--version"], text=True).splitlines()[0]


def fingerprint(unit: Unit, inputs: list[Path], build: Path) -> str:
    files = [f"{path} {digest(path)}" for path in [ROOT / ".clang-tidy", *inputs]]
    text = "\n".join([tool_version(), *TIDY, *unit.flags, *EXTRA_FLAGS, *files])
    text = text.replace(str(build), "<build>").replace(str(ROOT), "<root>")
    return hashlib.sha256(text.encode()).hexdigest()


def findings(unit: Unit) -> str | None:
    """What clang-tidy says, with places in the real sources; None if the unit is clean."""
    places, lines = zip(*unit.lines(), strict=True)
    with tempfile.NamedTemporaryFile("w", suffix=".cc") as whole:
        whole.writelines(lines)
        whole.flush()
        # A lone source is checked in place, since Highway's include themselves.
        file = whole.name if len(unit.sources) > 1 else str(unit.sources[0])
        command = [*TIDY, file, "--", *unit.flags, *EXTRA_FLAGS]
        result = subprocess.run(command, cwd=unit.directory, capture_output=True, text=True)
    if result.returncode == 0:
        return None
    place = rf"{re.escape(whole.name)}:(\d+)"
    return re.sub(place, lambda found: places[int(found[1]) - 1], result.stdout + result.stderr)


def passes(unit: Unit, build: Path) -> bool:
    inputs = unit.inputs()
    mark = CACHE / fingerprint(unit, inputs, build)
    if mark.exists():
        return True
    start = time.monotonic()
    if (found := findings(unit)) is not None:
        print(f"{found}{unit.name}: FAILED", flush=True)
        return False
    print(f"{unit.name}: passed in {time.monotonic() - start:.0f} s", flush=True)
    # After an edit during the run, what passed is not what was hashed.
    if all(digest(path) == digest.__wrapped__(path) for path in inputs):
        mark.touch()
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

    def is_under(unit: Unit, path: Path) -> bool:
        return any(source.is_relative_to(path.resolve()) for source in unit.sources)

    paths = arguments.paths or [ROOT]
    units = [unit for unit in project_units(build) if any(is_under(unit, path) for path in paths)]
    for path in paths:
        if not any(is_under(unit, path) for unit in units):
            parser.error(f"{build} compiles nothing at {path}")

    CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        clean = sum(pool.map(lambda unit: passes(unit, build), units))
    print(f"clang-tidy: {clean} of {len(units)} translation units are clean")
    return 0 if clean == len(units) else 1


if __name__ == "__main__":
    sys.exit(main())

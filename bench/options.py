"""What the sections share: the user's choices, the order of runs, and how children start."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ROOT / "build" / "bin"


class BenchError(Exception):
    """A contender failed, or its results were wrong."""


@dataclass(frozen=True)
class Options:
    only: list[str]  # Empty means all.
    rounds: int
    steps: int
    overrides: dict[str, Any]
    cores: int
    kills: int = 4  # As many as there are trainers and shards.
    seconds_per_kill: int = 120

    def schedule(self, contenders: Iterable[str]) -> Iterator[str]:
        """Each chosen contender once a round. Rounds alternate in direction, to cancel drift."""
        chosen = [name for name in contenders if not self.only or name in self.only]
        for index in range(self.rounds):
            for name in reversed(chosen) if index % 2 else chosen:
                print(f"round {index + 1} of {self.rounds}: {name}", file=sys.stderr)
                yield name


def child_environment(threads: int) -> dict[str, str]:
    return os.environ | {
        "OMP_NUM_THREADS": str(threads),
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # DeepSpeed compiles its kernels on first use, with the environment's ninja.
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }


def python_module(module: str, **arguments: Any) -> list[str]:
    """The command that runs it. Arguments other than strings go as JSON."""
    command = [sys.executable, "-m", module]
    for name, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value)
        command.append(f"--{name.replace('_', '-')}={text}")
    return command


def run_for_json(command: Sequence[str], threads: int) -> Any:
    """Returns the JSON on the last line that the command prints."""
    if not Path(command[0]).exists():
        raise BenchError(f"{command[0]} is missing: `make bench` builds it")
    result = subprocess.run(
        command, cwd=ROOT, env=child_environment(threads), capture_output=True, text=True
    )
    if result.returncode != 0:
        raise BenchError(f"{' '.join(command)} failed:\n{result.stdout}{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def paramctl(*words: str) -> Any:
    """Without --address among the words, it asks $PARAMD_ADDRESS."""
    result = subprocess.run(
        [Path(sys.executable).with_name("paramctl"), "--json", *words], capture_output=True
    )
    if result.returncode != 0:
        raise BenchError(result.stderr.decode())
    return json.loads(result.stdout)

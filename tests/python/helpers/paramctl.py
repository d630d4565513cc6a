"""Runs paramctl, as tests do to watch and steer a cluster."""

import json
import subprocess
from pathlib import Path

import pytest

from paramd._cluster.programs import find_program

PARAMCTL = Path(find_program("paramctl"))


def run(*words, **options):
    return subprocess.run(
        [PARAMCTL, *map(str, words)], capture_output=True, text=True, timeout=60, **options
    )


def the_error(result, status=1):
    assert (result.returncode, result.stdout) == (status, "")
    assert result.stderr.startswith("paramctl: ")
    assert result.stderr.count("\n") == 1
    return result.stderr


class Paramctl:
    def __init__(self, cluster):
        self.address = cluster.address

    def text(self, *words):
        result = run("--address", self.address, *words)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def json(self, *words):
        return json.loads(self.text("--json", *words), parse_constant=pytest.fail)

    def error(self, *words, **options):
        return the_error(run("--address", self.address, *words, **options))

    def job(self, name):
        return next((job for job in self.json("job", "list")["jobs"] if job["name"] == name), None)

    def snapshots(self, job):
        return [each["name"] for each in self.json("snapshot", "list", job)["snapshots"]]

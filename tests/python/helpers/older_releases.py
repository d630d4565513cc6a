"""Runs commands in LLaMA-Factory's environment, with its older Transformers, PEFT and TRL."""

import os
import subprocess
import sys
from pathlib import Path

BIN = Path(sys.prefix, "llamafactory", "bin")
TWO_RANKS = [BIN / "paramd-run", "--nproc-per-node=2"]


def run(*command, cwd, cache, **variables):
    assert BIN.is_dir(), "run `make test` once, which installs LLaMA-Factory"
    environment = os.environ | {"HF_DATASETS_CACHE": str(cache)} | variables
    result = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=580
    )
    assert result.returncode == 0, (result.stdout + result.stderr)[-20000:]

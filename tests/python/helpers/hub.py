"""Pretrained models."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def download(name):
    """In a process of its own, since the tests are offline."""
    script = (
        "import sys, huggingface_hub as hub;"
        "print(hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))"
    )
    command = [sys.executable, "-c", script, name, "*.safetensors", "*.json", "*.txt"]
    # The hub completes a partly cached model. If it is out of reach, the cache answers as it is.
    result = subprocess.run(
        command, env=os.environ | {"HF_HUB_OFFLINE": "0"}, capture_output=True, text=True
    )
    if result.returncode != 0:
        pytest.skip(f"{name} cannot be downloaded: {result.stderr.splitlines()[-1]}")
    folder = result.stdout.splitlines()[-1]
    if not any(Path(folder).glob("*.safetensors")):
        pytest.skip(f"{name} cannot be downloaded, and the cache lacks its weights")
    return folder

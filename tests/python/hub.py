"""Pretrained models."""

import os
import subprocess
import sys

import pytest


def download(name):
    """In a process of its own, since the tests are offline."""
    script = (
        "import sys, huggingface_hub as hub;"
        "print(hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))"
    )
    command = [sys.executable, "-c", script, name, "*.safetensors", "*.json", "*.txt"]
    for offline in ("1", "0"):
        result = subprocess.run(
            command, env=os.environ | {"HF_HUB_OFFLINE": offline}, capture_output=True, text=True
        )
        if result.returncode == 0:
            return result.stdout.splitlines()[-1]
    pytest.skip(f"{name} cannot be downloaded: {result.stderr.splitlines()[-1]}")

"""Runs real DeepSpeed on the CPU, as the reference. `make test` installs it apart from the rest."""

import os
import subprocess
import sys
from pathlib import Path

FOLDER = Path(sys.prefix) / "peer"


def environment():
    paths = [str(FOLDER), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "DS_ACCELERATOR": "cpu"}


def run(script, *arguments, ranks=2):
    """Runs a script under torchrun, with nothing that DeepSpeed would have to compile first."""
    assert (FOLDER / "deepspeed").is_dir(), "run `make test` once, which installs DeepSpeed"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*launcher, f"--nproc-per-node={ranks}", __file__, script, *map(str, arguments)]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr


if __name__ == "__main__":
    import runpy

    import accelerate
    import deepspeed

    # Accelerate knows no backend for DeepSpeed on CPUs, and would make every rank the only one.
    backend = ("gloo", accelerate.DistributedType.MULTI_CPU)
    accelerate.PartialState._prepare_backend = lambda *_: backend
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")

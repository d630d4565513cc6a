"""The folder that goes on the workers' PYTHONPATH, so that Python itself runs its sitecustomize.

Nothing then stands between the interpreter and the script, and the hooks also reach the processes
that it spawns. The other files here run at every start, and so use only the standard library.
"""

import os
from pathlib import Path


def python_path() -> str:
    """The workers' PYTHONPATH."""
    folder = str(Path(__file__).parent)
    if os.pathsep in folder:
        raise ValueError(f"PYTHONPATH cannot name {folder}; install paramd at a path without ':'")
    inherited = os.environ.get("PYTHONPATH")
    others = [path for path in inherited.split(os.pathsep) if path != folder] if inherited else []
    return os.pathsep.join([folder, *others])

"""Where a script's cluster is, and what its jobs are called."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import secrets
import sys
import time

from paramd._frameworks.ranks import on_first_rank

# A job's name may have 80. The longest suffix is a Trainer's trial's: -SERIES-CALL-TOKEN, with 8
# bytes each for the series and the token, and room for 5 digits.
MAX_RUN_NAME_BYTES = 56

# Ends the name of a snapshot that its checkpoint has a copy of. Checkpoints without a copy exist.
COPIED = "-copied"


def cluster_address() -> str:
    if address := os.environ.get("PARAMD_ADDRESS"):
        return address
    raise ValueError("no cluster: start the script with paramd-run, or set PARAMD_ADDRESS")


def snapshot_dir() -> str | None:
    """The shards', if this process may read it. Otherwise checkpoints come through the network."""
    folder = os.environ.get("PARAMD_SNAPSHOT_DIR")
    return folder if folder and os.access(os.path.join(folder, "jobs"), os.R_OK) else None


def new_run_name() -> str:
    return f"run-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"


def series_name(output_dir: str | os.PathLike[str] = "") -> str:
    """The same after a restart, even if the script then leaves out trainings that it has finished.

    A worker may also start several scripts, which then differ at least in their arguments.
    """
    is_started_by_a_worker = os.environ.get("PARAMD_RUN_PID") not in (None, str(os.getppid()))
    key = repr((str(output_dir), sys.argv if is_started_by_a_worker else None))
    return f"{run_name()}-{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:8]}"


def run_name() -> str:
    run = os.environ.get("PARAMD_JOB_NAME") or _shared_run_name()
    if len(os.fsencode(run)) > MAX_RUN_NAME_BYTES:
        raise ValueError(f"$PARAMD_JOB_NAME may have {MAX_RUN_NAME_BYTES} bytes, but is {run!r}")
    return run


def reading_name(number: int) -> str:
    """For a read-only job, which is of no use once its script has ended."""
    return f"{series_name()}-reading-{number}"


def is_reading_name(name: str, run: str) -> bool:
    return re.fullmatch(rf"{re.escape(run)}-[0-9a-f]{{8}}-reading-\d+", name) is not None


def reference_name(trained_job: str) -> str:
    """For a reference model that follows the trained one, and that a restart therefore needs."""
    return f"{trained_job}-ref"


def is_reference_name(name: str, run: str) -> bool:
    return re.fullmatch(rf"{re.escape(run)}-[0-9a-f]{{8}}(-r?\d+)*-ref", name) is not None


def loop_name(number: int | str) -> str:
    """For a job whose training loop a restart cannot take to the job's last step."""
    return f"{series_name()}-loop-{number}"


def is_loop_name(name: str) -> bool:
    return re.search(r"-[0-9a-f]{8}-loop-\d+$", name) is not None


def is_own_snapshot(name: str) -> bool:
    """Whether an adapter took it, and not the user."""
    pattern = rf"(checkpoint|last|synced)-\d+(-[0-9a-f]{{8}})+({COPIED})?"
    return re.fullmatch(pattern, name) is not None


def is_needed_snapshot(name: str) -> bool:
    """For one taken on request: whether it is the user's, or all that some checkpoint has."""
    has_no_copy = name.startswith("checkpoint-") and not name.endswith(COPIED)
    return has_no_copy or not is_own_snapshot(name)


@functools.cache
def _shared_run_name() -> str:
    return on_first_rank(new_run_name)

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

# A job's name may have 80 bytes. This leaves room for the longest suffix, which a Trainer's trial
# gets: -SERIES-CALL-TOKEN, with 8 bytes each for the series and the token, and 5 for the call.
MAX_RUN_NAME_BYTES = 56

# This ends a snapshot's name if its checkpoint has a copy. Older checkpoints may have no copy.
COPIED = "-copied"


def cluster_address() -> str:
    if address := os.environ.get("PARAMD_ADDRESS"):
        return address
    raise ValueError("no cluster: start the script with paramd-run, or set PARAMD_ADDRESS")


def snapshot_dir() -> str | None:
    """Returns the shards' snapshot folder, or None if this process must download snapshots."""
    folder = os.environ.get("PARAMD_SNAPSHOT_DIR")
    return folder if folder and os.access(os.path.join(folder, "jobs"), os.R_OK) else None


def new_run_name() -> str:
    return f"run-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"


def series_name(output_dir: str | os.PathLike[str] = "") -> str:
    """Returns the common prefix of the jobs that a script trains for one output folder.

    It is the same after a restart, even if the script leaves out trainings that it has finished.
    Scripts that a worker starts are told apart by their arguments.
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
    """Names a read-only job, which is of no use once its script has ended."""
    return f"{series_name()}-reading-{number}"


def is_reading_name(name: str, run: str) -> bool:
    return re.fullmatch(rf"{re.escape(run)}-[0-9a-f]{{8}}-reading-\d+", name) is not None


def reference_name(trained_job: str) -> str:
    """Names the job of a reference model that follows the trained model. A restart needs it."""
    return f"{trained_job}-ref"


def is_reference_name(name: str, run: str) -> bool:
    return re.fullmatch(rf"{re.escape(run)}-[0-9a-f]{{8}}(-r?\d+)*-ref", name) is not None


def loop_name(number: int | str) -> str:
    """Names the job of a loop, which after a restart can go on only from a checkpoint."""
    return f"{series_name()}-loop-{number}"


def is_loop_name(name: str) -> bool:
    return re.search(r"-[0-9a-f]{8}-loop-\d+$", name) is not None


def is_own_snapshot(name: str) -> bool:
    """Whether an adapter took the snapshot, and not the user."""
    pattern = rf"(checkpoint|last|synced)-\d+(-[0-9a-f]{{8}})+({COPIED})?"
    return re.fullmatch(pattern, name) is not None


def is_needed_snapshot(name: str) -> bool:
    """Whether a requested snapshot is the user's, or belongs to a checkpoint without a copy."""
    has_no_copy = name.startswith("checkpoint-") and not name.endswith(COPIED)
    return has_no_copy or not is_own_snapshot(name)


@functools.cache
def _shared_run_name() -> str:
    return on_first_rank(new_run_name)

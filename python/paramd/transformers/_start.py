"""Decides how a call of train() starts: afresh, from a checkpoint, or at a job's last step."""

from __future__ import annotations

import dataclasses
import logging
import os
import secrets
from collections import Counter
from pathlib import Path

from paramd import _native
from paramd._frameworks.names import cluster_address, series_name
from paramd._frameworks.ranks import on_first_rank
from paramd.transformers import _checkpoints
from paramd.transformers._checkpoints import Checkpoint, Kind
from paramd.transformers._progress import Position, position_in

_logger = logging.getLogger("paramd")

_calls: Counter[str] = Counter()  # Of train(), by series.


@dataclasses.dataclass(frozen=True)
class Start:
    series: str
    call: int
    token: str  # Random. It sets apart what this call commits and saves.
    job: str
    checkpoint: Checkpoint | None = None
    # Where the job stands, if an earlier attempt at this run has got as far as this call.
    position: Position | None = None
    job_step: int | None = None

    @property
    def is_over(self) -> bool:
        """An earlier attempt finished this call, and has trained on since."""
        return self.position is not None and self.position.call > self.call


def decide(
    resume_from: str | os.PathLike[str] | bool | None,
    output_dir: Path,
    current_job: str | None,
    is_trial: bool,
) -> Start:
    """`current_job` holds the Trainer's optimizer already. Every rank must call this."""
    series = series_name(output_dir)

    def on_rank_0() -> Start:
        token, call = secrets.token_hex(4), _calls[series]
        _calls[series] += 1
        name = series if call == 0 else f"{series}-{call}"
        # A restarted search may try other values, so a trial never goes on with an old job.
        start = Start(series, call, token, job=f"{name}-{token}" if is_trial else name)
        asked = Path(resume_from) if resume_from and not isinstance(resume_from, bool) else None
        if not is_trial and (going_on := _going_on(start, asked, output_dir, current_job)):
            return going_on
        if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
            _logger.warning("no earlier attempt took a step for output_dir %s", output_dir)
        if not resume_from:
            return dataclasses.replace(start, job=current_job or start.job)
        if asked is None:
            checkpoint = _checkpoints.open_last_checkpoint(output_dir, cluster_address())
        else:
            checkpoint = _checkpoints.open_checkpoint(asked, cluster_address())
        return _resuming(start, checkpoint, current_job)

    return on_first_rank(on_rank_0)


def _going_on(
    start: Start, asked: Path | None, output_dir: Path, current_job: str | None
) -> Start | None:
    """The job is newer than any checkpoint, including one that a restarted script has found."""
    address = cluster_address()
    folders = [*_checkpoints.folders_in(output_dir)[:2], *([asked] if asked else [])]
    ties = filter(None, map(_checkpoints.readable_tie_of, folders))
    in_cluster = [tie.job for tie in ties if tie.snapshot_dir is None]
    for job in dict.fromkeys(filter(None, [start.job, current_job, *in_cluster])):
        if (state := _native.read_job_state(address, job)) is None:
            continue
        position = position_in(state)
        if position is not None and position.series == start.series and position.call >= start.call:
            _logger.warning("job '%s' goes on after step %d", job, position.global_step + 1)
            return dataclasses.replace(start, job=job, position=position, job_step=state.step)
        if job == start.job and state.step == state.first_step:
            _native.delete_job(address, job)  # Nothing says what it was created from.
    return None


def _resuming(start: Start, checkpoint: Checkpoint, current_job: str | None) -> Start:
    job, tie = start.job, checkpoint.tie
    at_hand = _native.snapshot_names(cluster_address(), current_job) if current_job else []
    if tie is not None and tie.job == current_job and tie.snapshot in at_hand:
        checkpoint = dataclasses.replace(checkpoint, kind=Kind.IN_CLUSTER)
    if checkpoint.kind is Kind.IN_CLUSTER:
        assert tie is not None
        job = tie.job
    elif checkpoint.kind is Kind.PLAIN:
        job = current_job or job
    return dataclasses.replace(start, job=job, checkpoint=checkpoint)

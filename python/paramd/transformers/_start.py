"""Decides how a call of train() starts: afresh, from a checkpoint, or at a job's last step."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import logging
import os
import re
import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from paramd import _native
from paramd._frameworks.ledger import is_accounted_for, make_name_free
from paramd._frameworks.names import cluster_address, run_name, series_name
from paramd._frameworks.ranks import on_first_rank
from paramd._frameworks.stopping import START_AFRESH, is_restart, stop
from paramd._io import zero
from paramd.transformers import _checkpoints, _settings
from paramd.transformers._checkpoints import OPTIMIZER_FILE, STATE_FILE, Checkpoint
from paramd.transformers._position import Call, Position, position_in

_logger = logging.getLogger("paramd")

_calls: Counter[str] = Counter()  # How often train() has been called, by series.

# A time has six digits or more, as in 20270101-120000 or 12:00:00.
_TIME = re.compile(r"\d(\D?\d){5,}")
# This matches a date, or the seconds since 1970. Other digits may as well be a seed or a size.
_DATE = re.compile(r"(?<!\d)(20\d\d\D?[01]\d\D?[0-3]\d|[12]\d{9})")


@dataclasses.dataclass(frozen=True)
class Start:
    fresh: Position  # This call's position before its first step.
    job: str
    checkpoint: Checkpoint | None = None
    # Where the job stands, if an earlier launch of this run has got as far as this call.
    position: Position | None = None
    job_step: int | None = None

    @property
    def token(self) -> str:
        return self.fresh.token

    @property
    def before(self) -> Position:
        """The `position` of a start that is known to have one."""
        assert self.position is not None
        return self.position

    @property
    def is_over(self) -> bool:
        """Whether an earlier launch finished this call, and has trained on since."""
        return self.position is not None and self.position.call > self.fresh.call


def decide(
    resume_from: str | os.PathLike[str] | bool | None,
    output_dir: Path,
    current_job: str | None,
    is_trial: bool,
    settings: Callable[[], dict[str, str]],
) -> Start:
    """`current_job` is the job that has the Trainer's optimizer. Every rank must call this."""
    series, run, address = series_name(output_dir), run_name(), cluster_address()

    def on_rank_0() -> Start:
        token, call = secrets.token_hex(4), _calls[series]
        _calls[series] += 1
        fresh = Position(series, call, token, global_batch=0, folder=str(output_dir))
        fresh.series_number, fresh.settings = list(_calls).index(series), settings()
        fresh.timeless_series = series_name(_TIME.sub("", str(output_dir)))
        name = series if call == 0 else f"{series}-{call}"
        if is_trial:  # A restarted search may try other values, so a trial never goes on.
            name = f"{name}-{token}"
        else:
            asked = None if isinstance(resume_from, bool | None) else Path(resume_from)
            earlier = _earlier_start(fresh, name, current_job, asked)
            earlier = earlier or _start_in_another_folder(fresh, run, bool(resume_from))
            if earlier and _may_go_on(earlier, resume_from):
                step = earlier.before.global_step + 1
                _logger.warning("job '%s' goes on after step %d", earlier.job, step)
                fresh.calls = dict(earlier.before.calls)
                _finish_copies(Path(earlier.before.folder or output_dir))
                return earlier
        new_job = next(each for each in _generations(name) if make_name_free(address, each))
        digest = _settings.digest_of(fresh.settings)
        if not resume_from:
            fresh.calls[call] = Call(digest)._asdict()
            return Start(fresh, current_job or new_job)
        if isinstance(resume_from, bool):
            checkpoint = _checkpoints.open_last_checkpoint(output_dir, address, current_job)
        else:
            checkpoint = _checkpoints.open_checkpoint(Path(resume_from), address, current_job)
        folder = checkpoint.folder
        fresh.calls[call] = Call(digest, str(folder.resolve()), _digest_of(folder))._asdict()
        if checkpoint.weights is not None:
            return Start(fresh, new_job, checkpoint)
        job = checkpoint.record.job if checkpoint.record else current_job
        return Start(fresh, job or new_job, checkpoint)

    start = on_first_rank(on_rank_0)
    if start.checkpoint is not None:
        _checkpoints.check_all_ranks_see(start.checkpoint.folder)
    return start


def _generations(name: str) -> Iterator[str]:
    """Yields a call's job names. A call that leaves its job for a checkpoint gets the next one."""
    yield name
    for number in itertools.count(2):
        yield f"{name}-r{number}"


def _start_at(job: str, fresh: Position) -> Start | None:
    state = _native.read_job_state(cluster_address(), job)
    if state is None or (position := position_in(state)) is None or position.call < fresh.call:
        return None
    return Start(fresh, job, position=position, job_step=state.step)


def _earlier_start(
    fresh: Position, name: str, current_job: str | None, asked: Path | None
) -> Start | None:
    """Finds the job that an earlier launch has trained for this call and this output folder."""
    jobs = _native.job_names(cluster_address())
    own = [job for job in jobs if re.fullmatch(rf"{re.escape(name)}(-r\d+)?", job)]
    own.sort(key=lambda job: (len(job), job), reverse=True)
    # A checkpoint without a copy of its snapshot goes on in the job that wrote it.
    folders = [*_checkpoints.folders_in(Path(fresh.folder))[:2], *([asked] if asked else [])]
    named = [each.job for each in map(_checkpoints.readable_record_of, folders) if each]
    for job in dict.fromkeys(filter(None, [*own, current_job, *named])):
        start = _start_at(job, fresh)
        if start and (job == current_job or start.before.series == fresh.series):
            return start
    return None


def _start_in_another_folder(fresh: Position, run: str, has_checkpoint: bool) -> Start | None:
    """Finds the earlier job of a script that puts the time into output_dir.

    That job's folder came at the same point in the script as this call's folder does.
    """
    starts = [
        start
        for job in _native.job_names(cluster_address())
        if job.startswith(f"{run}-") and not is_accounted_for(job)
        if re.fullmatch(r"[0-9a-f]{8}(-r?\d+)*", job.removeprefix(f"{run}-"))
        if (start := _start_at(job, fresh))
    ]
    starts.sort(key=lambda each: each.before.folder, reverse=True)
    unfinished = None
    for start in starts:
        before = start.before
        is_alike = before.timeless_series == fresh.timeless_series
        has_time = is_alike and (is_restart() or _DATE.search(before.folder) is not None)
        if before.series == fresh.series or (
            has_time and before.series_number == fresh.series_number and not _changes(start)
        ):
            return start
        if before.series_number == fresh.series_number and not before.is_last_step:
            unfinished = unfinished or (start if is_alike or not _changes(start) else None)
    if unfinished is not None and not has_checkpoint:
        before, changed = unfinished.before, "; ".join(_changes(unfinished).values())
        stop(
            f"an earlier launch took job '{unfinished.job}' to step {before.global_step + 1} with "
            f"output_dir {before.folder}, but {changed or f'it is now {fresh.folder}'}. The job is "
            f"kept. To go on, give the earlier value. {START_AFRESH}"
        )
    return None


def _changes(start: Start) -> dict[str, str]:
    before, fresh = start.before, start.fresh
    if not start.is_over:
        return _settings.changes(before.settings, fresh.settings)
    call = before.call_numbered(fresh.call)
    if call is None or call.settings == _settings.digest_of(fresh.settings):
        return {}
    return {"arguments": "the arguments of an earlier call of train() have changed"}


def _may_go_on(start: Start, resume_from: str | os.PathLike[str] | bool | None) -> bool:
    """Whether the job goes on, and not the checkpoint. Stops the run if neither can."""
    changes = _changes(start)
    if resume_from:
        return not changes and (resume_from is True or _leads_to_job(Path(resume_from), start))
    if refused := [text for name, text in changes.items() if name not in _settings.LENGTH]:
        stop(
            f"job '{start.job}' is at step {start.before.global_step + 1}, and was trained with "
            f"other settings: {'; '.join(refused)}. The job is kept. To go on, give the earlier "
            f"values, or pass resume_from_checkpoint. {START_AFRESH}"
        )
    return True


def _leads_to_job(asked: Path, start: Start) -> bool:
    """Whether a script that is merely run again would pass this checkpoint.

    Such a script passes the same checkpoint as before, or the last that the job wrote. Any other
    checkpoint is the user's choice, and so is an earlier step of a run that has finished.
    """
    before, asked = start.before, asked.resolve()
    call = before.call_numbered(start.fresh.call)
    if call and call.checkpoint == str(asked) and _digest_of(asked) in (None, call.digest):
        return True
    folders = _checkpoints.folders_in(Path(before.folder or start.fresh.folder))
    own = [folder.resolve() for folder in folders if _may_be_written_by(start.job, folder)]
    whole = [folder for folder in own if (folder / STATE_FILE).is_file()]
    if asked not in (*own[:1], *whole[:1]):
        return False
    is_of_last_step = asked.name == f"checkpoint-{before.global_step + 1}"
    return is_restart() or is_of_last_step or not before.is_last_step


def _finish_copies(output_dir: Path) -> None:
    """Copies the snapshots into the last checkpoints, if the earlier launch ended too soon."""
    for folder in _checkpoints.folders_in(output_dir)[:2]:
        with contextlib.suppress(_native.Error):  # The checkpoint lacks other files too.
            _checkpoints.open_checkpoint(folder, cluster_address())


def _may_be_written_by(job: str, folder: Path) -> bool:
    if (record := _checkpoints.readable_record_of(folder)) is not None:
        return record.job == job
    has_optimizer = (folder / OPTIMIZER_FILE).is_file() or zero.is_checkpoint(folder)
    return not (has_optimizer and (folder / STATE_FILE).is_file())


def _digest_of(folder: Path) -> str | None:
    """Returns None if the checkpoint is gone, as after rotation."""
    file = folder / STATE_FILE
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16] if file.is_file() else None

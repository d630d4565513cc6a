"""Finishes checkpoints in the background, while training goes on."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from paramd import _native
from paramd._frameworks.names import is_loop_name
from paramd._frameworks.snapshot_record import SnapshotRecord
from paramd._io import notes, snapshot
from paramd._job import Job
from paramd._native import Error

_logger = logging.getLogger("paramd")


class _Interrupted(Error):
    """An outage ended a snapshot, and the job had left its step before it could be taken again."""


class BackgroundSaves:
    """Saves one checkpoint at a time. Older ones are deleted only once the new one is whole."""

    def __init__(self, job: Job, native: _native.Job) -> None:
        self._job = job
        self._native = native
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="paramd-checkpoint")
        self._pending: list[Future[None]] = []
        # The last download, by the job's frozen_revision. The next links to its frozen weights.
        self._downloads: dict[int, Path] = {}
        # These snapshots have a checkpoint's name, but were taken at a later step.
        self._mistimed: set[str] = set()

    def begin(self, folder: Path, record: SnapshotRecord) -> None:
        """Fixes the snapshot's contents. If its files are out of reach, it downloads them now."""
        name, step = record.snapshot, self._job.step
        notes.own_snapshot(self._job.name, name)
        outages = self._native.outages
        self._pending.append(self._thread.submit(self._await_snapshot, name, step, outages))
        self._native.snapshot(name, False, False)
        if record.snapshot_dir is None:
            revision, into = self._native.frozen_revision, folder / snapshot.SUBFOLDER
            folder.mkdir(parents=True, exist_ok=True)
            download = functools.partial(self._native.download, name, into)
            self._job._weights.despite_outages(lambda: download(self._downloads.get(revision)))
            self._downloads = {revision: into}

    def note_move(self, source: Path, target: Path) -> None:
        """The checkpoint that was saved under `source` is now under `target`."""
        self._downloads = {
            revision: target / path.relative_to(source)
            for revision, path in self._downloads.items()
            if path.is_relative_to(source)
        }

    def finish(
        self, folder: Path, record: SnapshotRecord | None, rotate: Callable[[], None]
    ) -> None:
        """Copies the snapshot into the folder, then rotates. Write the other files first."""
        if record is not None:
            self._pending.append(self._thread.submit(self._disown_if_mistimed, folder, record))
        if record is not None and record.snapshot_dir is not None:
            self.once_whole(lambda: record.copy_snapshot(folder))
        self.once_whole(rotate)

    def once_whole(self, action: Callable[[], None]) -> None:
        """Runs the action after the saves under way, unless one of them fails."""
        begun = list(self._pending)

        def run() -> None:
            for future in begun:
                future.result()
            action()

        self._pending.append(self._thread.submit(run))

    def check(self) -> None:
        """Raises if a checkpoint has failed, without waiting for one."""
        if all(future.done() for future in self._pending):
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, []
        errors = [error for future in pending if (error := future.exception())]
        # A restart would not bring such a checkpoint back, and a loop could not resume from it.
        for error in {each for each in errors if isinstance(each, _Interrupted)}:
            _logger.warning("%s; training goes on, and older checkpoints stay", error)
        if failures := [each for each in errors if not isinstance(each, _Interrupted)]:
            raise failures[0]

    @contextlib.contextmanager
    def deleting_snapshots_too(
        self, records: Callable[[], Iterable[SnapshotRecord]]
    ) -> Iterator[None]:
        """Deletes the snapshots of the checkpoints that the body removes from `records()`."""
        before = {each.snapshot for each in records() if each.job == self._job.name}
        yield
        self.delete(before - {each.snapshot for each in records() if each.job == self._job.name})

    def delete(self, names: Collection[str]) -> None:
        """Deletes snapshots, except the newest and those that a restarted Trainer would need."""
        spared_step = None if is_loop_name(self._job.name) else self._native.step
        names = {*names, *self._mistimed}
        snapshots = self._job.snapshots() if names else []
        for each in snapshots[:-1]:
            if each.name in names and each.step != spared_step:
                try:
                    self._job.delete_snapshot(each.name)
                except Error as error:
                    _logger.warning("an old checkpoint's snapshot stays: %s", error)

    def _await_snapshot(self, name: str, step: int, outages: int) -> None:
        """Asking for the same snapshot twice takes it once, unless this call comes a step late.

        The client asks again after an outage. `outages` is their count when the save began.
        """
        failure = None
        try:
            self._native.snapshot(name, True, False)
        except Error as error:
            failure = error
        taken_at = next((each.step for each in self._job.snapshots() if each.name == name), None)
        if taken_at == step:
            return
        if taken_at is not None:
            self._mistimed.add(name)
            if self._native.outages != outages:
                raise _Interrupted(f"an outage cost the checkpoint of step {step} its snapshot")
        raise failure or Error(f"snapshot '{name}' failed; see paramctl status")

    def _disown_if_mistimed(self, folder: Path, record: SnapshotRecord) -> None:
        """Keeps a resume from taking another step's snapshot for the checkpoint's."""
        if record.snapshot in self._mistimed:
            dataclasses.replace(record, snapshot="lost").write(folder)

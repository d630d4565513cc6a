"""Finishes checkpoints in the background, while training goes on."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from paramd._frameworks.names import is_loop_name
from paramd._frameworks.tie import Tie
from paramd._io import notes, snapshot
from paramd._job import Job
from paramd._native import Error

_logger = logging.getLogger("paramd")


class Saver:
    """Saves one checkpoint at a time. Older ones are deleted only once the new one is whole."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="paramd-checkpoint")
        self._pending: list[Future[None]] = []
        self._downloads: dict[int, Path] = {}  # The last, by the job's revision at the time.

    def begin(self, folder: Path, tie: Tie) -> None:
        """Fixes the snapshot's contents. If its files are out of reach, it downloads them now."""
        self._job._commit_changes_since_step()  # Or the two requests would find two states.
        notes.own_snapshot(self._job.name, tie.snapshot)
        step = self._job.step
        self._pending.append(self._thread.submit(self._await_snapshot, tie.snapshot, step))
        self._job.snapshot(tie.snapshot, wait=False)
        if tie.snapshot_dir is None:
            native, into = self._job._native, folder / snapshot.SUBFOLDER
            revision = native.revision
            folder.mkdir(parents=True, exist_ok=True)
            native.download(tie.snapshot, into, self._downloads.get(revision))
            self._downloads = {revision: into}

    def note_move(self, source: Path, target: Path) -> None:
        """The checkpoint that was saved under `source` is now under `target`."""
        self._downloads = {
            revision: target / path.relative_to(source)
            for revision, path in self._downloads.items()
            if path.is_relative_to(source)
        }

    def finish(self, folder: Path, tie: Tie | None, rotate: Callable[[], None]) -> None:
        """Call it once the trainer has written its part of the folder."""
        begun = list(self._pending)

        def complete() -> None:
            for future in begun:
                future.result()
            if tie is not None and tie.snapshot_dir is not None:
                tie.copy_snapshot(folder)
            rotate()

        self._pending.append(self._thread.submit(complete))

    def check(self) -> None:
        """Raises if a checkpoint has failed, without waiting for one."""
        if all(future.done() for future in self._pending):
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, []
        errors = [error for future in pending if (error := future.exception())]
        if errors:
            raise errors[0]

    @contextlib.contextmanager
    def deleting_snapshots_too(self, ties: Callable[[], Iterable[Tie]]) -> Iterator[None]:
        """Those of the checkpoints that the body deletes. `ties` lists the checkpoints."""
        before = {tie.snapshot for tie in ties() if tie.job == self._job.name}
        yield
        self.delete(before - {tie.snapshot for tie in ties() if tie.job == self._job.name})

    def delete(self, names: Collection[str]) -> None:
        """Spares the newest, and what a restarted Trainer takes its last step from."""
        spared_step = None if is_loop_name(self._job.name) else self._job._native.step
        snapshots = self._job.snapshots() if names else []
        for each in snapshots[:-1]:
            if each.name in names and each.step != spared_step:
                try:
                    self._job.delete_snapshot(each.name)
                except Error as error:
                    _logger.warning("an old checkpoint's snapshot stays: %s", error)

    def _await_snapshot(self, name: str, step: int) -> None:
        """Asking for the same snapshot twice takes it once, unless this call comes a step late."""
        failure = None
        try:
            self._job._native.snapshot(name, True, False)
        except Error as error:
            failure = error
        if not any(each.name == name and each.step == step for each in self._job.snapshots()):
            raise failure or Error(f"snapshot '{name}' failed; see paramctl status")

"""Keeps a checkpoint's folder whole, whenever its writer is killed.

The files are written into a subfolder, which is renamed when it is complete, and are then moved up.
The next save or load finishes a move that was cut short.
"""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from paramd._io import snapshot

UNFINISHED = ".paramd-saving"
_FINISHED = ".paramd-saved"


@contextlib.contextmanager
def saving_whole(folder: Path) -> Iterator[Path]:
    """Gives the path to write into."""
    finish_move(folder)
    _remove(folder / UNFINISHED)
    (folder / UNFINISHED).mkdir(parents=True)
    yield folder / UNFINISHED
    (folder / UNFINISHED).rename(folder / _FINISHED)
    finish_move(folder)


def finish_move(folder: Path) -> None:
    if (folder / _FINISHED).is_dir():
        (folder / "latest").unlink(missing_ok=True)  # It would point to DeepSpeed's older files.
        _merge(folder / _FINISHED, folder)


def _merge(source: Path, target: Path) -> None:
    """Moves the files into `target`, which keeps its others. A snapshot is replaced as a whole."""
    for entry in list(source.iterdir()):
        place = target / entry.name
        if entry.is_dir() and place.is_dir() and entry.name != snapshot.SUBFOLDER:
            _merge(entry, place)
        else:
            _remove(place)
            entry.replace(place)
    source.rmdir()


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)

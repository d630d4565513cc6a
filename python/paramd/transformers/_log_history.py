"""Keeps `log_history` for a restart: the latest entries in the job, and the others in a file."""

from __future__ import annotations

import itertools
import json
from collections import deque
from pathlib import Path
from typing import Any

from transformers.trainer_callback import TrainerState

from paramd.transformers._checkpoints import STATE_FILE, folders_in


class LogHistory:
    """Encodes each entry of a growing log once. `file` is None on ranks that save nothing."""

    def __init__(self, file: Path | None, room_bytes: int) -> None:
        self._file = file
        self._room_bytes = room_bytes
        self._entries: deque[str] = deque()
        self._bytes = 0
        self._seen = 0

    def tail(self, history: list[dict[str, Any]]) -> tuple[int, str]:
        """Returns how many entries are in the file, and the later entries as JSON."""
        if len(history) < self._seen:  # The script has cleared the history.
            self._entries.clear()
            self._bytes = self._seen = 0
        filed = self._seen - len(self._entries)
        for entry in history[self._seen :]:
            self._entries.append(json.dumps(entry, default=repr))
            self._bytes += len(self._entries[-1])
        self._seen = len(history)
        evicted = []
        while self._bytes > self._room_bytes:
            evicted.append(self._entries.popleft())
            self._bytes -= len(evicted[-1])
        if evicted and self._file is not None:
            _write(self._file, evicted, is_first=filed == 0)
        return filed + len(evicted), f"[{','.join(self._entries)}]"


def _write(file: Path, entries: list[str], is_first: bool) -> None:
    text = "".join(f"{entry}\n" for entry in entries)
    if is_first:  # An earlier launch's file is needed until the new file is whole.
        file.parent.mkdir(parents=True, exist_ok=True)
        file.with_suffix(".new").write_text(text, encoding="utf-8")
        file.with_suffix(".new").replace(file)
    else:
        with file.open("a", encoding="utf-8") as lines:
            lines.write(text)


def older_entries(count: int, file: Path, output_dir: Path) -> list[dict[str, Any]]:
    """Returns the first `count` entries, from the file or else from the newest whole checkpoint."""
    entries: list[dict[str, Any]] = []
    if count > 0 and file.is_file():
        with file.open(encoding="utf-8") as lines:
            entries = [json.loads(x) for x in itertools.islice(lines, count) if x.endswith("\n")]
    for folder in folders_in(output_dir) if len(entries) < count else ():
        try:
            saved = TrainerState.load_from_json(str(folder / STATE_FILE)).log_history
        except (OSError, ValueError):
            continue  # Its trainer was killed while it wrote.
        return max(entries, saved[:count], key=len)
    return entries

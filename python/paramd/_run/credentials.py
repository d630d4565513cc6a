"""The credentials that a run on several nodes makes for itself, on their way to the other nodes."""

from __future__ import annotations

from pathlib import Path

_CLIENT_FILES = ("ca.crt", "token")  # The shards' key stays on their node.


def pack(folder: Path) -> dict[str, str]:
    return {name: (folder / name).read_text() for name in _CLIENT_FILES}


def unpack(files: dict[str, str], folder: Path) -> None:
    folder.mkdir(mode=0o700)
    for name in _CLIENT_FILES:
        (folder / name).touch(mode=0o600)
        (folder / name).write_text(files[name])

"""How a run's own shards are secured."""

from __future__ import annotations

import enum
import os
from pathlib import Path

from paramd._cluster import flag_names, wants_credentials
from paramd._run.options import Options


class Security(enum.StrEnum):
    """Each value completes "the shards have ..."."""

    LOCAL = "only their own user's access"
    OPEN = "--insecure"
    GIVEN = "TLS or tokens of your own"
    # Each node signs its own certificate, and all trust all. So no key ever leaves its node.
    MADE = "credentials that paramd-run makes"

    @staticmethod
    def of(options: Options) -> Security:
        if wants_credentials(options.shard_args):
            return Security.GIVEN
        if "--insecure" in flag_names(options.shard_args):
            return Security.OPEN
        return Security.MADE if options.config.max_nodes > 1 else Security.LOCAL


def write_client_files(folder: Path, authorities: str, token: str) -> None:
    """Replaces each file at once, since daemons and workers may be reading it."""
    folder.mkdir(mode=0o700, exist_ok=True)
    for name, text in {"ca.crt": authorities, "token": f"{token}\n"}.items():
        draft = folder / f".{name}"
        draft.touch(mode=0o600)
        draft.write_text(text)
        os.replace(draft, folder / name)

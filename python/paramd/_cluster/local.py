"""A cluster of real daemons on this machine, as children of this process."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from paramd._cluster.group import DaemonGroup
from paramd._cluster.listing import Listing
from paramd._cluster.programs import wants_credentials


class LocalCluster(DaemonGroup):
    """Starts `shards` daemons on this machine, and restarts any that dies, with its memory.

    The daemons stop when this process ends, even if it is killed. If one dies five times without
    the cluster being ready in between, restarts end and the cluster raises `paramd.Error`.

    Args:
        shards: How many daemons.
        data_dir: Where the jobs are kept. Closing snapshots them there, and a later cluster of any
            size brings them back. The default is a temporary folder, deleted on closing.
        device: "cpu" or "cuda:N" for every daemon, or a list with one for each.
        host: The name or address of this machine at which the daemons listen and are reached.
            Beyond loopback, `daemon_args` must have credentials or "--insecure".
        daemon_args: More arguments for every daemon, such as ["--memory-limit", "2GiB"].
            Without that limit, the daemons divide 90% of the machine's memory. With
            "--snapshot-dir", which may be in S3, the jobs are kept there instead.
        credentials: The folder with which to call daemons that `daemon_args` has secured.
        timeout: Seconds for which starting or stopping may make no progress.
    """

    def __init__(
        self,
        shards: int = 2,
        data_dir: str | os.PathLike[str] | None = None,
        *,
        device: str | Sequence[str] = "cpu",
        host: str = "127.0.0.1",
        daemon_args: Sequence[str] = (),
        credentials: str | os.PathLike[str] = "",
        timeout: float = 600,
    ) -> None:
        if shards < 1:
            raise ValueError(f"a cluster needs at least one shard, not {shards}")
        if isinstance(daemon_args, str):
            raise TypeError("daemon_args must be a list of arguments, not one string")
        host = host.strip("[]")
        if host in ("", "0.0.0.0", "::"):
            raise ValueError(f"host must be one that trainers can connect to, not {host!r}")
        devices = [device] * shards if isinstance(device, str) else list(device)
        if len(devices) != shards:
            raise ValueError(f"there are {len(devices)} devices for {shards} shards")
        if wants_credentials(daemon_args) and not credentials:
            raise ValueError("the daemons get TLS or tokens, so the cluster needs credentials=")
        self._is_temporary = data_dir is None
        self._listing = Listing()
        folder = Path(tempfile.mkdtemp(prefix="paramd-") if data_dir is None else data_dir)
        folder.mkdir(0o700, parents=True, exist_ok=True)
        try:
            super().__init__(folder.absolute(), devices, host, daemon_args, credentials, timeout)
        except BaseException:
            if self._is_temporary:
                folder.rmdir()
            raise
        try:
            self._lead(shards)
            self.resize(shards)  # The size that an earlier cluster saved overrides --shards.
            self.wait_until_ready()
            self._listing.show(self._address, os.fspath(credentials))
        except BaseException:
            self._abort()
            raise

    def resize(self, shards: int) -> None:
        """Moves the running jobs to that many shards. Daemons past the new count idle as spares."""
        if shards < 1:
            raise ValueError(f"a cluster needs at least one shard, not {shards}")
        self._check_open()
        self._join(self._address, self._cluster_size, range(shards))
        self._resize(shards)

    def close(self, *, save: bool = True) -> None:
        """Stops the daemons. With a `data_dir`, waits for as long as they are saving the jobs.

        If a save fails or stalls, this raises, and the daemons keep the jobs and go on trying,
        even after this process ends. Call it again to wait again.

        Without `save` they are killed, and each job is left at its last snapshot.
        """
        has_nowhere_to_save = self._is_temporary and self._given_snapshot_dir is None
        super().close(save=save and not has_nowhere_to_save)

    def _abort(self) -> None:
        self._listing.withdraw()
        super()._abort()
        if self._is_temporary:
            shutil.rmtree(self._data_dir, ignore_errors=True)

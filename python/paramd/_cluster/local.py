"""A cluster of real daemons on this machine, as children of this process."""

from __future__ import annotations

import atexit
import contextlib
import json
import logging
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from paramd._cluster.daemon import Daemon
from paramd._cluster.programs import ask, find_program, wants_credentials
from paramd._cluster.status import StallTimer, Status, all_joined, member_count, new_snapshot_error
from paramd._native import Error, usable_memory_bytes

_logger = logging.getLogger("paramd")

_POLL_SECONDS = 0.02
# A shard is given up when it dies this often without the cluster being ready in between.
_MAX_DEATHS = 5
_STOP_POLL_SECONDS = 0.25

# The daemons do not inherit these variables. One value cannot suit several daemons at once, or the
# cluster's arguments decide it.
_NOT_INHERITED = {
    "PARAMD_ADVERTISE",
    "PARAMD_DEVICE",
    "PARAMD_HEALTH_LISTEN",
    "PARAMD_METRICS_LISTEN",
}


class LocalCluster:
    """Starts `shards` daemons on this machine, and restarts any that dies, with its memory.

    Args:
        shards: How many daemons.
        data_dir: Where the jobs are kept. Closing snapshots them there, and a later cluster of any
            size brings them back. The default is a temporary folder, deleted on closing.
        device: "cpu" or "cuda:N" for every daemon, or a list with one for each.
        host: The name or address of this machine at which the daemons listen and are reached.
            Beyond loopback, `daemon_args` must have credentials or "--insecure".
        daemon_args: More arguments for every daemon, such as ["--memory-limit", "2GiB"].
            Without that limit, the daemons divide 90% of the machine's memory.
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
        self._devices = list(device) if isinstance(device, list | tuple) else [device] * shards
        if len(self._devices) != shards:
            raise ValueError(f"there are {len(self._devices)} devices for {shards} shards")
        if wants_credentials(daemon_args) and not credentials:
            raise ValueError("the daemons get TLS or tokens, so the cluster needs credentials=")
        self._paramd = find_program("paramd")
        find_program("paramctl")
        self._shard_count = shards
        self._daemon_args = list(daemon_args)
        self._credentials = ("--credentials", os.fspath(credentials))
        self._timeout = timeout
        self._is_temporary = data_dir is None
        self._data_dir = Path(
            tempfile.mkdtemp(prefix="paramd-") if data_dir is None else data_dir
        ).absolute()
        self._data_dir.mkdir(0o700, parents=True, exist_ok=True)
        self._any_port = f"[{host}]:0" if ":" in host else f"{host}:0"
        self._address = self._any_port
        self._daemons: list[Daemon] = []
        self._deaths = [0] * shards  # Each shard's deaths since the cluster was last ready.
        self._failure: str | None = None
        self._status_error = ""  # Why paramctl last got no status.
        self._closing = threading.Event()
        self._saving_daemons: list[Daemon] | None = None  # They held jobs when closing began.
        self._supervisor: threading.Thread | None = None
        _open_clusters.add(self)
        try:
            for index in range(shards):
                self._daemons.append(self._spawn(index))
                if index == 0:
                    self._address = self._daemons[0].read_address(timeout)
            self._wait_for(lambda status: all_joined(status, shards))
            self._resize(shards)  # The size that an earlier cluster saved overrides --shards.
            self.wait_until_ready()
        except BaseException:
            _open_clusters.discard(self)
            self._kill_and_clean_up()
            raise
        self._supervisor = threading.Thread(target=self._supervise, name="paramd", daemon=True)
        self._supervisor.start()

    @property
    def address(self) -> str:
        """The HOST:PORT for `paramd.attach` and `paramctl`. It stays the same after a restart."""
        self._check_not_failed()
        return self._address

    @property
    def pids(self) -> list[int]:
        """The daemons' current process ids, by shard."""
        self._check_not_failed()
        return [daemon.process.pid for daemon in self._daemons]

    @property
    def data_dir(self) -> Path:
        """The folder with the jobs, and with each daemon's log as shard-N.log."""
        return self._data_dir

    @property
    def snapshot_dir(self) -> Path:
        return self._data_dir / "snapshots"

    def wait_until_ready(self) -> None:
        """Returns once every shard is up, after a restart for instance."""
        self._wait_for(lambda status: status["ready"])

    def resize(self, shards: int) -> None:
        """Moves the running jobs to that many shards. Daemons past the new count idle as spares."""
        if shards < 1:
            raise ValueError(f"a cluster needs at least one shard, not {shards}")
        self._check_open()
        for index in range(len(self._daemons), shards):
            self._deaths.append(0)
            self._daemons.append(self._spawn(index))
        self._wait_for(lambda status: all_joined(status, shards))
        self._resize(shards)

    def _resize(self, shards: int) -> None:
        status = self._status()
        if status is not None and member_count(status) == shards:
            return
        result = ask(self._address, self._timeout, *self._credentials, "resize", str(shards))
        if result.returncode != 0:
            raise Error(result.stderr)

    def _wait_for(self, condition: Callable[[Status], bool]) -> None:
        timer = StallTimer(self._timeout)
        while True:
            self._check_open()
            if self._supervisor is None and (dead := self._dead()):
                raise Error(dead[0].describe_exit())
            if (status := self._status()) is not None and condition(status):
                return
            if timer.has_stalled(status):
                raise Error(
                    f"the cluster was not ready after {self._timeout} s: "
                    f"{self._status_error or self._daemons[0].last_log_line()}"
                )
            time.sleep(_POLL_SECONDS)

    def close(self, *, save: bool = True) -> None:
        """Stops the daemons. With a `data_dir`, waits for as long as they are saving the jobs.

        If a save fails or stalls, this raises, and the daemons keep the jobs and go on trying,
        even after this process ends. Call it again to wait again.

        Without `save` they are killed, and each job is left at its last snapshot.
        """
        if self not in _open_clusters:
            return
        saves = save and not self._is_temporary
        if saves and (self._dead() or any(self._deaths)):
            with contextlib.suppress(Error):  # Only a whole cluster can save.
                self.wait_until_ready()
        self._closing.set()
        if self._supervisor is not None:
            self._supervisor.join()
        if saves:
            self._stop_gracefully()
        _open_clusters.discard(self)
        self._kill_and_clean_up()
        if not save:
            for keeper in self._data_dir.glob("shard-*/keeper"):
                keeper.unlink(missing_ok=True)  # A keeper without its socket frees the memory.
        self._check_not_failed()
        for daemon in self._saving_daemons or []:
            if saves and daemon.process.returncode != 0:
                raise Error(
                    f"{daemon.describe_exit()}; steps since a job's last snapshot may be lost"
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._closing.is_set():
            self.close()

    def _check_open(self) -> None:
        self._check_not_failed()
        if self._closing.is_set():
            raise Error("the cluster is closed")

    def _check_not_failed(self) -> None:
        if self._failure is not None:
            raise Error(self._failure)

    def _dead(self) -> list[Daemon]:
        return [daemon for daemon in self._daemons if daemon.process.poll() is not None]

    def _status(self) -> Status | None:
        """Returns None while a daemon is dead, since the coordinator may not know of that yet."""
        status = None if self._dead() else self._ask_status()
        return None if self._dead() else status

    def _ask_status(self) -> Status | None:
        result = ask(self._address, 1, *self._credentials, "status")
        self._status_error = result.stderr
        return json.loads(result.stdout) if result.returncode == 0 else None

    def _spawn(self, index: int) -> Daemon:
        options = {
            "--listen": self._address if index == 0 else self._any_port,
            "--data-dir": self._data_dir / f"shard-{index}",
            "--snapshot-dir": self.snapshot_dir,
            "--shard-index": index,
            "--shards": self._shard_count,
        }
        if (device := self._devices[index % len(self._devices)]) != "cpu":
            options["--device"] = device
        if index > 0:
            options["--coordinator"] = self._address
        command = [self._paramd, *(str(word) for option in options.items() for word in option)]
        command += ["--exit-with-stdin", *self._daemon_args]
        environment = {name: os.environ[name] for name in os.environ.keys() - _NOT_INHERITED}
        # Each daemon would count on most of the machine, and the kernel would kill one of them.
        if not environment.get("PARAMD_MEMORY_LIMIT"):
            share = usable_memory_bytes() // 10 * 9 // max(self._shard_count, index + 1)
            environment["PARAMD_MEMORY_LIMIT"] = str(share)
        return Daemon(index, command, environment, self._data_dir / f"shard-{index}.log")

    def _supervise(self) -> None:
        while not self._closing.wait(_POLL_SECONDS):
            if any(self._deaths) and (status := self._status()) and status["ready"]:
                for index in range(len(self._deaths)):
                    self._deaths[index] = 0
            for index, daemon in enumerate(self._daemons):
                if daemon.process.poll() is None:
                    continue
                self._deaths[index] += 1
                if self._deaths[index] >= _MAX_DEATHS:
                    self._give_up(f"it keeps crashing: {daemon.describe_exit()}")
                    return
                _logger.warning("%s; restarting it", daemon.describe_exit())
                self._closing.wait(0.2 * (self._deaths[index] - 1))
                daemon.close_pipes()
                try:
                    self._daemons[index] = self._spawn(index)
                except OSError as error:
                    self._give_up(f"shard {index} cannot be started: {error}")
                    return

    def _give_up(self, reason: str) -> None:
        self._failure = f"the cluster has stopped restarting a daemon, because {reason}"
        _logger.error("%s", self._failure)

    def _stop_gracefully(self) -> None:
        """Returns once every daemon has ended."""
        before = self._ask_status()
        if self._saving_daemons is None:
            size = member_count(before) if before else None
            self._saving_daemons = self._daemons[:size]
        # Closing stdin is safe to repeat, whereas a second signal makes a daemon drop its jobs.
        for daemon in self._daemons:
            daemon.close_pipes()
        timer = StallTimer(self._timeout)
        while running := [each for each in self._daemons if each.process.poll() is None]:
            with contextlib.suppress(subprocess.TimeoutExpired):
                running[0].process.wait(_STOP_POLL_SECONDS)
                continue
            status = self._ask_status()  # _status() would give None, since spares end at once.
            before = before or status
            cause = new_snapshot_error(before, status) if before and status else None
            if cause is None and timer.has_stalled(status):
                cause = f"saving made no progress for {self._timeout} s"
            if cause is not None:
                pids = " ".join(str(daemon.process.pid) for daemon in running)
                raise Error(
                    f"{cause}. The daemons keep the jobs in memory, and end once they have saved "
                    f"them to {self.snapshot_dir}. To give up the unsaved steps: kill -9 {pids}"
                )

    def _kill_and_clean_up(self) -> None:
        for daemon in self._daemons:
            daemon.process.kill()
        for daemon in self._daemons:
            daemon.process.wait()
            daemon.close_pipes()
        if self._is_temporary:
            shutil.rmtree(self._data_dir, ignore_errors=True)


_open_clusters: set[LocalCluster] = set()


def _close_all() -> None:
    for cluster in list(_open_clusters):
        try:
            cluster.__exit__()
        except Error as error:
            _logger.error("%s", error)


def _disown_all() -> None:
    """A forked child must neither stop the daemons nor keep them alive."""
    for cluster in _open_clusters:
        for daemon in cluster._daemons:
            daemon.close_pipes()
    _open_clusters.clear()


atexit.register(_close_all)
os.register_at_fork(after_in_child=_disown_all)

"""The daemons that this process supervises. They are a whole cluster, or one node's part of it."""

from __future__ import annotations

import atexit
import contextlib
import json
import logging
import os
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from paramd._cluster.daemon import Daemon
from paramd._cluster.programs import ask, find_program, flag_value, without_flag
from paramd._cluster.status import StallTimer, Status, all_joined, member_count, new_snapshot_error
from paramd._native import MAX_SHARDS, Error, usable_memory_bytes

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
    "PARAMD_SNAPSHOT_DIR",
}


class DaemonGroup:
    """Restarts any daemon that dies, with its memory. It has none until `_lead` or `_join`.

    The daemons take `devices` in turn. LocalCluster describes the other arguments.
    """

    def __init__(
        self,
        data_dir: Path,
        devices: Sequence[str],
        host: str,
        daemon_args: Sequence[str],
        credentials: str | os.PathLike[str],
        timeout: float,
    ) -> None:
        self._paramd = find_program("paramd")
        find_program("paramctl")
        self._data_dir = data_dir
        self._devices = list(devices)
        self._host = f"[{host}]" if ":" in host else host
        self._daemon_args = without_flag(daemon_args, "--snapshot-dir")
        self._given_snapshot_dir = flag_value(daemon_args, "--snapshot-dir")
        self._credentials = ("--credentials", os.fspath(credentials))
        self._timeout = timeout
        self._address = ""  # Shard 0's.
        self._cluster_size = 0  # How many shards the cluster was started with, on all nodes.
        self._daemons: list[Daemon] = []
        self._changing = threading.Lock()  # Whoever replaces a daemon holds it.
        self._deaths: dict[int, int] = {}  # Each shard's deaths since the cluster was last ready.
        self._failure: str | None = None
        self._status_error = ""  # Why paramctl last got no status.
        self._closing = threading.Event()
        self._saving_daemons: list[Daemon] | None = None  # They held jobs when closing began.
        self._supervisor = threading.Thread(target=self._supervise, name="paramd", daemon=True)
        _open_clusters.add(self)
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
    def snapshot_dir(self) -> Path | str:
        """Where the snapshots are. It is a string if `daemon_args` name a place in S3."""
        given = self._given_snapshot_dir
        if given is not None and given.startswith("s3://"):
            return given
        return Path(given).absolute() if given else self._data_dir / "snapshots"

    def wait_until_ready(self) -> None:
        """Returns once every shard is up, after a restart for instance."""
        self._wait_for(lambda status: status["ready"])

    def _lead(self, size: int, port: int = 0) -> None:
        """Starts shard 0, and points the other daemons at it."""
        self._cluster_size = size
        self._redirect(self._add([0], f"{self._host}:{port}")[0])

    def _join(self, address: str, size: int, indices: Sequence[int]) -> None:
        """Starts those of these shards that are missing, and points all at shard 0's `address`."""
        self._cluster_size = size
        self._redirect(address)
        self._add([index for index in indices if index not in self._own_shards()], address)

    def _own_shards(self) -> list[int]:
        return [daemon.index for daemon in self._daemons]

    def _add(self, indices: Sequence[int], coordinator: str) -> list[str]:
        """Starts all these daemons or none, and returns their addresses."""
        added: list[Daemon] = []
        try:
            for place, index in enumerate(indices, len(self._daemons)):
                added.append(self._spawn(index, place, coordinator))
            addresses = [daemon.read_address(self._timeout) for daemon in added]
        except BaseException:
            _kill(added)
            raise
        with self._changing:
            self._daemons += added
        return addresses

    def _redirect(self, address: str) -> None:
        """A daemon cannot be told of another address, but its successor takes over its memory."""
        with self._changing:
            if address == self._address:
                return
            self._address = address
            for place, daemon in enumerate(self._daemons):
                if daemon.index > 0:
                    _kill([daemon])
                    self._daemons[place] = self._spawn(daemon.index, place, address)

    def _resize(self, shards: int, check: Callable[[], None] = lambda: None) -> None:
        status = self._wait_for(lambda status: all_joined(status, shards), check)
        if member_count(status) == shards:
            return
        result = ask(self._address, self._timeout, *self._credentials, "resize", str(shards))
        if result.returncode != 0:
            raise Error(result.stderr)

    def _wait_for(
        self, condition: Callable[[Status], bool], check: Callable[[], None] = lambda: None
    ) -> Status:
        """`check` may raise to end the wait."""
        timer = StallTimer(self._timeout)
        while True:
            self._check_open()
            if (status := self._status()) is not None and condition(status):
                return status
            check()
            if timer.has_stalled(status):
                raise Error(
                    f"the cluster was not ready after {self._timeout} s: "
                    f"{self._status_error or self._daemons[0].last_log_line()}"
                )
            time.sleep(_POLL_SECONDS)

    def close(self, *, save: bool = True) -> None:
        """Stops the daemons, as LocalCluster.close describes."""
        if self not in _open_clusters:
            return
        if save:
            with contextlib.suppress(Error):
                self._prepare_to_save()
        self._closing.set()
        self._supervisor.join()
        if save and self._daemons:
            self._stop_gracefully()
        self._abort()
        if not save:
            self._free_memory()
        self._check_not_failed()
        for daemon in self._saving_daemons or []:
            if save and daemon.process.returncode != 0:
                raise Error(
                    f"{daemon.describe_exit()}; steps since a job's last snapshot may be lost"
                )

    def _prepare_to_save(self) -> None:
        """Only a whole cluster can save."""
        if self._has_had_deaths():
            self.wait_until_ready()

    def _has_had_deaths(self) -> bool:
        return bool(self._dead() or self._deaths)

    def _abort(self) -> None:
        """Kills the daemons. Their keepers hold on to whatever memory they had."""
        _open_clusters.discard(self)
        self._closing.set()
        self._supervisor.join()
        _kill(self._daemons)

    def _free_memory(self) -> None:
        for index in self._own_shards():
            with contextlib.suppress(OSError):  # A keeper without its socket frees the memory.
                (self._data_dir / f"shard-{index}" / "keeper").unlink()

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

    def _spawn(self, index: int, place: int, coordinator: str) -> Daemon:
        """`place` is the daemon's number in this group."""
        options = {
            "--listen": coordinator if index == 0 else f"{self._host}:0",
            "--data-dir": self._data_dir / f"shard-{index}",
            "--shard-index": index,
            "--shards": self._cluster_size,
        }
        if (device := self._devices[place % len(self._devices)]) != "cpu":
            options["--device"] = device
        if index > 0:
            options["--coordinator"] = coordinator
        else:
            options["--snapshot-dir"] = self.snapshot_dir  # The others learn it from shard 0.
        command = [self._paramd, *(str(word) for option in options.items() for word in option)]
        command += ["--exit-with-stdin", *self._daemon_args]
        environment = {name: os.environ[name] for name in os.environ.keys() - _NOT_INHERITED}
        # Each daemon would count on most of the machine, and the kernel would kill one of them.
        if not environment.get("PARAMD_MEMORY_LIMIT"):
            share = usable_memory_bytes() // 10 * 9 // max(len(self._devices), place + 1)
            environment["PARAMD_MEMORY_LIMIT"] = str(share)
        return Daemon(index, command, environment, self._data_dir / f"shard-{index}.log")

    def _supervise(self) -> None:
        while not self._closing.wait(_POLL_SECONDS) and self._failure is None:
            if self._deaths and (status := self._status()) and status["ready"]:
                self._deaths.clear()
            with self._changing:
                for place, daemon in enumerate(self._daemons):
                    if daemon.process.poll() is not None and self._failure is None:
                        self._restart(place)

    def _restart(self, place: int) -> None:
        daemon = self._daemons[place]
        deaths = self._deaths[daemon.index] = self._deaths.get(daemon.index, 0) + 1
        if deaths >= _MAX_DEATHS:
            self._give_up(f"it keeps crashing: {daemon.describe_exit()}")
            return
        _logger.warning("%s; restarting it", daemon.describe_exit())
        self._closing.wait(0.2 * (deaths - 1))
        daemon.close_pipes()
        try:
            self._daemons[place] = self._spawn(daemon.index, place, self._address)
        except OSError as error:
            self._give_up(f"shard {daemon.index} cannot be started: {error}")

    def _give_up(self, reason: str) -> None:
        self._failure = f"the cluster has stopped restarting a daemon, because {reason}"
        _logger.error("%s", self._failure)

    def _stop_gracefully(self) -> None:
        """Returns once every daemon has ended."""
        before = self._ask_status()
        if self._saving_daemons is None:
            size = member_count(before) if before else MAX_SHARDS
            self._saving_daemons = [each for each in self._daemons if each.index < size]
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
                where = status["snapshot_dir"] if status else self.snapshot_dir
                raise Error(
                    f"{cause}. The daemons keep the jobs in memory, and end once they have saved "
                    f"them to {where}. To give up the unsaved steps: kill -9 {pids}"
                )


def _kill(daemons: Sequence[Daemon]) -> None:
    for daemon in daemons:
        daemon.process.kill()
    for daemon in daemons:
        daemon.process.wait()
        daemon.close_pipes()


_open_clusters: set[DaemonGroup] = set()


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

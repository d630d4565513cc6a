"""One node's daemons, in a cluster that may have more on other nodes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from paramd._cluster.group import DaemonGroup
from paramd._cluster.status import Status, shards_needed_to_save
from paramd._native import Error

_TIMEOUT_SECONDS = 600
_RESTART_SECONDS = 5  # A daemon that has died is back by then.
_TURN_SECONDS = 60
_POLL_SECONDS = 0.2


class NodeDaemons(DaemonGroup):
    """Only shard 0's node decides whether the jobs are saved. The others follow it."""

    def __init__(
        self,
        data_dir: Path,
        devices: Sequence[str],
        host: str,
        daemon_args: Sequence[str],
        credentials: str,
        node: str | None,  # The --node that the daemons are given, if any.
    ) -> None:
        super().__init__(data_dir, devices, host, daemon_args, credentials, _TIMEOUT_SECONDS)
        self._node = node

    @property
    def indices(self) -> list[int]:
        return self._own_shards()

    def lead(self, size: int, old_address: str) -> str:
        """Returns shard 0's address. If that must be started, it takes the old one if it can."""
        host, _, port = old_address.rpartition(":")
        if 0 not in self.indices and host == self._host:
            with contextlib.suppress(Error):  # The port may be in use.
                _outwait_predecessor(lambda: self._lead(size, int(port)))
        if 0 not in self.indices:
            self._lead(size)
        return self._address

    def join(self, address: str, size: int, indices: Sequence[int], is_replacement: bool) -> None:
        """Starts those of the shards that do not run, and points all at shard 0's `address`."""
        if is_replacement:
            _outwait_predecessor(lambda: self._join(address, size, indices))
        else:
            self._join(address, size, indices)

    def resize(self, size: int, check: Callable[[], None]) -> None:
        """`check` may raise to end the wait for the shards, here and below."""
        self._resize(size, check)

    def wait_until_joined(self, check: Callable[[], None]) -> None:
        """A cluster may seem ready while it still counts on a node that has vanished."""

        def has_joined(status: Status) -> bool:
            nodes = {each["index"]: each["node"] for each in status["shards"] if each["up"]}
            is_member = not self._node or all(nodes.get(i) == self._node for i in self.indices)
            return bool(status["ready"] and is_member)

        self._wait_for(has_joined, check)

    def await_turn_to_stop(self, *, run_is_over: bool) -> None:
        """Stays while shard 0's node may need these shards, to look at the jobs or to save them."""
        deadline = time.monotonic() + _TURN_SECONDS
        while self.indices and time.monotonic() < deadline and (status := self._ask_status()):
            if not shards_needed_to_save(status) and not (run_is_over and status["ready"]):
                return
            time.sleep(_POLL_SECONDS)

    def close(self, *, save: bool = True) -> None:
        super().close(save=save)
        self._free_memory()  # Shards keep their copies when shard 0 stops before them.

    def _prepare_to_save(self) -> None:
        """Shard 0's node stands in for the nodes that are lost, from their standbys."""
        if 0 not in self.indices:
            return
        if len(self.indices) == self._cluster_size:
            super()._prepare_to_save()
            return
        deadline = time.monotonic() + _RESTART_SECONDS
        while self._has_had_deaths() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if (status := self._ask_status()) and (missing := shards_needed_to_save(status)):
            self._join(self._address, self._cluster_size, missing)
            self._wait_for(lambda now: not shards_needed_to_save(now))


def _outwait_predecessor(start: Callable[[], None]) -> None:
    """The daemons of a killed launcher lock their folders until they have saved the jobs."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while True:
        try:
            return start()
        except Error as error:
            if "another paramd is using" not in str(error) or time.monotonic() > deadline:
                raise
        time.sleep(1)

"""A cluster with outages that lose no committed step. A trainer in any process can ask for one."""

import contextlib
import itertools
import os
import socket
import socketserver
import threading

import psutil

from daemons import Daemon
from faults import Proxy
from paramctl import Paramctl
from paramd._run import progress
from support import DEADLINE, wait_until

_PORT = "OUTAGE_PORT"

# Each fault is what happens, and the shards that it happens to.
KILLS = [("kill", [0]), ("kill", [1]), ("kill", [0, 1])]
CUTS = [("cut", [1])]
LOST_NODES = [("lose", [1]), ("lose", [0])]


class UnreliableCluster:
    """It meets `faults` in turn. Its `environment` points trainers and `cause_outage` at it."""

    def __init__(self, folder, faults):
        self._folder, self._faults = folder, itertools.cycle(faults)
        self._has_nodes = any(what == "lose" for what, _ in faults)
        self._daemons, self._losses, self._broken_epoch = {}, [0, 0], None
        self.address = "127.0.0.1:0"
        with contextlib.ExitStack() as stack:
            self._running = stack.enter_context(contextlib.ExitStack())
            self._start(0)
            self.address = self._daemons[0].address
            self._proxy = stack.enter_context(Proxy(self.address))
            self._start(1)
            server = stack.enter_context(socketserver.TCPServer(("127.0.0.1", 0), self._serve))
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            stack.callback(server.shutdown)
            self._stack = stack.pop_all()
        self.environment = {
            "PARAMD_ADDRESS": self.address,
            "PARAMD_SNAPSHOT_DIR": str(folder / "snapshots"),
            _PORT: str(server.server_address[1]),
        }

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def _start(self, shard):
        flags = [f"--shard-index={shard}", "--shards=2", f"--snapshot-dir={self._folder}/snapshots"]
        flags += [f"--coordinator={self._proxy.address}" if shard else f"--listen={self.address}"]
        flags += [f"--node={shard}"] if self._has_nodes else []
        daemon = Daemon(self._folder / f"{shard}-{self._losses[shard]}", *flags)
        self._daemons[shard] = self._running.enter_context(daemon)

    def _inflict(self, what, shards):
        if what == "cut":
            self._proxy.cut()
            return
        for shard in shards:
            self._daemons[shard].process.kill()
            self._daemons[shard].process.wait()
            self._losses[shard] += what == "lose"
        for shard in shards:
            self._start(shard)

    def _serve(self, connection, *_):
        wait_until(self._has_recovered)
        self._broken_epoch = progress.read(self.address).epoch
        self._inflict(*next(self._faults))
        if connection.recv(1) == b"w":
            wait_until(self._has_recovered)
        connection.sendall(b".")

    def _has_recovered(self):
        now = progress.read(self.address)
        if now is None or not now.ready or now.epoch == self._broken_epoch:
            return False
        jobs = map(Paramctl(self).job, now.steps if self._has_nodes else [])
        return all(job["survives"] in ("NODE", "CLUSTER") for job in jobs)


def cause_outage(wait=False):
    """Returns once the fault has struck, or with `wait` once the cluster has recovered."""
    with socket.create_connection(("127.0.0.1", int(os.environ[_PORT]))) as connection:
        connection.sendall(b"w" if wait else b"n")
        assert connection.recv(1) == b"."


def kill_launchers_shard(shard):
    """A worker of paramd-run kills one of the daemons that its launcher has started."""
    wait_until(lambda: (now := progress.read(os.environ["PARAMD_ADDRESS"])) and now.ready)
    for child in psutil.Process(int(os.environ["PARAMD_RUN_PID"])).children():
        with contextlib.suppress(psutil.NoSuchProcess):  # The launcher's paramctl is brief.
            if ("--shard-index", str(shard)) in itertools.pairwise(child.cmdline()):
                child.kill()
                child.wait(DEADLINE)
                return
    raise AssertionError(f"the launcher has no shard {shard}")

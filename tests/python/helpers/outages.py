"""A cluster with outages that lose no committed step. A trainer in any process can ask for one."""

import contextlib
import os
import socket
import socketserver
import threading

from daemons import Daemon
from faults import Relay
from paramd._run import progress
from support import wait_until

_PORT = "OUTAGE_PORT"


class UnreliableCluster:
    """Its `environment` points trainers and `cause_outage` at it."""

    def __init__(self, folder):
        snapshots = folder / "snapshots"
        shared = f"--snapshot-dir={snapshots}"
        with contextlib.ExitStack() as stack:
            self.first = stack.enter_context(Daemon(folder / "0", "--shards=2", shared))
            self.relay = stack.enter_context(Relay(self.first.address))
            joining = ["--shard-index=1", f"--coordinator={self.relay.address}", shared]
            self.second = stack.enter_context(Daemon(folder / "1", *joining))
            server = stack.enter_context(socketserver.TCPServer(("127.0.0.1", 0), self._serve))
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            stack.callback(server.shutdown)
            self._stack = stack.pop_all()
        self._broken_epoch = None
        self.environment = {
            "PARAMD_ADDRESS": self.first.address,
            "PARAMD_SNAPSHOT_DIR": str(snapshots),
            _PORT: str(server.server_address[1]),
        }

    def inflict(self):
        """This is the fault of every test that calls `cause_outage`."""
        self.relay.cut()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def _serve(self, connection, *_):
        wait_until(self._has_recovered)
        self._broken_epoch = progress.read(self.first.address).epoch
        self.inflict()
        if connection.recv(1) == b"w":
            wait_until(self._has_recovered)
        connection.sendall(b".")

    def _has_recovered(self):
        now = progress.read(self.first.address)
        return now is not None and now.ready and now.epoch != self._broken_epoch


def cause_outage(wait=False):
    """Returns once the fault has struck, or with `wait` once the cluster has recovered."""
    with socket.create_connection(("127.0.0.1", int(os.environ[_PORT]))) as connection:
        connection.sendall(b"w" if wait else b"n")
        assert connection.recv(1) == b"."

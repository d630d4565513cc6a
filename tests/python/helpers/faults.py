"""Ways to harm the processes that a test has started."""

import contextlib
import ctypes
import errno
import os
import signal
import socket
import threading

import psutil

from paramctl import PARAMCTL
from support import wait_until

_PIDFD_GETFD = 438


class FaultyDisk:
    """The switches of tests/cc/faulty_disk.cc, for daemons that are started with `environment`."""

    def __init__(self, folder):
        self._folder = folder
        library = PARAMCTL.resolve().with_name("libfaulty_disk.so")
        assert library.exists(), "run: cmake --build build --target faulty_disk"
        self.environment = {"LD_PRELOAD": str(library), "FAULTY_DISK": str(folder)}

    @contextlib.contextmanager
    def fault(self, name):
        (self._folder / "stalled").unlink(missing_ok=True)
        (self._folder / name).touch()
        try:
            yield
        finally:
            (self._folder / name).unlink()

    def has_stalled(self):
        return (self._folder / "stalled").exists()


class Proxy:
    """Forwards TCP connections to an address on loopback, until a test cuts them."""

    def __init__(self, target):
        host, port = target.rsplit(":", 1)
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._pairs, self._silenced = [], set()
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self, only_the_client=False):
        """With `only_the_client`, the server's ends stay open, as after a silent network fault."""
        for client, server in list(self._pairs):
            if only_the_client:
                self._silenced.add(server)
            _shut(client)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for each in (self._listener, *(end for pair in self._pairs for end in pair)):
            _shut(each)
            each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    pair = client, socket.create_connection(self._target)
                except OSError:  # The target is down, and may come back.
                    client.close()
                    continue
                self._pairs.append(pair)
                for ends in (pair, pair[::-1]):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
        if sink not in self._silenced:
            _shut(sink)


def _shut(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def restart_shards(cluster, shards, how):
    """Sends them the signal, and returns once their successors have the jobs."""
    old = [cluster.pids[shard] for shard in shards]
    for pid in old:
        os.kill(pid, how)
    wait_until(lambda: not set(old) & set(cluster.pids))
    cluster.wait_until_ready()


def lose_memory(pid, data_dir):
    """Kills a daemon and takes its memory too, as a power cut would."""
    with paused(pid):  # Or it would start another keeper.
        wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        (data_dir / "keeper").unlink(missing_ok=True)
        os.kill(pid, signal.SIGKILL)


def lose_shards(cluster, shards):
    """Returns once their successors, which inherit nothing, have the jobs."""
    old = [cluster.pids[shard] for shard in shards]
    for shard, pid in zip(shards, old, strict=True):
        lose_memory(pid, cluster.data_dir / f"shard-{shard}")
    wait_until(lambda: not set(old) & set(cluster.pids))
    cluster.wait_until_ready()


@contextlib.contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        # While the thread that takes the signal waits for the disk, the others run on.
        wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def connections_of(pid, to=None):
    """The descriptors of a child's TCP connections, or of those to one address on loopback."""
    return [
        each.fd
        for each in psutil.Process(pid).net_connections("tcp")
        if each.status == psutil.CONN_ESTABLISHED
        if to is None or to.endswith(f":{each.raddr.port}")
    ]


def break_connection(pid, descriptor):
    """Raises PermissionError where the system does not lend a child's descriptors."""
    process = os.pidfd_open(pid)
    copy = ctypes.CDLL(None, use_errno=True).syscall(_PIDFD_GETFD, process, descriptor, 0)
    os.close(process)
    if copy < 0:
        error = ctypes.get_errno()
        if error == errno.EBADF:  # It has just been closed.
            return
        raise PermissionError(error, f"pidfd_getfd: {os.strerror(error)}")
    # By now the descriptor may be something else's.
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, copy)
        connection = socket.socket(fileno=copy)
        stack.callback(connection.detach)
        if connection.family in (socket.AF_INET, socket.AF_INET6) and connection.getpeername():
            connection.shutdown(socket.SHUT_RDWR)

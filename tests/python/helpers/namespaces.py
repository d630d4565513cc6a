"""Network namespaces that stand for nodes on one switch. None has a name or a route outside."""

import contextlib
import ctypes
import ipaddress
import itertools
import os
import subprocess
from pathlib import Path

# Leads to one node at a time, as a load balancer's address does.
SERVICE_ADDRESS = "10.2.0.1"

_NODES = ipaddress.ip_network("10.1.0.0/16")
_CLONE_NEWNET = 0x40000000
_ESTABLISHED = "01"
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _open_own():
    return open("/proc/thread-self/ns/net", "rb")


@contextlib.contextmanager
def _returning():
    with _open_own() as home:
        try:
            yield
        finally:
            _check(_libc.setns(home.fileno(), _CLONE_NEWNET))


def enter(path):
    """Moves this thread, and so the threads and processes that it starts from now on."""
    with open(path, "rb") as namespace:
        _check(_libc.setns(namespace.fileno(), _CLONE_NEWNET))


class Namespace:
    def __init__(self):
        with _returning():
            _check(_libc.unshare(_CLONE_NEWNET))
            self._file = _open_own()
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"

    @contextlib.contextmanager
    def entered(self):
        with _returning():
            enter(self.path)
            yield

    def ip(self, *commands):
        with self.entered():
            subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def close(self):
        self._file.close()


class Switch(Namespace):
    """Processes in its own namespace reach every node that is connected."""

    def __init__(self):
        super().__init__()
        self.numbers = itertools.count(2)
        self.ip(
            "link set dev lo up",
            # Otherwise it would take a node's hardware address, and change with the nodes.
            "link add name switch address 02:00:00:00:00:01 type bridge",
            f"address add {_NODES[1]}/{_NODES.prefixlen} dev switch",
            "link set dev switch up",
            "link add name void type bridge",  # It stays down, so it drops what it is given.
        )
        with self.entered():
            settings = Path("/proc/sys/net/ipv4")
            (settings / "ip_forward").write_text("1")
            # A node that was redirected would not follow the service address when it moves.
            for device in ("all", "switch"):
                (settings / "conf" / device / "send_redirects").write_text("0")


class Node(Namespace):
    """It has a name and an address that no other node of the switch has had."""

    def __init__(self, switch):
        super().__init__()
        number = next(switch.numbers)
        self._switch = switch
        self.name, self.address = f"node{number}", str(_NODES[number])
        self.ip(
            "link set dev lo up",
            f"link add name eth0 type veth peer name {self.name} netns {switch.path}",
            f"address add {self.address}/{_NODES.prefixlen} dev eth0",
            "link set dev eth0 up",
            f"route add default via {_NODES[1]}",
        )
        self.connect()

    def take_service_address(self):
        self.ip(f"address add {SERVICE_ADDRESS}/32 dev lo")
        self._switch.ip(f"route replace {SERVICE_ADDRESS}/32 via {self.address}")

    def give_up_service_address(self):
        self.ip(f"address flush dev lo to {SERVICE_ADDRESS}/32")

    def connect(self):
        self._switch.ip(f"link set dev {self.name} master switch up")

    def cut_off(self):
        """Its packets are dropped both ways, and no sender is told."""
        self._switch.ip(f"link set dev {self.name} master void")

    def close(self):
        self._switch.ip(f"link delete dev {self.name}")
        super().close()


def why_unavailable():
    """Returns None if nodes can be made here."""
    try:
        with contextlib.closing(Switch()) as switch:
            Node(switch).close()
    except (OSError, subprocess.CalledProcessError) as error:
        return f"cannot make network namespaces, which takes root, iproute2 and bridges: {error}"
    return None


def connections_of(pid):
    """The descriptors of a process's TCP connections. psutil sees only its own namespace's."""
    process = Path(f"/proc/{pid}")
    tables = [table.read_text() for table in (process / "net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()]
    sockets = {f"socket:[{row[9]}]" for row in rows if row[3] == _ESTABLISHED}
    descriptors = []
    for link in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link) in sockets:
                descriptors.append(int(link.name))
    return descriptors

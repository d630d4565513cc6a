"""Network namespaces that stand for hosts, joined by a switch with delay and limited bandwidth.

They have no names and no route to the outside. The switch is a thread that forwards between TUN
devices, since many virtual machines' kernels lack netem. It needs root.
"""

import ctypes
import fcntl
import heapq
import itertools
import os
import select
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import BinaryIO, NamedTuple

INTERFACE = "link0"

_CLONE_NEWNET = 0x40000000
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
# Bare IP packets behind a virtio header. With it TCP hands over 64 KiB at a time, unsummed, as it
# does to a network card.
_TUN_FLAGS = 0x0001 | 0x1000 | 0x4000
_OFFLOADS = 0x01 | 0x02
_HEADER_BYTES = 10
_libc = ctypes.CDLL(None, use_errno=True)


class Link(NamedTuple):
    """Between each host and the switch, in each direction."""

    gbps: float
    round_trip_ms: float  # From one host to another and back.

    def __str__(self) -> str:
        return f"{self.gbps:g} Gbit/s, {self.round_trip_ms:g} ms"


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _own_namespace() -> BinaryIO:
    return open("/proc/thread-self/ns/net", "rb")


@contextmanager
def _returning() -> Iterator[None]:
    with _own_namespace() as home:
        try:
            yield
        finally:
            _check(_libc.setns(home.fileno(), _CLONE_NEWNET))


class Host:
    def __init__(self, number: int, stack: ExitStack) -> None:
        self.address = f"10.0.0.{number}"
        with _returning():
            _check(_libc.unshare(_CLONE_NEWNET))
            self._namespace = stack.enter_context(_own_namespace())
            self.port = os.open("/dev/net/tun", os.O_RDWR)
            stack.callback(os.close, self.port)
            fcntl.ioctl(
                self.port, _TUNSETIFF, struct.pack("16sH22x", INTERFACE.encode(), _TUN_FLAGS)
            )
            fcntl.ioctl(self.port, _TUNSETOFFLOAD, _OFFLOADS)
            commands = (
                "link set dev lo up\n"
                f"address add {self.address}/24 dev {INTERFACE}\n"
                f"link set dev {INTERFACE} mtu 9000 txqueuelen 10000 up\n"
            )
            subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Processes that this thread starts meanwhile run on the host."""
        with _returning():
            _check(_libc.setns(self._namespace.fileno(), _CLONE_NEWNET))
            yield


class _Switch:
    """A packet waits its turn on the sender's link, then on the receiver's. None is dropped."""

    def __init__(self, ports: dict[int, int], link: Link) -> None:
        self._ports = ports  # By host number.
        self._link = link
        self._sending_until = dict.fromkeys(ports.values(), 0.0)
        self._receiving_until = dict.fromkeys(ports.values(), 0.0)
        self._serials = itertools.count()
        self._events: list[tuple[float, int, Callable[[], object]]] = []

    def run_until(self, done: threading.Event) -> None:
        while not done.is_set():
            while self._events and self._events[0][0] <= time.monotonic():
                heapq.heappop(self._events)[-1]()
            patience = self._events[0][0] - time.monotonic() if self._events else 0.1
            for port in select.select(self._ports.values(), [], [], max(0, patience))[0]:
                self._send(port, os.read(port, 1 << 17))

    def _at(self, moment: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._events, (moment, next(self._serials), action))

    def _send(self, source: int, packet: bytes) -> None:
        is_ipv4 = packet[_HEADER_BYTES] >> 4 == 4
        target = self._ports.get(packet[_HEADER_BYTES + 19])  # The destination's last byte.
        if not is_ipv4 or target is None:
            return
        seconds = 8e-9 * len(packet) / self._link.gbps
        start = max(time.monotonic(), self._sending_until[source])
        self._sending_until[source] = start + seconds

        def forward() -> None:
            end = self._receiving_until[target] = (
                max(start, self._receiving_until[target]) + seconds
            )
            self._at(end + self._link.round_trip_ms / 2000, lambda: os.write(target, packet))

        self._at(start, forward)


@contextmanager
def network(count: int, link: Link) -> Iterator[list[Host]]:
    with ExitStack() as stack:
        hosts = {number: Host(number, stack) for number in range(1, count + 1)}
        switch = _Switch({number: host.port for number, host in hosts.items()}, link)
        done = threading.Event()
        thread = threading.Thread(target=switch.run_until, args=(done,))
        thread.start()
        stack.callback(thread.join)
        stack.callback(done.set)
        yield list(hosts.values())


def why_unavailable() -> str | None:
    try:
        with ExitStack() as stack:
            Host(1, stack)
    except OSError as error:
        return f"{error}. It needs root, iproute2 and /dev/net/tun"
    return None

"""Finds the node that hosts the rendezvous, and the addresses at which nodes see each other."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import time
from collections.abc import Iterable, Iterator

from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint
from torch.distributed.launcher.api import LaunchConfig

_C10D_PORT = 29400
_PROBE_SECONDS = 2
# This is less than the 30 s for which c10d waits for more nodes, so that the replacement of an
# elastic run's first node does not begin without the others.
_SILENCE_SECONDS = 20


def endpoint(config: LaunchConfig) -> tuple[str, int] | None:
    """Where the rendezvous store is, if one of the launchers hosts it."""
    is_tcp = config.rdzv_configs.get("store_type", "tcp").strip().lower() == "tcp"
    if config.rdzv_backend == "static" or (config.rdzv_backend == "c10d" and is_tcp):
        return parse_rendezvous_endpoint(config.rdzv_endpoint, _C10D_PORT)
    return None


def listens_on(port: int) -> bool:
    """Whether this process listens there. c10d does not say which launcher hosts its store."""
    return any(
        each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) and each.getsockname()[1] == port
        for each in _own_sockets()
    )


def limit_silence(port: int) -> None:
    """Makes this process's connections to that port fail soon after their host has vanished.

    torch's store has no setting for this, and would wait for a quarter of an hour.
    """
    for each in _own_sockets():
        with contextlib.suppress(OSError):
            if each.getpeername()[1] == port:
                each.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_SECONDS)
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_SECONDS)
                each.setsockopt(
                    socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENCE_SECONDS * 1000
                )


def _own_sockets() -> Iterator[socket.socket]:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(descriptor)) as each:
                if each.family in (socket.AF_INET, socket.AF_INET6):
                    yield each


def wait_for_listener(address: tuple[str, int], deadline: float) -> bool:
    """Unlike the store's own wait, this one lets signals through."""
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(address, _PROBE_SECONDS):
            return True
        time.sleep(0.5)
    return False


def own_address_towards(host: str) -> str:
    """Returns this machine's address on its route to `host`. No packet is sent."""
    address = resolve(host.strip("[]"))
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, _C10D_PORT))
        return str(probe.getsockname()[0])


def resolve(host: str) -> str:
    """Returns the host's IP address, and prefers IPv4."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def most_public(addresses: Iterable[str]) -> str:
    """A host often resolves its own name to loopback, so what the others resolve counts more."""
    parsed = [ipaddress.ip_address(address) for address in addresses]
    best = min(parsed, key=lambda address: (address.is_unspecified, address.is_loopback))
    return "127.0.0.1" if best.is_unspecified else str(best)


def is_loopback(host: str) -> bool:
    """A name does not count, since other nodes may resolve it otherwise."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False

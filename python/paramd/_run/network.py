"""Finds the node that hosts the rendezvous, and the address at which the others see it."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterable

from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint
from torch.distributed.launcher.api import LaunchConfig

_C10D_PORT = 29400


def endpoint(config: LaunchConfig) -> tuple[str, int] | None:
    """Where the rendezvous store is, if one of the launchers hosts it."""
    is_tcp = config.rdzv_configs.get("store_type", "tcp").strip().lower() == "tcp"
    if config.rdzv_backend == "static" or (config.rdzv_backend == "c10d" and is_tcp):
        return parse_rendezvous_endpoint(config.rdzv_endpoint, _C10D_PORT)
    return None


def listens_on(port: int) -> bool:
    """Whether this process listens there. c10d does not say which launcher hosts its store."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(descriptor)) as each:
                if (
                    each.family in (socket.AF_INET, socket.AF_INET6)
                    and each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                    and each.getsockname()[1] == port
                ):
                    return True
    return False


def resolve(host: str) -> str:
    """Returns the host's IP address, and prefers IPv4."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def most_public(addresses: Iterable[str]) -> str:
    """A host often resolves its own name to loopback, so what the others resolve counts more."""
    parsed = [ipaddress.ip_address(address) for address in addresses]
    best = min(parsed, key=lambda address: (address.is_unspecified, address.is_loopback))
    return "127.0.0.1" if best.is_unspecified else str(best)

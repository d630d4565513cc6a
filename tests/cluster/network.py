"""The node's network namespace, and one for each pod. None has a name or a route to the outside."""

import contextlib
import ctypes
import ipaddress
import itertools
import os

import pytest

from .tools import run, tool, unavailable

PODS = ipaddress.ip_network("10.244.0.0/16")
SERVICES = ipaddress.ip_network("10.96.0.0/16")
NODE_ADDRESS = str(PODS[1])

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)
_pod_numbers = itertools.count(2)


def _check(result):
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _open_namespace():
    return open("/proc/thread-self/ns/net", "rb")


@contextlib.contextmanager
def _in_new_namespace():
    """For this thread, and for the threads and processes that it starts meanwhile."""
    with _open_namespace() as previous:
        _check(_libc.unshare(_CLONE_NEWNET))
        try:
            yield
        finally:
            _check(_libc.setns(previous.fileno(), _CLONE_NEWNET))


def _ip(*commands):
    run("ip", "-batch", "-", input="\n".join(commands))


@contextlib.contextmanager
def node_network():
    """Moves the tests onto the node."""
    tool("ip")
    if os.geteuid() != 0:
        unavailable("network namespaces need root")
    if len(os.listdir("/proc/self/task")) > 1:
        pytest.fail("run tests/cluster by itself: older threads would stay on the host's network")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_in_new_namespace())
        except PermissionError:
            unavailable("network namespaces are forbidden here")
        _ip(
            "link set lo up",
            # Otherwise it would take a pod's hardware address, and change with the pods.
            "link add name pods address 02:00:00:00:00:01 type bridge",
            f"address add {NODE_ADDRESS}/{PODS.prefixlen} dev pods",
            "link set dev pods up",
            f"route add local {SERVICES} dev lo",
        )
        yield


@contextlib.contextmanager
def pod_network():
    """Yields an address that no pod has had, and the path of its namespace."""
    number = next(_pod_numbers)
    address, link = str(PODS[number]), f"pod{number}"
    with _open_namespace() as node, _in_new_namespace():
        namespace = _open_namespace()
        _ip(
            "link set lo up",
            f"link add name eth0 type veth peer name {link} netns {_path_of(node)}",
            f"address add {address}/{PODS.prefixlen} dev eth0",
            "link set dev eth0 up",
            f"route add default via {NODE_ADDRESS}",
        )
    with namespace:
        _ip(f"link set dev {link} master pods up")
        try:
            yield address, _path_of(namespace)
        finally:
            _ip(f"link delete dev {link}")


def unplug(network):
    """Drops all of a pod's packets from now on, so its peers see no connection close."""
    run("nsenter", f"--net={network}", tool("ip"), "link", "set", "dev", "eth0", "down")


def _path_of(file):
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"

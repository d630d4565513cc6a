"""Hosts for paramd-run. Each has its own network, and its own disk at one and the same path."""

import contextlib
import json
import os
import shutil

import psutil

from launching import PARAMD_RUN
from namespaces import Node, Switch
from paramd._cluster import ask
from run_support import launchers
from support import DEADLINE

_MOUNT = 'mount --bind "$0" "$1" && cd "$1" && shift && exec "$@"'


class Host:
    def __init__(self, hosts, address):
        self.node = Node(hosts.switch)
        self.address = address or self.node.address
        if address:
            self.node.ip("address flush dev eth0", f"address add {address}/16 dev eth0")
            self.node.ip(f"link set dev eth0 address {_hardware_address(address)}")
        self.disk = hosts.folder / self.node.name
        self.disk.mkdir()
        self._hosts = hosts

    def run(self, *words, **environment):
        self.launcher = self.start(PARAMD_RUN, *words, **environment)
        return self.launcher

    def start(self, *words, **environment):
        """Starts any program. The variable REPORTS names a folder that all hosts see."""
        hosts = self._hosts
        command = ["--mount", "sh", "-c", _MOUNT, self.disk, hosts.work, *words]
        environment |= {"GLOO_SOCKET_IFNAME": "eth0", "REPORTS": str(hosts.folder)}
        # On a slow machine, a timed snapshot would change what the job survives.
        environment["PARAMD_SNAPSHOT_EVERY_SECONDS"] = "0"
        with self.node.entered():
            return hosts.launch(*command, program="unshare", **environment)

    def status(self):
        """Returns None if the cluster does not answer."""
        address = self.launcher.messages[0].split(" at ")[1].split(",")[0]
        (credentials,) = self.disk.glob("*/credentials-*")
        with self.node.entered():
            result = ask(address, DEADLINE, "--credentials", str(credentials), "status")
        return json.loads(result.stdout) if result.returncode == 0 else None

    def vanish(self):
        """It is lost with its memory and its disk, and closes no connection."""
        self.node.cut_off()
        self.kill()
        shutil.rmtree(self.disk)

    def kill(self):
        processes = self._processes()
        for signal in ("suspend", "kill"):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    getattr(process, signal)()

    def _processes(self):
        """Those in its network namespace, which has only what this host has started."""
        own = _namespace_of(self.node.path)
        return [
            each
            for each in psutil.process_iter()
            if _namespace_of(f"/proc/{each.pid}/ns/net") == own
        ]

    @property
    def is_idle(self):
        return not self._processes()


class Hosts(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.work = folder, folder / "work"
        self.work.mkdir()
        self.switch = self.enter_context(contextlib.closing(Switch()))
        self.launch = self.enter_context(launchers(folder))

    def add(self, address=None):
        """A host with a given address also has the same hardware address as its predecessor."""
        host = Host(self, address)
        self.callback(host.node.close)
        self.callback(host.kill)
        return host


def _hardware_address(address):
    return "02:00:" + ":".join(f"{int(number):02x}" for number in address.split("."))


def _namespace_of(path):
    try:
        return os.stat(path).st_ino
    except OSError:
        return None

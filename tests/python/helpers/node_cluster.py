"""Daemons on nodes that are network namespaces. Only the test restarts or replaces one."""

import contextlib
import json
import shutil
import subprocess
from pathlib import Path

import psutil

from daemons import PARAMD
from faults import lose_memory
from namespaces import SERVICE_ADDRESS, Node, Switch
from paramctl import PARAMCTL
from support import DEADLINE

# The shards of each node. Those past the cluster's size are spares.
LAYOUT = [[0], [1], [2, 3]]
FIRST_PORT = 7070
ADDRESS = f"{SERVICE_ADDRESS}:{FIRST_PORT}"


def keepers_under(folder):
    """They are known by their data directories, since one may be a dead daemon's child."""
    keepers = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.name() != "shard-keeper":
                continue
            flags = dict(word.split("=", 1) for word in process.cmdline() if "=" in word)
            if Path(flags.get("--data-dir", "")).is_relative_to(folder):
                keepers.append(process)
    return keepers


class Shard:
    """A data directory on a node, and the daemon that was last started with it."""

    def __init__(self, index, node, folder, arguments):
        self.index, self.node = index, node
        self.data_dir = folder / f"shard-{index}-{node.name}"
        self._log = self.data_dir.with_suffix(".log")
        port = FIRST_PORT + index
        self.address = f"{node.address}:{port}"
        self._command = [
            PARAMD,
            f"--shard-index={index}",
            f"--node={node.name}",
            f"--listen=0.0.0.0:{port}",
            f"--advertise={self.address}",
            f"--data-dir={self.data_dir}",
            *([f"--coordinator={ADDRESS}"] if index > 0 else []),
            *arguments,
        ]
        self.start()

    @property
    def pid(self):
        return self.process.pid

    def start(self):
        with self._log.open("a") as log, self.node.entered():
            self.process = subprocess.Popen(
                self._command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=log
            )

    def wait(self):
        """Returns the daemon's exit status."""
        status = self.process.wait(DEADLINE)
        self.process.stdin.close()
        return status

    def kill(self):
        self.process.kill()
        self.wait()

    def keepers(self):
        return keepers_under(self.data_dir)

    def lose_memory(self):
        """Kills it, and leaves its successor only the disk."""
        lose_memory(self.pid, self.data_dir)
        self.wait()

    def destroy(self):
        """Takes its memory and its disk too. A keeper exits once its socket has gone."""
        self.kill()
        shutil.rmtree(self.data_dir, ignore_errors=True)

    def log(self):
        return self._log.read_text()

    def describe(self):
        lines = [f"{self._log}, exit status {self.process.poll()}:", *self.log().splitlines()[-5:]]
        return "\n".join(lines)


class NodeCluster:
    """Clients run in the namespace of `switch`, and find shard 0 at ADDRESS wherever it is."""

    def __init__(self, folder, daemon_args):
        self._folder = folder
        self._arguments = [f"--snapshot-dir={folder / 'snapshots'}", f"--shards={len(LAYOUT)}"]
        self._arguments += [f"--shm-socket-dir={folder}"]
        self._arguments += ["--insecure", "--exit-with-stdin", *daemon_args]
        self.switch = Switch()
        self.shards = [None] * sum(map(len, LAYOUT))
        self._residents = {}  # By node. A node that was replaced stays until it is removed.

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.push(self)
            for indices in LAYOUT:
                self._add_node(indices)
            stack.pop_all()
        return self

    def __exit__(self, *exception):
        for node in list(self._residents):
            self.remove(node)
        self.switch.close()

    def shards_on(self, node):
        return self._residents[node]

    def replace(self, old_shards):
        """Starts daemons with their indices and empty data directories, on a new node."""
        self._add_node([shard.index for shard in old_shards])

    def take_back(self, node):
        """Its daemons, which had been replaced, count as the cluster's again."""
        for shard in self._residents[node]:
            self.shards[shard.index] = shard

    def remove(self, node):
        for shard in self._residents.pop(node):
            shard.destroy()
        node.close()

    def check_running(self):
        for shard in self.shards:
            if shard.node in self._residents:
                assert shard.process.poll() is None, f"a daemon has ended; {shard.describe()}"

    def count_rollbacks(self):
        logs = self._folder.glob("shard-0-*.log")
        return sum(log.read_text().count("rolled back") for log in logs)

    def start_paramctl(self, *words, timeout=DEADLINE):
        command = [PARAMCTL, f"--address={ADDRESS}", f"--timeout={timeout}", "--json"]
        with self.switch.entered():
            return subprocess.Popen(
                [*command, *map(str, words)],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )

    def paramctl(self, *words):
        command = self.start_paramctl(*words)
        output, complaint = command.communicate()
        assert command.returncode == 0, f"paramctl {words}: {complaint}"
        return json.loads(output)

    def status(self):
        """Returns None if shard 0 does not answer."""
        command = self.start_paramctl("status", timeout=1)
        output, _ = command.communicate()
        return json.loads(output) if command.returncode == 0 else None

    def _add_node(self, indices):
        node = Node(self.switch)
        self._residents[node] = []
        if 0 in indices:
            node.take_service_address()
        for index in indices:
            self.shards[index] = Shard(index, node, self._folder, self._arguments)
            self._residents[node].append(self.shards[index])

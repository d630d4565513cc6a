"""One run's name and cluster, from the nodes' first agreement to the farewell message."""

from __future__ import annotations

import contextlib
import os
import socket
from typing import NamedTuple

from paramd._frameworks.names import is_reading_name, new_run_name
from paramd._native import Error, delete_job
from paramd._run import network, progress
from paramd._run.attempt import Attempt
from paramd._run.messages import RunError, say
from paramd._run.options import Options
from paramd._run.progress import Progress
from paramd._run.shards import Shards


class _Node(NamedTuple):
    given_name: str | None
    has_given_address: bool
    has_agreed: bool
    hosts_rendezvous: bool
    rendezvous_ip: str | None  # As this node resolves it.


class Run:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._name = ""
        self._address = ""
        self._shards: Shards | None = None
        self._at_start: Progress | None = None
        self._is_open = False  # The run's own shards want no credentials.
        self.hosts_rendezvous = False
        # Rank 0 saves the checkpoints, and can copy snapshots into them only beside the shards.
        self._has_had_rank_0_elsewhere = False

    @property
    def has_shards(self) -> bool:
        return self._shards is not None

    def agree(self, attempt: Attempt) -> None:
        """Gives every node the same name and cluster, which last through all later attempts."""
        nodes = [_Node(*node) for node in attempt.gather("node", self._describe_node())]
        _check_alike(nodes)
        leader = min(
            range(len(nodes)),
            key=lambda index: (not nodes[index].has_agreed, not nodes[index].hosts_rendezvous),
        )
        name, address, is_open = attempt.broadcast("run", leader, lambda: self._propose(nodes))
        if self._options.job_name not in (None, name):
            raise RunError(f"--job-name is {self._options.job_name!r}, but the run is {name!r}")
        self._is_open = is_open
        self._has_had_rank_0_elsewhere |= attempt.node != 0
        is_first = not self._name
        # Nodes may know a given cluster by different addresses.
        self._name, self._address = name, self._options.address or address
        if is_first:
            where = self._shards.description if self._shards else f"the cluster at {self._address}"
            say(f"running {name!r} on {where}")

    def prepare_workers(self) -> Progress:
        """Sets the variables that workers inherit, and returns where they start from."""
        os.environ.update(PARAMD_ADDRESS=self._address, PARAMD_JOB_NAME=self._name)
        os.environ["PARAMD_RUN_PID"] = str(os.getpid())
        # Gradients are allocated anew at each step, and in small pages that is a tenth of its time.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        if self._is_open:
            os.environ.pop("PARAMD_CREDENTIALS", None)
        if self._shards is not None:
            self._shards.cluster.wait_until_ready()
            os.environ["PARAMD_SNAPSHOT_DIR"] = str(self._shards.cluster.snapshot_dir)
        elif self._options.address is None:
            os.environ.pop("PARAMD_SNAPSHOT_DIR", None)
        now = progress.wait_for_answer(self._address)
        if self._at_start is None:
            self._at_start = now
            if self._shards is not None and self._options.job_name is None and now.steps:
                earlier = ", ".join(map(repr, now.steps))
                say(f"this is a new run; --job-name would continue one in --data-dir: {earlier}")
        return now

    def progress(self) -> Progress | None:
        return progress.read(self._address)

    def end(self, *, succeeded: bool) -> bool:
        """Call it when the workers are gone. False if jobs that should be kept were not saved."""
        if self._shards is None:
            self._delete_read_only_jobs()
            if not succeeded and self._options.address is not None and self._has_steps():
                self._say_how_to_go_on("the cluster keeps the committed steps")
            return True
        is_needed = (not succeeded or self._has_had_rank_0_elsewhere) and self._has_steps()
        if is_needed:
            say("saving the jobs")
        is_saved = self._shards.stop(is_needed=is_needed)
        if is_needed and succeeded:
            say(f"to resume from this run's checkpoints, pass --data-dir {self._shards.data_dir}")
        elif is_needed:
            what = "committed steps" if is_saved else "last snapshots"
            self._say_how_to_go_on(f"the {what} are in {self._shards.data_dir}")
        return is_saved

    def _delete_read_only_jobs(self) -> None:
        """Reference models would otherwise pile up in a cluster that outlives its runs."""
        now = self.progress() if self._options.address and self._at_start is not None else None
        for job in now.steps if now is not None and now.ready else ():
            if is_reading_name(job, self._name):
                with contextlib.suppress(Error):  # Another node still uses it, or has deleted it.
                    delete_job(self._address, job)

    def _has_steps(self) -> bool:
        """In doubt it does."""
        if self._at_start is None:
            return False
        now = self.progress()
        if now is None or not now.ready:
            return True
        if self._shards is not None:
            return any(now.steps.values())
        return now.has_steps_beyond(self._at_start) or any(
            step > 0 for job, step in now.steps.items() if job.startswith(self._name)
        )

    def _say_how_to_go_on(self, state: str) -> None:
        command = self._options.command_to_go_on(
            self._name, self._shards.data_dir if self._shards else None
        )
        others = ", and the other nodes as before" if self._options.config.max_nodes > 1 else ""
        say(f"{state}. To go on, run this{others}:\n  {command}")

    def _describe_node(self) -> _Node:
        options, ip = self._options, None
        if options.config.max_nodes > 1 and (endpoint := network.endpoint(options.config)):
            ip = network.resolve(endpoint[0])
            self.hosts_rendezvous = network.listens_on(endpoint[1])
        return _Node(
            options.job_name, bool(options.address), bool(self._name), self.hosts_rendezvous, ip
        )

    def _propose(self, nodes: list[_Node]) -> tuple[str, str, bool]:
        if self._name:
            return self._name, self._address, self._is_open
        names = [node.given_name for node in nodes if node.given_name]
        name = names[0] if names else new_run_name()
        if self._options.address is not None:
            return name, self._options.address, False
        self._shards = Shards(self._options, self._host(nodes))
        return name, self._shards.address, not self._shards.credentials

    def _host(self, nodes: list[_Node]) -> str:
        config = self._options.config
        if config.max_nodes == 1:
            return "127.0.0.1"
        if config.local_addr:
            return config.local_addr
        if self.hosts_rendezvous:
            return network.most_public(node.rendezvous_ip for node in nodes if node.rendezvous_ip)
        return socket.getfqdn()


def _check_alike(nodes: list[_Node]) -> None:
    if len(names := {node.given_name for node in nodes if node.given_name}) > 1:
        raise RunError(f"the nodes differ in --job-name: {', '.join(map(repr, sorted(names)))}")
    given = [node.has_given_address for node in nodes]
    if any(given) and not all(given):
        raise RunError(
            f"node {given.index(True)} has --address or PARAMD_ADDRESS, but node "
            f"{given.index(False)} has neither; give the address to all nodes or to none"
        )

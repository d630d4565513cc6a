"""One run's name and cluster, from the nodes' first agreement to the workers' end."""

from __future__ import annotations

import os
import re
import socket
from pathlib import Path
from typing import NamedTuple

from paramd._frameworks.names import new_run_name
from paramd._io import notes
from paramd._io.notes import Inbox
from paramd._run import network, progress
from paramd._run.ending import Ending
from paramd._run.launch import Launch
from paramd._run.messages import RunError, say
from paramd._run.options import Options
from paramd._run.progress import Progress
from paramd._run.shards import CLIENT_FILES, Shards
from paramd._run.verdict import Fault


class _Node(NamedTuple):
    given_name: str | None
    has_given_address: bool
    has_agreed: bool
    hosts_rendezvous: bool
    rendezvous_ip: str | None  # The rendezvous host's address, as this node resolves it.


class _Agreement(NamedTuple):
    name: str
    address: str
    is_open: bool  # The run's own shards want no credentials.
    credential_files: dict[str, str] | None  # It is None unless the run has made credentials.


class Run:
    def __init__(self, options: Options, private_folder: Path) -> None:
        self._options = options
        self._name = ""
        self._address = ""
        self._shards: Shards | None = None
        self._at_start: Progress | None = None
        self._agreement: _Agreement | None = None
        self._credentials = private_folder / "credentials"
        self._inbox = Inbox(private_folder / "notes")
        self._unfinished: dict[str, int] = {}  # What a restarted script must attach again.
        self._before: Progress | None = None  # The cluster's state when this launch began.
        self._has_told_of_ddp = False
        self.hosts_rendezvous = False
        self.can_go_on = True  # Whether the same command would resume the run.

    @property
    def has_shards(self) -> bool:
        return self._shards is not None

    def agree(self, launch: Launch) -> None:
        """Gives every node the same name and cluster, which last through all later launches."""
        nodes = [_Node(*node) for node in launch.gather("node", self._describe_node())]
        _check_alike(nodes)
        leader = min(
            range(len(nodes)),
            key=lambda index: (not nodes[index].has_agreed, not nodes[index].hosts_rendezvous),
        )
        agreement = _Agreement(*launch.broadcast("run", leader, lambda: self._propose(nodes)))
        launch.forget("run", leader)  # Anyone can read the store, and this holds the token.
        name, address = agreement.name, agreement.address
        if self._options.job_name not in (None, name):
            raise RunError(f"--job-name is {self._options.job_name!r}, but the run is {name!r}")
        self._agreement = agreement
        is_first = not self._name
        # Nodes may know a given cluster by different addresses.
        self._name, self._address = name, self._options.address or address
        if is_first:
            if agreement.credential_files is not None:
                self._write_credentials(agreement.credential_files)
            where = self._shards.description if self._shards else f"the cluster at {self._address}"
            say(f"running {name!r} on {where}")

    def prepare_workers(self) -> Progress:
        """Sets the variables that workers inherit, and returns where they start from."""
        os.environ.update(PARAMD_ADDRESS=self._address, PARAMD_JOB_NAME=self._name)
        os.environ["PARAMD_RUN_PID"] = str(os.getpid())
        os.environ[notes.VARIABLE] = str(self._inbox.path)
        # Gradients are allocated anew at each step, and in small pages that is a tenth of its time.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        assert self._agreement is not None
        if self._agreement.credential_files is not None:
            os.environ["PARAMD_CREDENTIALS"] = str(self._credentials)
        elif self._agreement.is_open:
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
        self._inbox.begin_launch()
        self._before = now
        self._unfinished = {
            job: step
            for job, step in now.steps.items()
            if step and job in self._inbox.ever_attached and (job, step) not in self._inbox.saved
            if not self._is_managed(job)
        }
        return now

    def follow_workers(self) -> list[Fault]:
        """Reads the workers' notes. A restarted script that begins a new job is at fault."""
        inbox = self._inbox
        inbox.read()
        if inbox.uses_ddp and not self._has_told_of_ddp:
            self._has_told_of_ddp = True
            say(
                "the script wraps a model in DistributedDataParallel, so that model trains without "
                "paramd; to use paramd, call paramd.attach(model, optimizer, name=...) instead"
            )
        assert self._before is not None
        if not self._unfinished or self._unfinished.keys() & inbox.attached.keys():
            return []
        for job, step in inbox.attached.items():
            if step == 0 and job not in self._before.steps and not self._is_managed(job):
                earlier, reached = max(self._unfinished.items(), key=lambda item: item[1])
                inbox.obstacle = (
                    f"it left job {earlier!r} at step {reached}. Give attach that name and "
                    "resume=True; $PARAMD_JOB_NAME is a name that lasts through restarts"
                )
                return [Fault(f"the script began again, in the new job {job!r}", 1, False)]
        return []

    def _is_managed(self, job: str) -> bool:
        """Whether an adapter has named the job, and therefore resumes it by itself."""
        return re.match(rf"{re.escape(self._name)}-[0-9a-f]{{8}}(-|$)", job) is not None

    def share_saves(self, launch: Launch) -> None:
        """The node that saves the model need not be the one with the shards."""
        for saves in launch.gather("saves", list(self._inbox.saved)):
            self._inbox.saved.update(map(tuple, saves))
        for snapshots in launch.gather("snapshots", list(self._inbox.own_snapshots)):
            self._inbox.own_snapshots.update(map(tuple, snapshots))

    def obstacle(self) -> str | None:
        """Why a restart would not go on where this node's workers are, if it would not."""
        if self._inbox.uses_ddp and not self._options.has_given_restarts:
            return (
                "the shards do not hold its model. If the script loads its own checkpoints, "
                "pass --max-restarts"
            )
        return self._inbox.obstacle

    def uses(self, job: str) -> bool:
        """Whether this node's workers have attached the job in this launch."""
        return job in self._inbox.attached

    def progress(self, seconds: float = progress.ANSWER_SECONDS) -> Progress | None:
        return progress.read(self._address, seconds)

    def end(self, *, succeeded: bool) -> bool:
        """Call it when the workers are gone. Returns False if needed jobs were not saved."""
        if self._at_start is None:
            return self._shards is None or self._shards.stop(is_needed=False)
        self._inbox.read()
        return Ending(
            options=self._options,
            name=self._name,
            address=self._address,
            shards=self._shards,
            inbox=self._inbox,
            at_start=self._at_start,
            now=self.progress() if self._shards or self._options.address else None,
            can_go_on=self.can_go_on,
        ).finish(succeeded=succeeded)

    def _write_credentials(self, files: dict[str, str]) -> None:
        self._credentials.mkdir(mode=0o700)
        for name in CLIENT_FILES:
            (self._credentials / name).touch(mode=0o600)
            (self._credentials / name).write_text(files[name])

    def _describe_node(self) -> _Node:
        options, ip = self._options, None
        if options.config.max_nodes > 1 and (endpoint := network.endpoint(options.config)):
            ip = network.resolve(endpoint[0])
            self.hosts_rendezvous = network.listens_on(endpoint[1])
        return _Node(
            options.job_name, bool(options.address), bool(self._name), self.hosts_rendezvous, ip
        )

    def _propose(self, nodes: list[_Node]) -> _Agreement:
        if self._agreement is not None:
            return self._agreement
        names = [node.given_name for node in nodes if node.given_name]
        name = names[0] if names else new_run_name()
        if self._options.address is not None:
            return _Agreement(name, self._options.address, False, None)
        self._shards = shards = Shards(self._options, self._host(nodes))
        files = shards.client_files()
        return _Agreement(name, shards.address, not shards.credentials, files)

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

"""One run's name and cluster, from the nodes' first agreement to the workers' end."""

from __future__ import annotations

import os
import re
import secrets
from pathlib import Path
from typing import NamedTuple

from paramd._cluster import Listing
from paramd._frameworks.names import new_run_name
from paramd._io import notes
from paramd._io.notes import Inbox
from paramd._run import network, progress
from paramd._run.assembly import Assembly, Terms
from paramd._run.credentials import Security
from paramd._run.ending import Ending
from paramd._run.launch import Launch
from paramd._run.messages import RunError, say
from paramd._run.options import Options
from paramd._run.progress import Progress
from paramd._run.verdict import Fault


class _Node(NamedTuple):
    given_name: str | None
    has_given_address: bool
    has_agreed: bool
    hosts_rendezvous: bool


class Run:
    def __init__(self, options: Options, private_folder: Path) -> None:
        self._options = options
        self._name = ""
        self._address = ""
        self._assembly = None if options.address else Assembly(options, private_folder)
        self._listing = Listing()
        self._at_start: Progress | None = None
        self._latest: Progress | None = None  # The last state in which the cluster was ready.
        self._before_replacement: Progress | None = None  # That state, under an earlier shard 0.
        self._had_host = False  # One of the run's launchers has hosted the rendezvous.
        self._inbox = Inbox(private_folder / "notes")
        self._unfinished: dict[str, int] = {}  # What a restarted script must attach again.
        self._before: Progress | None = None  # The cluster's state when this launch began.
        self._has_told_of_ddp = False
        self.hosts_rendezvous = False
        self.can_go_on = True  # Whether the same command would resume the run.
        self.ends_everywhere = True  # Otherwise the other nodes may go on without this one.

    @property
    def is_first(self) -> bool:
        """Whether the other nodes cannot go on without this one, or a replacement for it."""
        return self.hosts_rendezvous or (self._assembly is not None and self._assembly.is_first)

    @property
    def outlasts_its_host(self) -> bool:
        """Whether this node should wait for a new host of the rendezvous, if that is lost."""
        return self._had_host and not self.hosts_rendezvous

    def agree(self, launch: Launch) -> None:
        """Gives every node the same name and cluster, which last through all later launches."""
        nodes = [_Node(*node) for node in launch.gather("node", self._describe_node())]
        host = next((node for node in nodes if node.hosts_rendezvous), None)
        if self.outlasts_its_host and host is None:
            launch.await_closing()  # The host is still saving the jobs.
        try:
            self._agree_among(launch, nodes)
        except RunError as error:
            if not self.outlasts_its_host or host is None or host.has_agreed:
                raise
            # This node holds the job, which a bad replacement must not take with it.
            say(f"the first node's replacement has failed: {error}")
            launch.abandon(str(error))
            launch.await_closing()
        self._had_host = host is not None

    def _agree_among(self, launch: Launch, nodes: list[_Node]) -> None:
        _check_alike(nodes)
        leader = min(
            range(len(nodes)),
            key=lambda index: (not nodes[index].has_agreed, not nodes[index].hosts_rendezvous),
        )
        name, *terms = launch.broadcast("run", leader, lambda: self._propose(nodes))
        launch.forget("run", leader)  # Anyone can read the store, and this holds the token.
        if self._options.job_name not in (None, name):
            raise RunError(f"--job-name is {self._options.job_name!r}, but the run is {name!r}")
        self._inbox.read()
        self.share_notes(launch, "earlier")
        # Nodes may know a given cluster by different addresses.
        address, where = self._options.address, f"the cluster at {self._options.address}"
        if (assembly := self._assembly) is not None:
            assembly.assemble(launch, Terms(*terms), self.hosts_rendezvous)
            address, where = assembly.address, assembly.describe()
        assert address is not None
        if (name, address) != (self._name, self._address):
            say(f"running {name!r} on {where}")
        self._name, self._address = name, address

    def prepare_workers(self) -> Progress:
        """Sets the variables that workers inherit, and returns where they start from."""
        os.environ.update(PARAMD_ADDRESS=self._address, PARAMD_JOB_NAME=self._name)
        os.environ["PARAMD_RUN_PID"] = str(os.getpid())
        os.environ[notes.VARIABLE] = str(self._inbox.path)
        # Gradients are allocated anew at each step, and in small pages that is a tenth of its time.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        assembly = self._assembly
        if assembly is not None:
            assembly.set_variables()
            self._listing.show(self._address, os.environ.get("PARAMD_CREDENTIALS", ""), self._name)
        now = progress.wait_for_answer(self._address)
        if self._at_start is None:
            self._at_start = now
            is_new = assembly is not None and assembly.is_first and not assembly.has_new_first
            if is_new and self._options.job_name is None and now.steps:
                earlier = ", ".join(map(repr, now.steps))
                say(f"this is a new run; --job-name would continue one in --data-dir: {earlier}")
        if assembly is not None:
            self._before_replacement = self._latest if assembly.has_new_first else None
            assembly.has_new_first = False
        if self._before_replacement is not None:
            _announce_rollbacks(self._before_replacement, now)
        self._note(now)
        self._inbox.begin_launch()
        self._before = now
        self._unfinished = {
            job: step
            for job, step in now.steps.items()
            if step and job in self._inbox.ever_attached and (job, step) not in self._inbox.saved
            if not self._is_managed(job)
        }
        return now

    def loss(self) -> str | None:
        """Says which job has gone with the first node, if any. The script would begin it again."""
        before, now = self._before_replacement, self._before
        if before is None or now is None or not now.ready:
            return None
        for job, step in before.steps.items():
            if step and job not in now.steps:
                return (
                    f"job {job!r} was lost with the first node at step {step}, since it had no "
                    "standbys, and its snapshots were on that node"
                )
        return None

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

    def share_notes(self, launch: Launch, key: str) -> None:
        """The node that attaches or saves a model need not be the one that ends up with shard 0."""
        inbox = self._inbox
        own = [list(inbox.ever_attached), list(inbox.saved), list(inbox.own_snapshots)]
        for attached, saved, snapshots in launch.gather(f"notes/{key}", own):
            inbox.ever_attached.update(attached)
            inbox.saved.update(map(tuple, saved))
            inbox.own_snapshots.update(map(tuple, snapshots))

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
        return self._note(progress.read(self._address, seconds))

    def end(self, *, succeeded: bool) -> bool:
        """Call it when the workers are gone. Returns False if needed jobs were not saved."""
        assembly = self._assembly
        shards = assembly.shards if assembly else None
        if assembly is not None and shards is not None and not assembly.is_first:
            return shards.follow(run_is_over=self.ends_everywhere)
        if self._at_start is None:
            return (
                assembly is None or shards is None or shards.stop(is_needed=assembly.has_new_first)
            )
        self._inbox.read()
        return Ending(
            options=self._options,
            name=self._name,
            address=self._address,
            shards=shards,
            inbox=self._inbox,
            at_start=self._at_start,
            now=self.progress() if shards or self._options.address else None,
            can_go_on=self.can_go_on,
        ).finish(succeeded=succeeded)

    def _note(self, now: Progress | None) -> Progress | None:
        if now is not None and now.ready:
            self._latest = now
        return now

    def _describe_node(self) -> _Node:
        options = self._options
        if options.config.max_nodes > 1 and (endpoint := network.endpoint(options.config)):
            self.hosts_rendezvous = network.listens_on(endpoint[1])
            network.limit_silence(endpoint[1])
        return _Node(
            options.job_name, bool(options.address), bool(self._name), self.hosts_rendezvous
        )

    def _propose(self, nodes: list[_Node]) -> list[str]:
        """Returns the run's name, followed by its terms."""
        names = [node.given_name for node in nodes if node.given_name]
        name = self._name or (names[0] if names else new_run_name())
        if self._assembly is None:
            return [name]
        new = Terms(secrets.token_hex(8), Security.of(self._options), secrets.token_hex(32))
        return [name, *(self._assembly.terms or new)]


def _announce_rollbacks(before: Progress, now: Progress) -> None:
    for job, step in before.steps.items():
        if now.steps.get(job, step) < step:
            say(f"job {job!r} has returned from step {step} to its snapshot of {now.steps[job]}")


def _check_alike(nodes: list[_Node]) -> None:
    if len(names := {node.given_name for node in nodes if node.given_name}) > 1:
        raise RunError(f"the nodes differ in --job-name: {', '.join(map(repr, sorted(names)))}")
    given = [node.has_given_address for node in nodes]
    if any(given) and not all(given):
        raise RunError(
            f"node {given.index(True)} has --address or PARAMD_ADDRESS, but node "
            f"{given.index(False)} has neither; give the address to all nodes or to none"
        )

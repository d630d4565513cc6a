"""Makes one cluster of all the nodes' shards before each launch, and mends it after a loss."""

from __future__ import annotations

import os
import socket
from pathlib import Path
from typing import NamedTuple

from paramd._native import Error, usable_cores
from paramd._run import layout, network
from paramd._run.credentials import Security, write_client_files
from paramd._run.launch import Launch
from paramd._run.layout import Holding
from paramd._run.messages import RunError, say
from paramd._run.options import Options
from paramd._run.shards import Shards, choose_devices, count_gpus


class Terms(NamedTuple):
    """What holds for a run's cluster from its start, whichever nodes it is on."""

    id: str
    security: str  # A value of Security.
    token: str


class _Site(NamedTuple):
    """What a node knows of where shard 0 is, or would be."""

    rendezvous_ip: str | None  # The rendezvous host's address, as this node resolves it.
    address: str  # Shard 0's, as this node last knew it.
    folder: str  # The name of the first node's data directory.


class Assembly:
    def __init__(self, options: Options, private_folder: Path) -> None:
        self._options = options
        self._credentials = private_folder / "credentials"  # The workers'.
        self._devices: list[str] | None = None
        self._folder = ""
        self._size = self._since = self._last = 0  # These are as in Holding.
        self._must_resize = False
        self.terms: Terms | None = None
        self.shards: Shards | None = None
        self.address = ""
        self.is_first = False
        self.has_new_first = False  # Shard 0's node was replaced. Whoever acts on it resets it.

    def assemble(self, launch: Launch, terms: Terms, hosts_rendezvous: bool) -> None:
        """Returns on all nodes once the cluster is ready. It may break off at any point."""
        self._accept(terms)
        reports = launch.on_each("holding", lambda: self._report(hosts_rendezvous))
        nodes = [Holding(*holding) for holding, _ in reports]
        sites = [_Site(*site) for _, site in reports]
        plan = layout.plan(nodes)
        known = sites[max(range(len(nodes)), key=lambda index: nodes[index].last)]
        self.has_new_first |= bool(known.address) and not nodes[plan.first].is_first
        self.is_first = plan.first == launch.node
        first_host = launch.broadcast(
            "host", plan.first, lambda: self._first_host(hosts_rendezvous, sites)
        )
        is_stale = plan.stale[launch.node]
        authorities = launch.on_each(
            "authority", lambda: self._prepare(first_host, known, is_stale)
        )
        if terms.security == Security.MADE:
            write_client_files(self._credentials, "".join(authorities), terms.token)
            if self.shards is not None:
                self.shards.trust("".join(authorities), terms.token)

        self._since, self._last = plan.since, plan.number
        self._must_resize |= plan.since == plan.number
        self._start(launch, "whole", plan.first, plan.whole, known.address)
        if plan.resized is not None:
            if self.is_first:
                say(f"moving the jobs from {self._size} to {sum(map(len, plan.resized))} shards")
            launch.on_each("saved", self._save_and_stop)
            self._since, self._must_resize = plan.number, True
            # At a new port, the daemons of a node that is only away cannot join the new cluster.
            self._start(launch, "resized", plan.first, plan.resized, "")

    def describe(self) -> str:
        if self.shards is None:
            return f"the cluster at {self.address}"
        assert self.terms is not None
        part = f" of the {self._size}" if self._size > len(self._devices or ()) else ""
        warning = " without authentication" if self.terms.security == Security.OPEN else ""
        return (
            f"{self.shards.describe()}{part} at {self.address}{warning}, "
            f"with data in {self.shards.data_dir}"
        )

    def set_variables(self) -> None:
        """Tells the workers of the credentials and the snapshots, in place of what they inherit."""
        assert self.terms is not None
        if self.terms.security == Security.MADE:
            os.environ["PARAMD_CREDENTIALS"] = str(self._credentials)
        elif self.terms.security != Security.GIVEN:
            os.environ.pop("PARAMD_CREDENTIALS", None)
        if self.shards is not None and self.is_first:
            os.environ["PARAMD_SNAPSHOT_DIR"] = str(self.shards.cluster.snapshot_dir)
        else:
            os.environ.pop("PARAMD_SNAPSHOT_DIR", None)

    def _accept(self, terms: Terms) -> None:
        if self.terms is not None and self.terms.id != terms.id:
            say("the other nodes have begun a cluster without this one, whose shards start anew")
            if self.shards is not None:
                self.shards.start_over(save=False)
            self.address, self.is_first, self._since, self._last = "", False, 0, 0
        self.terms = terms

    def _report(self, hosts_rendezvous: bool) -> tuple[Holding, _Site]:
        assert self.terms is not None
        config = self._options.config
        if self._devices is None:
            self._devices = choose_devices(self._options, usable_cores(), count_gpus())
            if self._devices and Security.of(self._options) != self.terms.security:
                say(f"this node starts no shards, since the run's have {self.terms.security}")
                self._devices = []
        indices = tuple(self.shards.cluster.indices) if self.shards else ()
        holding = Holding(
            wanted=len(self._devices),
            hosts_rendezvous=hosts_rendezvous,
            indices=indices,
            size=self._size,
            is_first=self.is_first,
            since=self._since,
            last=self._last,
        )
        endpoint = network.endpoint(config) if config.max_nodes > 1 else None
        ip = network.resolve(endpoint[0]) if endpoint else None
        return holding, _Site(ip, self.address, self._folder)

    def _first_host(self, hosts_rendezvous: bool, sites: list[_Site]) -> str:
        config = self._options.config
        if config.max_nodes == 1:
            return "127.0.0.1"
        if config.local_addr:
            return config.local_addr
        if hosts_rendezvous:
            return network.most_public(site.rendezvous_ip for site in sites if site.rendezvous_ip)
        return socket.getfqdn()

    def _prepare(self, first_host: str, known: _Site, is_stale: bool) -> str:
        """Returns the authority that the others must trust to reach this node's shards."""
        if not self._devices:
            return ""
        host, folder = first_host, known.folder
        if not self.is_first:
            host = self._options.config.local_addr or network.own_address_towards(first_host)
            folder = ""
        if self.shards is None:
            self.shards = Shards(self._options, self._devices, host, folder)
        if is_stale:
            self.shards.start_over(save=False)
        # A node that began alone may have known its own name only as loopback.
        if network.is_loopback(self.shards.host) and not network.is_loopback(host):
            self.shards.move_to(host)
        return self.shards.authority

    def _start(
        self, launch: Launch, key: str, first: int, indices: list[list[int]], old_address: str
    ) -> None:
        shards, size = self.shards, sum(map(len, indices))
        self._size = size

        def lead() -> tuple[str, str]:
            assert shards is not None
            with shards.starting():
                return shards.cluster.lead(size, old_address), shards.data_dir.name

        def join() -> None:
            if shards is None:
                return
            with shards.starting():
                is_replacement = not self._must_resize
                shards.cluster.join(self.address, size, indices[launch.node], is_replacement)

        def wait() -> None:
            if shards is None:
                return
            with shards.starting():
                # The size that an earlier cluster saved overrides --shards.
                if self.is_first and self._must_resize:
                    shards.cluster.resize(size, launch.check_start)
                shards.cluster.wait_until_joined(launch.check_start)

        self.address, self._folder = launch.broadcast(f"{key}/address", first, lead)
        launch.on_each(f"{key}/started", join)
        launch.on_each(f"{key}/ready", wait)
        self._must_resize = False

    def _save_and_stop(self) -> None:
        if self.shards is not None:
            try:
                self.shards.start_over(save=True)
            except Error as error:
                raise RunError(str(error)) from None

"""What the nodes tell each other about one launch of the workers, through the rendezvous store.

torch's agents each decide alone whether to restart, and under static rendezvous they reuse their
keys. Here every launch has its own keys, and ends in one verdict for all nodes.
"""

from __future__ import annotations

import itertools
import json
import secrets
import time
from collections.abc import Callable
from typing import Any, NoReturn

from torch.distributed import PrefixStore, Store

from paramd._run.messages import RunError
from paramd._run.verdict import Fault, Verdict

_POLL_SECONDS = 0.05
_LAUNCHER_ID = secrets.token_hex(8)


class BrokenStartError(Exception):
    """A node has left or was replaced before the workers started, so the nodes must meet again."""


class ReplacedError(RunError):
    """Another launcher has taken this one's place, and the run goes on without it."""


class Launch:
    """Every node creates one for each launch, and then makes the same calls on it."""

    def __init__(self, store: Store, node: int, nodes: int, timeout: float) -> None:
        _claim_place(store, node)
        self.node = node
        self.nodes = nodes
        self._timeout = timeout
        for number in itertools.count():
            self.number = number
            self.store = PrefixStore(f"paramd/{number}", store)
            self._has_reported = False
            if self.has_failed():
                continue
            if self.store.add(f"joined/{node}", 1) == 1:
                break
            # An earlier launcher had this place, and the others may not have missed it yet.
            self.fail([Fault.of_node(node, "was replaced")])
        self.is_starting = True  # While it is, waits raise BrokenStartError if the launch fails.
        self._has_finished = False
        self._obstacle: str | None = None
        self._counts: dict[str, tuple[int, float]] = {}  # Each one's value, and since when.

    def gather(self, key: str, value: Any) -> list[Any]:
        """Returns every node's value, in the nodes' order."""
        return self.on_each(key, lambda: value)

    def broadcast(self, key: str, sender: int, make: Callable[[], Any]) -> Any:
        """Runs `make` on the sender, and gives all nodes its result or its RunError."""
        if self.node == sender:
            self._put_result(key, make)
        return self._get(key, sender)

    def on_each(self, key: str, make: Callable[[], Any]) -> list[Any]:
        """Runs `make` on every node, and gives all nodes all results, or one RunError."""
        self._put_result(f"{key}/{self.node}", make)
        return [self._get(f"{key}/{node}", node) for node in range(self.nodes)]

    def check_start(self) -> None:
        """Raises if the start of the workers is in vain. Call it during any long wait."""
        if self.has_failed():
            self._check_not_abandoned()
            raise BrokenStartError

    def forget(self, key: str, sender: int) -> None:
        """Deletes a broadcast from the store, once every node has read it."""
        self.gather(f"{key}/read", True)
        if self.node == sender:
            self.store.delete_key(key)

    def set_obstacle(self, obstacle: str | None) -> None:
        """Records why this node's workers could not resume. The record outlives the node."""
        if obstacle != self._obstacle:
            self._obstacle = obstacle
            self._put(f"obstacle/{self.node}", obstacle)

    def obstacle(self) -> str | None:
        """Returns the first obstacle that any node has set."""
        keys = (f"obstacle/{node}" for node in range(self.nodes))
        obstacles = (self._get(key, None) for key in keys if self.store.check([key]))
        return next(filter(None, obstacles), None)

    def heartbeat(self) -> None:
        """Shows finished nodes that someone is still at work."""
        self.store.add("beats", 1)

    def finish(self) -> bool:
        """Says that this node's workers have succeeded. True once every node's have."""
        finished = self.store.add("finished", int(not self._has_finished))
        self._has_finished = True
        return finished == self.nodes

    def seconds_of_silence(self) -> float:
        return self._seconds_unchanged("beats")

    def show_life(self) -> None:
        self.store.add(f"alive/{self.node}", 1)

    def give_up_silent_nodes(self, seconds: float) -> None:
        """Fails the launch in the name of each node that has not shown life for so long."""
        for node in range(self.nodes):
            if node != self.node and self._seconds_unchanged(f"alive/{node}") > seconds:
                report = json.dumps([Fault.of_node(node, "does not answer")])
                self.store.compare_set(f"report/{node}", "", report)
                if self.store.add(f"given-up/{node}", 1) == 1:
                    self.store.add("left", 1)
                self.fail()

    def has_failed(self) -> bool:
        return self.store.check(["failed"])

    def fail(self, faults: list[Fault] | None = None) -> None:
        """Makes the other nodes stop their workers and report."""
        if faults is not None:
            self.report(faults)
        self.store.set("failed", "1")

    def report(self, faults: list[Fault]) -> None:
        """Says that this node's workers are gone, and why. Only the first report counts."""
        if not self._has_reported:
            self._put(f"report/{self.node}", faults)
            self._has_reported = True

    def verdict(self, judge: Callable[[list[Fault]], Verdict], timeout: float) -> Verdict:
        """The first node to ask judges all reports. A node that reports too late counts as lost."""
        self._check_not_abandoned()
        if self.store.add("judges", 1) > 1:
            return Verdict(*self._get("verdict", None))
        deadline = time.monotonic() + timeout
        faults = []
        for node in range(self.nodes):
            if self._wait(f"report/{node}", deadline):
                faults += [Fault(*fault) for fault in self._get(f"report/{node}", node)]
            else:
                faults.append(Fault.of_node(node, "does not answer"))
                self.store.add("left", 1)
        verdict = judge(faults)
        self._put("verdict", verdict)
        return verdict

    def abandon(self, reason: str) -> None:
        """Ends the run for every node that waits for this one. Only the first reason counts."""
        self.store.compare_set("abandoned", "", reason)
        self.store.set("failed", "1")

    def leave(self, timeout: float) -> None:
        """Ends the use of the store, and waits up to `timeout` for the other nodes to do so."""
        if self.store.add("left", 1) < self.nodes:
            deadline = time.monotonic() + timeout
            while time.monotonic() < deadline and self.store.add("left", 0) < self.nodes:
                time.sleep(_POLL_SECONDS)

    def await_closing(self) -> NoReturn:
        """Raises the store's own error once its host has gone."""
        self.leave(0)
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            self.has_failed()
            time.sleep(_POLL_SECONDS)
        raise RunError(f"the first node has not taken part for {self._timeout:g} s")

    def _check_not_abandoned(self) -> None:
        if self.store.check(["abandoned"]):
            raise RunError(self.store.get("abandoned").decode())

    def _seconds_unchanged(self, key: str) -> float:
        count = self.store.add(key, 0)
        if key not in self._counts or self._counts[key][0] != count:
            self._counts[key] = (count, time.monotonic())
        return time.monotonic() - self._counts[key][1]

    def _put_result(self, key: str, make: Callable[[], Any]) -> None:
        try:
            self._put(key, make())
        except RunError as error:
            self.abandon(f"on node {self.node}, {error}")
            raise

    def _put(self, key: str, value: Any) -> None:
        self.store.set(key, json.dumps(value))

    def _get(self, key: str, sender: int | None) -> Any:
        if not self._wait(key, time.monotonic() + self._timeout):
            who = "another node" if sender is None else f"node {sender}"
            raise RunError(f"{who} did not answer within {self._timeout:g} s")
        return json.loads(self.store.get(key))

    def _wait(self, key: str, deadline: float) -> bool:
        # The store's own wait would hold off signals.
        while not self.store.check([key]):
            if self.store.check(["abandoned"]) and not self.store.check([key]):
                raise RunError(self.store.get("abandoned").decode())
            if self.is_starting and self.has_failed() and not self.store.check([key]):
                self.check_start()
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True


def _claim_place(store: Store, node: int) -> None:
    """The launcher that came last keeps it, or two would fail each other's launches for ever."""
    key = f"paramd/launcher/{node}"
    if store.add(f"{key}/{_LAUNCHER_ID}", 1) == 1:
        store.set(key, _LAUNCHER_ID)
    elif store.get(key).decode() != _LAUNCHER_ID:
        raise ReplacedError(f"another launcher has replaced this one as node {node}")

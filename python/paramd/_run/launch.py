"""What the nodes tell each other about one launch of the workers, through the rendezvous store.

torch's agents each decide alone whether to restart, and under static rendezvous they reuse their
keys. Here every launch has its own keys, and ends in one verdict for all nodes.
"""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Callable
from typing import Any

from torch.distributed import PrefixStore, Store

from paramd._run.messages import RunError
from paramd._run.verdict import Fault, Verdict

_POLL_SECONDS = 0.05


class Launch:
    """Every node creates one for each launch, and then makes the same calls on it."""

    def __init__(self, store: Store, node: int, nodes: int, timeout: float) -> None:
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
        self._has_finished = False
        self._obstacle: str | None = None
        self._beats, self._last_beat = 0, time.monotonic()

    def gather(self, key: str, value: Any) -> list[Any]:
        """Returns every node's value, in the nodes' order."""
        self._put(f"{key}/{self.node}", value)
        return [self._get(f"{key}/{node}", node) for node in range(self.nodes)]

    def broadcast(self, key: str, sender: int, make: Callable[[], Any]) -> Any:
        """Runs `make` on the sender, and gives all nodes its result or its RunError."""
        if self.node == sender:
            try:
                self._put(key, {"value": make()})
            except RunError as error:
                self._put(key, {"error": f"on node {sender}, {error}"})
                raise
        message = self._get(key, sender)
        if "error" in message:
            raise RunError(message["error"])
        return message["value"]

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
        if (beats := self.store.add("beats", 0)) != self._beats:
            self._beats, self._last_beat = beats, time.monotonic()
        return time.monotonic() - self._last_beat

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
        """Ends the run for every node that waits for this one, now or later."""
        self.store.set("abandoned", reason)
        self.store.set("failed", "1")

    def leave(self, timeout: float) -> None:
        """Ends the use of the store, and waits up to `timeout` for the other nodes to do so."""
        if self.store.add("left", 1) < self.nodes:
            deadline = time.monotonic() + timeout
            while time.monotonic() < deadline and self.store.add("left", 0) < self.nodes:
                time.sleep(_POLL_SECONDS)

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
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

"""Stands in for the scheduler and one node: runs every pod that the API server has."""

import concurrent.futures
import contextlib

from .api import ignoring_stale
from .pod import Pod
from .services import cluster_services
from .tools import repeating, tool
from .volumes import provision

NAME = "node"


class Node:
    def __init__(self, api, folder):
        self._api, self._folder = api, folder
        self._pods = {}

    def pods(self, namespace=None):
        """All that it has ever run, oldest first."""
        return [pod for pod in list(self._pods.values()) if namespace in (None, pod.namespace)]

    def pod(self, namespace, name):
        """The latest of that name, or None."""
        return {pod.name: pod for pod in self.pods(namespace)}.get(name)

    def sync(self):
        provision(self._api, self._folder / "volumes")
        wanted = {each["metadata"]["uid"]: each for each in self._api.list("pods")}
        for uid, manifest in wanted.items():
            if uid not in self._pods:
                self._admit(uid, manifest)
            elif (grace := manifest["metadata"].get("deletionGracePeriodSeconds")) is not None:
                self._remove(self._pods[uid], grace)
        for uid in self._pods.keys() - wanted.keys():
            self._pods[uid].stop(0)

    def _admit(self, uid, manifest):
        namespace, name = manifest["metadata"]["namespace"], manifest["metadata"]["name"]
        binding = {"metadata": {"name": name, "uid": uid}, "target": {"name": NAME}}
        with ignoring_stale():
            self._api.create("pods", namespace, binding, f"{name}/binding")
            folder = self._folder / "pods" / f"{namespace}.{name}.{len(self._pods)}"
            self._pods[uid] = Pod(self._api, manifest, folder)

    def _remove(self, pod, grace_seconds):
        pod.stop(grace_seconds)
        if pod.life.done():
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid}}
            with ignoring_stale():
                self._api.delete("pods", pod.namespace, pod.name, **options)

    def shut_down(self):
        for pod in self.pods():
            pod.stop(0)
        concurrent.futures.wait([pod.life for pod in self.pods()])
        for pod in self.pods():
            pod.life.result()

    def describe(self):
        """For a failure's report: how the latest pods fared."""
        lines = []
        for pod in self.pods()[-8:]:
            lines.append(f"== {pod.namespace}/{pod.name}, exit codes {pod.exit_codes}")
            lines += pod.log.splitlines()[-15:]
            if pod.life.done() and pod.life.exception():
                lines.append(f"the stand-in failed: {pod.life.exception()!r}")
        return "\n".join(lines)


@contextlib.contextmanager
def running_node(api, folder):
    for name in ("nsenter", "unshare", "setpriv"):
        tool(name)  # Only this thread can skip a test.
    api.create("nodes", None, {"metadata": {"name": NAME}})
    node = Node(api, folder)
    try:
        with cluster_services(api), repeating(node.sync):
            yield node
    finally:
        node.shut_down()

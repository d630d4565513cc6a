"""Stands in for the scheduler and three nodes: runs every pod that the API server has."""

import concurrent.futures
import contextlib
import itertools

from .api import ignoring_stale
from .pod import Pod
from .services import cluster_services
from .tools import repeating, tool
from .volumes import provision

HOSTNAME = "kubernetes.io/hostname"


class Nodes:
    """They differ only in name, and in which pods are lost together."""

    def __init__(self, api, folder, images):
        self._api, self._folder, self._images = api, folder, images
        self._pods = {}
        self._numbers = itertools.count()
        self.names = [self._register() for _ in range(3)]

    def pods(self, namespace=None):
        """All that have ever run, oldest first."""
        return [pod for pod in list(self._pods.values()) if namespace in (None, pod.namespace)]

    def pod(self, namespace, name):
        """The latest of that name, or None."""
        return {pod.name: pod for pod in self.pods(namespace)}.get(name)

    def lose(self, name):
        """The node vanishes, and a new one joins. Its Node and Pod objects stay."""
        self.names = [each for each in self.names if each != name] + [self._register()]
        for pod in self.pods():
            if pod.node == name and not pod.life.done():
                pod.vanish()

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

    def _register(self):
        name = f"node-{next(self._numbers)}"
        self._api.create("nodes", None, {"metadata": {"name": name}})
        return name

    def _schedule(self, manifest):
        """A pod that asks to be spread goes to the newest of the emptiest nodes.

        Any other goes to the node that it names, or to the first, which keeps trainers apart.
        """
        spec = manifest["spec"]
        if named := spec.get("nodeSelector", {}).get(HOSTNAME):
            return named
        match spec.get("topologySpreadConstraints"):
            case None:
                return self.names[0]
            case [{"topologyKey": key, "labelSelector": {"matchLabels": labels}}] if (
                key == HOSTNAME
            ):
                taken = [
                    pod.node
                    for pod in self.pods(manifest["metadata"]["namespace"])
                    if labels.items() <= pod.manifest["metadata"]["labels"].items()
                    and not pod.life.done()
                ]
                return min(reversed(self.names), key=taken.count)
            case other:
                raise NotImplementedError(other)

    def _admit(self, uid, manifest):
        namespace, name = manifest["metadata"]["namespace"], manifest["metadata"]["name"]
        node = manifest["spec"]["nodeName"] = self._schedule(manifest)
        binding = {"metadata": {"name": name, "uid": uid}, "target": {"name": node}}
        with ignoring_stale():
            self._api.create("pods", namespace, binding, f"{name}/binding")
            folder = self._folder / "pods" / f"{namespace}.{name}.{len(self._pods)}"
            self._pods[uid] = Pod(self._api, manifest, folder, self._images)

    def _remove(self, pod, grace_seconds):
        pod.stop(grace_seconds)
        if pod.life.done() and not pod.vanished:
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
            lines.append(
                f"== {pod.namespace}/{pod.name} on {pod.node}, exit codes {pod.exit_codes}"
            )
            lines += pod.log.splitlines()[-15:]
            if pod.life.done() and pod.life.exception():
                lines.append(f"the stand-in failed: {pod.life.exception()!r}")
        return "\n".join(lines)


@contextlib.contextmanager
def running_nodes(api, folder, images):
    for name in ("nsenter", "unshare", "setpriv"):
        tool(name)  # Only this thread can skip a test.
    nodes = Nodes(api, folder, images)
    try:
        with cluster_services(api), repeating(nodes.sync):
            yield nodes
    finally:
        nodes.shut_down()

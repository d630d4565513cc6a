"""The chart as an operator handles it: with helm, and with paramctl in shard 0's pod."""

import json

import yaml

from .tools import DEADLINE, ROOT, run, wait_until

CHART = ROOT / "charts/paramd"
NO_CLUSTER = {"KUBECONFIG": "/dev/null", "HOME": "/nonexistent"}


def render(values=None, name="paramd", namespace="default"):
    """The objects that `helm template` makes, by kind and name."""
    words = ["template", name, CHART, "--namespace", namespace, "--values", "-"]
    text = run("helm", *words, env=NO_CLUSTER, input=yaml.safe_dump(values or {}))
    objects = filter(None, yaml.safe_load_all(text))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


class Release:
    """It is named paramd, and alone in its namespace. Without nodes, its pods do not run."""

    def __init__(self, api, namespace, nodes=None):
        self.api, self.namespace, self.nodes = api, namespace, nodes
        self.values = {}

    def helm(self, *words, input=""):
        words = ["--namespace", self.namespace, *words]
        return run("helm", *words, env=self.api.environment, input=input)

    def apply(self, *flags, **changes):
        """Installs or upgrades, keeping earlier values. Returns what helm prints."""
        values = self.values | changes
        words = ["upgrade", "--install", "paramd", CHART, f"--timeout={DEADLINE}s", *flags]
        notes = self.helm(*words, "--values", "-", input=yaml.safe_dump(values))
        self.values = values
        return notes

    def test(self):
        """Returns the test pod's log."""
        self.helm("test", "paramd", f"--timeout={DEADLINE}s")
        return self.nodes.pod(self.namespace, "paramd-test").log

    def uninstall(self):
        self.helm("uninstall", "paramd", "--ignore-not-found")
        wait_until(lambda: not self._shard_pods(), "the shards to stop")

    def secrets(self):
        """Decoded, by name."""
        names = [each["metadata"]["name"] for each in self.api.list("secrets", self.namespace)]
        return {n: self.api.secret(self.namespace, n) for n in names if not n.startswith("sh.helm")}

    def shard(self, index):
        return self.nodes.pod(self.namespace, f"paramd-{index}")

    def ctl(self, *words):
        return json.loads(self.shard(0).exec("paramctl", "--json", *words))

    def evict(self, name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.api.create("pods", self.namespace, eviction, f"{name}/eviction")

    def wait_for_budget(self, healthy, disruptions):
        def is_current():
            budget = self.api.get("poddisruptionbudgets", self.namespace, "paramd")
            wanted = {
                "observedGeneration": budget["metadata"]["generation"],
                "currentHealthy": healthy,
                "disruptionsAllowed": disruptions,
            }
            return wanted.items() <= budget["status"].items()

        wait_until(is_current, "the disruption budget")

    def wait_until_job_survives(self, fault):
        """Returns the only job's status, once that is the worst fault that it would survive."""

        def status():
            (job,) = self.ctl("status")["jobs"]
            return job["survives"].lower() == fault and job

        return wait_until(status, f"the job to survive the loss of a {fault}")

    def _shard_pods(self):
        pods = self.api.list("pods", self.namespace)
        return [pod for pod in pods if pod["spec"].get("subdomain") == "paramd-shards"]

    def readiness(self):
        """Of each shard's pod, as the API server has it. One that is being deleted is not ready."""
        return [
            "deletionTimestamp" not in pod["metadata"]
            and any(
                (each["type"], each["status"]) == ("Ready", "True")
                for each in pod["status"].get("conditions", [])
            )
            for pod in self._shard_pods()
        ]

    def wait_until_ready(self):
        """Until any rollout is over, and the cluster is restored."""

        def is_rolled_out():
            shards = self.api.get("statefulsets", self.namespace, "paramd")
            status, count = shards["status"], shards["spec"]["replicas"]
            return (
                status.get("observedGeneration") == shards["metadata"]["generation"]
                and status.get("updatedReplicas") == count
                and self.readiness() == [True] * count
            )

        wait_until(is_rolled_out, "the shards to be ready")
        # The pods' readiness lags by a few probes.
        self.ctl("status", "--wait", "--timeout", DEADLINE)

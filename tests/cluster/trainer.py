"""A pod that trains against a release, set up as the chart's notes tell a user to."""

import re
from pathlib import Path

from .container import escape
from .images import TRAINER
from .nodes import HOSTNAME
from .tools import wait_until


class Trainer:
    def __init__(self, release, namespace, job, shared_directory=None, node=None):
        api = release.api
        api.create_secret(namespace, "credentials", api.secret(release.namespace, "paramd-client"))
        volumes = {
            "/etc/paramd": {"name": "credentials", "secret": {"secretName": "credentials"}},
            "/tmp": {"name": "tmp", "emptyDir": {}},
        }
        if shared_directory:
            volumes[shared_directory] = {"name": "shm", "hostPath": {"path": shared_directory}}
        # The short names that the example and the docs use.
        host = "paramd" if namespace == release.namespace else f"paramd.{release.namespace}.svc"
        container = {
            "name": "trainer",
            "image": TRAINER,
            "command": ["python", str(Path(__file__).with_name("trainer_script.py")), escape(job)],
            "env": [
                {"name": "PARAMD_ADDRESS", "value": f"{host}:7070"},
                {"name": "PARAMD_CREDENTIALS", "value": "/etc/paramd"},
                {"name": "PARAMD_NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
            ],
            "volumeMounts": [{"name": v["name"], "mountPath": path} for path, v in volumes.items()],
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            },
        }
        spec = {
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": 65532,
                "runAsGroup": 65532,
                "fsGroup": 65532,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "nodeSelector": {HOSTNAME: node} if node else {},
            "containers": [container],
            "volumes": list(volumes.values()),
        }
        metadata = {"name": "trainer", "labels": {"paramd.io/client": "true"}}
        api.create("pods", namespace, {"metadata": metadata, "spec": spec})
        self.pod = wait_until(lambda: release.nodes.pod(namespace, "trainer"), "the trainer's pod")

    def steps(self):
        """The job's step after each one that the trainer took, or had aborted."""
        return [int(n) for n in re.findall(r"^(?:step|aborted at) (\d+)\D", self.pod.log, re.M)]

    def wait_for_progress(self):
        """Fails if a committed step has ever been lost."""
        goal = max(self.steps(), default=0) + 2

        def has_got_there():
            assert not self.pod.life.done(), self.pod.log
            return max(self.steps(), default=0) >= goal

        wait_until(has_got_there, "the trainer to go on")
        steps = self.steps()
        assert steps == sorted(steps), self.pod.log

    def finish(self):
        """Returns the last line that it prints."""
        (self.pod.sandbox.volumes["tmp"] / "stop").touch()
        wait_until(self.pod.life.done, "the trainer to end")
        assert self.pod.exit_codes == [0], self.pod.log
        return re.findall(r"^the weights .*", self.pod.log, re.M)[-1]

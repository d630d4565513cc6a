"""The real API server accepts what the chart renders, under the restricted Pod Security level."""

import json
import re
import shutil

import pytest
import yaml

from .release import CHART, Release, render
from .tools import ROOT, CommandError

EVERY_OPTION = {
    "shards": 3,
    "image": {
        "repository": "registry.test:5000/paramd",
        "tag": "0.1.0-cuda",
        "pullPolicy": "Always",
        "pullSecrets": ["123"],
    },
    "resources": {"requests": {"cpu": 0.5}, "limits": {"cpu": "8", "memory": "64Gi"}},
    "keeper": {"keepMemorySeconds": 1_000_000, "resources": {"limits": {"cpu": 1}}},
    "gpu": {"enabled": True, "resource": "nvidia.com/mig-3g.40gb"},
    "extraArgs": ["--keep-snapshots", "5"],
    "extraEnv": {"NCCL_DEBUG": "INFO", "PARAMD_NCCL_TIMEOUT": "60"},
    "logFormat": "text",
    "terminationGracePeriodSeconds": 1_000_000,
    "snapshots": {"size": "1.5Ti", "storageClass": "123", "accessMode": "ReadWriteOnce"},
    "security": {"mutualTls": True},
    "snapshotCronJob": {"enabled": True, "schedule": "*/5 * * * *", "jobs": ["a", "-B c"]},
    "networkPolicy": {
        "enabled": True,
        "clientNamespaces": {"matchLabels": {"team": "ml"}},
        "metricsNamespaces": {"matchExpressions": [{"key": "monitoring", "operator": "Exists"}]},
    },
    "serviceMonitor": {"enabled": True, "interval": "1m", "labels": {"release": "prometheus"}},
    "podDisruptionBudget": {"maxUnavailable": 0},
    "podSecurityContext": {"runAsUser": None, "runAsGroup": None, "fsGroup": 1_000_660_000},
    "podLabels": {"team": "ml"},
    "podAnnotations": {"example.test/cost": "1"},
    "nodeSelector": {"gpu": "true"},
    "affinity": {
        "podAntiAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": [
                {"topologyKey": "kubernetes.io/hostname", "labelSelector": {}}
            ]
        }
    },
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "serviceAccountName": "default",
    "priorityClassName": "high",
    "runtimeClassName": "nvidia",
    "clusterDomain": "corp.test",
}
SHARED_MEMORY = {"sharedMemory": {"enabled": True}}
CLAIMS_OF_0_1_0 = """
  volumeClaimTemplates:
    - metadata: {name: catalog}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
"""


@pytest.fixture(scope="module")
def admit(api, new_namespace):
    """Has the API server check the objects. Returns them as it would store them, by kind."""
    # Only the kind is known here, not the Prometheus Operator's schema.
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
            "versions": [version],
        },
    }
    api.kubectl("create", "-f", "-", input=json.dumps(definition))
    api.kubectl("wait", "--for=jsonpath={.status.acceptedNames.kind}", "crd", "--all")
    api.kubectl("wait", "--for=condition=Established", "crd", "--all")
    namespaces = {level: new_namespace(level) for level in ("restricted", "privileged")}

    def admit(objects, level="restricted"):
        for each in objects:
            each["metadata"]["namespace"] = namespaces[level]
        flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors", "-o=yaml"]
        stored = api.kubectl("create", *flags, "-f", "-", input=yaml.safe_dump_all(objects))
        return {each["kind"]: each for each in yaml.safe_load_all(stored)}

    return admit


def test_every_option_is_accepted(admit):
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    assert (EVERY_OPTION | SHARED_MEMORY).keys() == defaults.keys()
    stored = admit(render(EVERY_OPTION).values())
    assert {"CronJob", "NetworkPolicy", "PodDisruptionBudget", "ServiceMonitor"} <= stored.keys()
    pod = stored["StatefulSet"]["spec"]["template"]["spec"]
    for key in (EVERY_OPTION.keys() & pod.keys()) | {"nodeSelector", "affinity", "tolerations"}:
        assert pod[key] == EVERY_OPTION[key]


def test_every_part_can_be_left_out(admit):
    values = {
        "security": {"enabled": False},
        "snapshots": {"existingClaim": "123"},
        "podDisruptionBudget": {"enabled": False},
        "resources": None,
        "keeper": {"resources": None},
        "podAnnotations": None,
    }
    assert admit(render(values).values()).keys() == {"ConfigMap", "Pod", "Service", "StatefulSet"}


@pytest.mark.parametrize("name", ["123", "no", "v1.2", "paramd" + "x" * 36, "x" * 53])
def test_any_release_name_gives_valid_names(admit, name):
    objects = render({"snapshotCronJob": {"enabled": True, "jobs": ["a"]}}, name)
    # The controller adds a hash to this name, for a label of at most 63 characters.
    assert len(admit(objects.values())["StatefulSet"]["metadata"]["name"]) <= 52


def test_only_shared_memory_needs_more_than_the_restricted_level(admit):
    objects = render(SHARED_MEMORY).values()
    assert "StatefulSet" in admit(objects, "privileged")
    with pytest.raises(CommandError, match="restricted volume types"):
        admit(objects)


def test_the_example_trainer_is_accepted_and_uses_the_charts_names(admit):
    job = yaml.safe_load((ROOT / "deploy/trainer-job.yaml").read_text())
    pod = admit([job])["Job"]["spec"]["template"]["spec"]
    objects = render()
    (secret,) = (each["secret"]["secretName"] for each in pod["volumes"] if "secret" in each)
    env = {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}
    service, port = env["PARAMD_ADDRESS"].split(":")
    assert objects["Secret", secret]["data"].keys() == {"ca.crt", "token"}
    assert objects["Service", service]["spec"]["ports"][0]["port"] == int(port)


def test_an_upgrade_from_pods_with_claims_names_the_step_that_it_needs(
    api, new_namespace, tmp_path
):
    chart = shutil.copytree(CHART, tmp_path / "paramd")
    with (chart / "templates/statefulset.yaml").open("a") as template:
        template.write(CLAIMS_OF_0_1_0)
    release = Release(api, new_namespace())
    release.helm("install", "paramd", chart)
    old_values = {"catalog": {"size": "2Gi", "storageClass": "fast"}}

    with pytest.raises(CommandError, match="no longer have claims") as refusal:
        release.apply(**old_values)
    api.kubectl(*re.search(r"`kubectl (.*?)`", str(refusal.value))[1].split())
    release.apply(**old_values)
    assert (
        "volumeClaimTemplates" not in api.get("statefulsets", release.namespace, "paramd")["spec"]
    )
    release.uninstall()

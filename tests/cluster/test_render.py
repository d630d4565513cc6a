"""What the chart renders and refuses. These need helm alone."""

import base64
import json
import re

import pytest
import yaml
from cryptography import x509

from .container import expand
from .release import CHART, NO_CLUSTER, render
from .tools import ROOT, CommandError, run


def shard_pod(objects):
    return objects["StatefulSet", "paramd"]["spec"]["template"]


def test_lint_passes():
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART, env=NO_CLUSTER)


def test_the_default_image_has_the_projects_version():
    version = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)[1]
    assert shard_pod(render())["spec"]["containers"][0]["image"] == f"paramd:{version}"


def test_the_schema_and_the_values_have_the_same_keys():
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    assert schema.keys() - {"global", "catalog"} == values.keys()
    for key, value in values.items():
        if "properties" in schema[key]:
            assert schema[key]["properties"].keys() == value.keys()


@pytest.mark.parametrize(
    ("values", "culprit"),
    [
        ({"shard": 2}, "shard"),
        ({"shards": 0}, "shards"),
        ({"shards": 1025}, "shards"),
        ({"shards": "two"}, "shards"),
        ({"image": {"tag": 1.0}}, "tag"),
        ({"logFormat": "xml"}, "logFormat"),
        ({"snapshots": {"size": "100 GB"}}, "size"),
        ({"snapshots": {"accessMode": "ReadOnlyMany"}}, "accessMode"),
        ({"security": {"enabled": "false"}}, "enabled"),
        ({"security": {"enabled": None}}, "enabled"),
        ({"security": {"mutualTLS": True}}, "mutualTLS"),
        ({"security": {"enabled": False, "mutualTls": True}}, "mutualTls"),
        ({"security": {"enabled": False, "tlsSecret": "mine"}}, "tlsSecret"),
        ({"sharedMemory": {"hostPath": "run/paramd"}}, "hostPath"),
        ({"snapshotCronJob": {"enabled": True}}, "jobs"),
        ({"snapshotCronJob": {"keep": 0}}, "keep"),
        ({"networkPolicy": {"clientNamespaces": {"team": "ml"}}}, "team"),
        ({"extraArgs": ["--shards=3"]}, "extraArgs"),
        ({"extraArgs": ["--node=rack"]}, "extraArgs"),
        ({"extraArgs": ["--keep-memory-seconds=60"]}, "extraArgs"),
        ({"keeper": {"keepMemorySeconds": 0}}, "keepMemorySeconds"),
        ({"keeper": {"resources": {"limit": {}}}}, "limit"),
        ({"extraArgs": ["--snapshot-dir", "/tmp"]}, "extraArgs"),
        ({"extraEnv": {"PARAMD_INSECURE": "true"}}, "PARAMD_INSECURE"),
        ({"podLabels": {"preemptible": True}}, "preemptible"),
    ],
)
def test_the_schema_refuses(values, culprit):
    with pytest.raises(CommandError, match=rf"(?s)specifications of the schema.*{culprit}"):
        render(values)


def test_a_volume_for_one_node_keeps_the_shards_together():
    pod = shard_pod(render({"snapshots": {"accessMode": "ReadWriteOnce"}}))
    (rule,) = pod["spec"]["affinity"]["podAffinity"][
        "requiredDuringSchedulingIgnoredDuringExecution"
    ]
    assert rule["labelSelector"]["matchLabels"] == pod["metadata"]["labels"]
    assert "affinity" not in shard_pod(render())["spec"]


def test_shards_prefer_separate_nodes_whatever_their_affinity():
    pod = shard_pod(render({"affinity": {"nodeAffinity": {}}}))
    (rule,) = pod["spec"]["topologySpreadConstraints"]
    assert rule["whenUnsatisfiable"] == "ScheduleAnyway"
    assert rule["labelSelector"]["matchLabels"] == pod["metadata"]["labels"]


def test_autoscalers_are_kept_off_unless_the_user_allows_them():
    autoscaler = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
    karpenter = "karpenter.sh/do-not-disrupt"

    def annotations(values):
        return shard_pod(render({"podAnnotations": values}))["metadata"]["annotations"]

    assert annotations({"team": "ml"}) == autoscaler | {karpenter: "true", "team": "ml"}
    assert annotations({karpenter: None}) == autoscaler


def test_the_keeper_has_a_memory_limit_and_neither_secrets_nor_a_gpu():
    _, keeper = shard_pod(render({"gpu": {"enabled": True}}))["spec"]["containers"]
    assert keeper["resources"]["limits"].keys() == {"memory"}
    assert [mount["name"] for mount in keeper["volumeMounts"]] == ["data"]


def test_the_count_of_shards_is_not_in_the_pods():
    two, five = render(), render({"shards": 5})
    assert five["StatefulSet", "paramd"]["spec"]["replicas"] == 5
    assert five["ConfigMap", "paramd"]["data"] == {"shards": "5"}
    assert shard_pod(two) == shard_pod(five)


@pytest.mark.parametrize("text", ["$(POD_NAME) $$ $", 'a: "b"\n- #c', "{{ fail }}", "no", "é😀\\"])
def test_a_users_text_stays_text(text):
    objects = render(
        {
            "extraArgs": [text],
            "extraEnv": {"ON": text},
            "podAnnotations": {"note": text},
            "snapshotCronJob": {"enabled": True, "jobs": [text]},
        }
    )
    pod = shard_pod(objects)
    daemon = pod["spec"]["containers"][0]
    cron = objects["CronJob", "paramd-snapshot"]["spec"]["jobTemplate"]["spec"]["template"]
    variable = next(each["value"] for each in daemon["env"] if each["name"] == "ON")
    for written in (daemon["args"][0], variable, cron["spec"]["containers"][0]["args"][-2]):
        assert expand(written, {"POD_NAME": "paramd-0"}) == text
    assert pod["metadata"]["annotations"]["note"] == text


def test_a_users_labels_cannot_replace_the_selectors():
    labels = {"app.kubernetes.io/name": "other", "team": "ml"}
    rendered = shard_pod(render({"podLabels": labels}))["metadata"]["labels"]
    assert rendered == shard_pod(render())["metadata"]["labels"] | {"team": "ml"}


def test_a_gpu_is_both_reserved_and_used():
    objects = render({"gpu": {"enabled": True}, "resources": {"limits": {"memory": "64Gi"}}})
    daemon = shard_pod(objects)["spec"]["containers"][0]
    assert daemon["resources"]["limits"] == {"memory": "64Gi", "nvidia.com/gpu": 1}
    assert {"name": "PARAMD_DEVICE", "value": "cuda:0"} in daemon["env"]


def test_secrets_are_random_and_appear_nowhere_else():
    objects, again = render(), render()
    secrets = {key: objects.pop(key)["data"] for key in list(objects) if key[0] == "Secret"}
    assert len(secrets) == 5
    rest = json.dumps(list(objects.values()))
    assert "secretKeyRef" not in rest
    assert "paramd-ca" not in rest
    for key, data in secrets.items():
        for field in data.keys() & {"token", "read-only-token", "tls.key"}:
            assert data[field] != again[key]["data"][field]
            assert data[field] not in rest
            assert base64.b64decode(data[field]).decode()[-40:-1] not in rest


def test_the_certificate_names_the_service_and_any_shard():
    objects = render({"clusterDomain": "corp.test"}, namespace="ml")
    pem = base64.b64decode(objects["Secret", "paramd-tls"]["data"]["tls.crt"])
    names = x509.load_pem_x509_certificate(pem).extensions.get_extension_for_class(
        x509.SubjectAlternativeName
    )
    assert set(names.value.get_values_for_type(x509.DNSName)) == {
        "*.paramd-shards.ml.svc.corp.test",
        *("paramd", "paramd.ml", "paramd.ml.svc", "paramd.ml.svc.corp.test", "localhost"),
    }


def test_with_both_secrets_named_nothing_is_random():
    values = {"security": {"tlsSecret": "certificate", "tokenSecret": "tokens"}}
    objects = render(values)
    assert not [name for kind, name in objects if kind == "Secret"]
    assert objects == render(values)


def selects(selector, labels):
    return selector["matchLabels"].items() <= labels.items()


def test_the_service_monitor_finds_each_pod_once():
    objects = render({"serviceMonitor": {"enabled": True}})
    monitor = objects["ServiceMonitor", "paramd"]["spec"]
    (service,) = (
        each["spec"]
        for (kind, _), each in objects.items()
        if kind == "Service" and selects(monitor["selector"], each["metadata"]["labels"])
    )
    (endpoint,) = monitor["endpoints"]
    assert service["selector"] == shard_pod(objects)["metadata"]["labels"]
    assert endpoint["port"] in [port["name"] for port in service["ports"]]


def test_the_network_policy_admits_the_charts_pods_and_labelled_clients_only():
    objects = render(
        {"networkPolicy": {"enabled": True}, "snapshotCronJob": {"enabled": True, "jobs": ["a"]}}
    )
    policy = objects["NetworkPolicy", "paramd"]["spec"]
    (rule,) = (rule for rule in policy["ingress"] if rule["ports"][0]["port"] == 7070)

    def admits(labels):
        return any(selects(peer["podSelector"], labels) for peer in rule["from"])

    cron = objects["CronJob", "paramd-snapshot"]["spec"]["jobTemplate"]["spec"]["template"]
    pods = [shard_pod(objects), cron, objects["Pod", "paramd-test"]]
    own = [pod["metadata"]["labels"] for pod in pods]
    assert [selects(policy["podSelector"], labels) for labels in own] == [True, False, False]
    assert all(map(admits, [*own, {"paramd.io/client": "true"}]))
    assert not admits({"app.kubernetes.io/name": "paramd", "app.kubernetes.io/instance": "other"})

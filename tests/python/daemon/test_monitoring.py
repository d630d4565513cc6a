"""deploy/'s alerts and dashboard, and docs/monitoring.md, under a real Prometheus."""

import contextlib
import functools
import json
import re
import subprocess
import urllib.parse

import pytest
import yaml

import paramd
from certificates import Authority
from monitoring import (
    DEPLOY,
    ROOT,
    WITH_METRICS,
    Scrape,
    failing_snapshots,
    get,
    metrics_address,
    program,
)
from support import mlp, train, trainer, wait_until

ALERTS = {
    rule["alert"]: rule
    for group in yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"]
    for rule in group["rules"]
}
DASHBOARD = json.loads((DEPLOY / "dashboard.json").read_text())
TARGETS = [
    (panel["title"], target) for panel in DASHBOARD["panels"] for target in panel.get("targets", [])
]
MANUAL = (ROOT / "docs" / "monitoring.md").read_text()

HOSTILE_NAME = 'a"b\\n\n\r\0{x="1"} 2 # é {{ .Value }} \\'
# One cluster is scraped under each of these, as if it were four.
CLUSTERS = [
    {"namespace": "a", "service": "x"},
    {"namespace": "a", "service": "y"},
    {"namespace": "b", "service": "x"},
    {},
]


def metrics_in(text):
    return set(re.findall(r"\bparamd_[a-z_]+", text))


def cluster_in(labels):
    return {key: labels[key] for key in ("namespace", "service") if key in labels}


def interpolate(query, labels):
    """As Grafana does: a variable without options is empty, and All is its `allValue`."""
    values = {"__rate_interval": "5m"}
    for variable in DASHBOARD["templating"]["list"]:
        values[variable["name"]] = variable.get("allValue", labels.get(variable["name"], ""))
    return re.sub(r"\$(\w+)", lambda match: values[match[1]], query)


class Prometheus:
    def __init__(self, address):
        self._address = address

    def ask(self, path, **parameters):
        query = urllib.parse.urlencode(parameters)
        return json.loads(get(f"http://{self._address}/api/v1/{path}?{query}"))["data"]

    def query(self, expression):
        return self.ask("query", query=expression)["result"]


@contextlib.contextmanager
def run_prometheus(folder, targets):
    config = yaml.safe_load((DEPLOY / "prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DEPLOY / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [
        {"targets": targets, "labels": labels} for labels in CLUSTERS
    ]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    log = folder / "log"
    flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data"]
    command = [program("prometheus"), *flags, "--web.listen-address=127.0.0.1:0"]
    with log.open("w") as file, subprocess.Popen(command, cwd=folder, stderr=file) as process:
        try:
            wait_until(lambda: "Server is ready" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield Prometheus(re.search(r'"Listening on".* address=(\S+)', log.read_text())[1])
        finally:
            process.kill()


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("credentials"))


@pytest.fixture(scope="module")
def cluster(authority):
    """The cluster uses TLS and has a grace period, so that every metric is there."""
    # No automatic snapshot may save the job's steps while the tests look at them.
    flags = [*WITH_METRICS, *authority.daemon_args(), "--snapshot-every-seconds=900"]
    flags.append("--grace-seconds=600")
    with paramd.LocalCluster(2, daemon_args=flags, credentials=authority.client) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def job(cluster, authority):
    attach = functools.partial(paramd.attach, address=cluster.address, credentials=authority.client)
    model, optimizer, job, _ = trainer(attach, mlp(), name=HOSTILE_NAME)
    with job:
        train(model, optimizer, 3)
        yield job


@pytest.fixture(scope="module")
def prometheus(cluster, job, tmp_path_factory):
    targets = [metrics_address(cluster, shard) for shard in range(2)]
    with run_prometheus(tmp_path_factory.mktemp("prometheus"), targets) as prometheus:
        twice = "count_over_time(paramd_ready[5m]) >= 2"  # A rate needs two samples.
        wait_until(lambda: len(prometheus.query(twice)) == len(targets) * len(CLUSTERS), 60)
        yield prometheus


def promtool(*words, text=None):
    command = [program("promtool"), *words]
    result = subprocess.run(command, cwd=DEPLOY, input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_promtool_accepts_the_configuration_and_its_rules():
    promtool("check", "config", "--lint-fatal", "prometheus.yaml")


def test_every_alert_fires_and_stays_silent_in_its_unit_tests():
    promtool("test", "rules", "alerts_test.yaml")
    tests = yaml.safe_load((DEPLOY / "alerts_test.yaml").read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    covered = {(case["alertname"], bool(case["exp_alerts"])) for case in cases}
    assert covered == {(name, fires) for name in ALERTS for fires in (False, True)}


def test_promtool_finds_no_fault_with_the_metrics(cluster, job):
    promtool("check", "metrics", text=Scrape(cluster).text)


def test_the_certificates_expiry_is_a_time_that_prometheus_can_count_down_to(prometheus):
    query = dict(TARGETS)["Certificate expires in"]["expr"]
    (series,) = prometheus.query(interpolate(query, {}))
    assert float(series["value"][1]) == pytest.approx(30 * 86400, abs=600)


def test_the_manual_lists_just_the_metrics_and_alerts_that_exist(cluster, job):
    served = metrics_in(" ".join(sample.name for sample in Scrape(cluster).samples))
    assert metrics_in(MANUAL) == served
    assert metrics_in(" ".join(rule["expr"] for rule in ALERTS.values())) <= served
    severities = {name: rule["labels"]["severity"] for name, rule in ALERTS.items()}
    assert dict(re.findall(r"^\| `(Paramd\w+)` \| (\w+) ", MANUAL, re.MULTILINE)) == severities


@pytest.mark.parametrize("labels", [CLUSTERS[0], {}], ids=["labelled", "unlabelled"])
def test_every_panel_has_data_that_its_legend_tells_apart(prometheus, labels):
    for title, target in TARGETS:
        series = prometheus.query(interpolate(target["expr"], labels))
        assert series, title
        named = re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))
        assert all(set(each["metric"]) == set(named) for each in series), title


def test_panels_read_one_cluster_and_show_its_values(prometheus):
    for title, target in TARGETS:
        for selector in re.findall(r"paramd_\w+(?:{[^}]*})?", target["expr"]):
            for labels in CLUSTERS:
                series = prometheus.query(interpolate(selector, labels))
                assert all(cluster_in(each["metric"]) == labels for each in series), title

    expected = {"Ready": "1", "Shards": "2", "Shards missing": "0", "Unusable jobs": "0"}
    expected |= {"Nodes": "1", "Step": "3", "Trainers": "1", "Unsaved steps": "3"}
    for title, value in expected.items():
        (series,) = prometheus.query(interpolate(dict(TARGETS)[title]["expr"], CLUSTERS[0]))
        assert series["value"][1] == value, title


def test_the_dashboard_names_what_the_job_would_survive_and_why_not_more(prometheus):
    def only_series(title):
        (series,) = prometheus.query(interpolate(dict(TARGETS)[title]["expr"], CLUSTERS[0]))
        return series

    (panel,) = (each for each in DASHBOARD["panels"] if each["title"] == "Would survive")
    (names,) = panel["fieldConfig"]["defaults"]["mappings"]
    assert names["options"][only_series("Would survive")["value"][1]]["text"] == "Any daemon"
    assert only_series("Why not more")["metric"]["reason"] == "all shards are on one node"


def test_the_dashboards_menus_offer_the_clusters_and_jobs(prometheus):
    offered = {}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            query = interpolate(variable["query"], CLUSTERS[0])
            selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
            offered[variable["name"]] = prometheus.ask(
                f"label/{label}/values", **{"match[]": selector}
            )
    assert offered == {"namespace": ["a", "b"], "service": ["x", "y"], "job_name": [HOSTILE_NAME]}


def test_a_failed_snapshot_fires_the_only_alert_and_once_for_each_cluster(prometheus, cluster, job):
    def rules():
        return [rule for group in prometheus.ask("rules")["groups"] for rule in group["rules"]]

    wait_until(lambda: all(rule["health"] != "unknown" for rule in rules()))
    assert {rule["name"]: rule["health"] for rule in rules()} == dict.fromkeys(ALERTS, "ok")
    active = {rule["name"]: rule["state"] for rule in rules() if rule["state"] != "inactive"}
    assert active == {"ParamdShardsOnOneNode": "pending"}

    def firing():
        return [each for each in prometheus.ask("alerts")["alerts"] if each["state"] == "firing"]

    with failing_snapshots(cluster, job), pytest.raises(paramd.Error):
        job.snapshot("lost")
    wait_until(lambda: len(firing()) >= len(CLUSTERS))
    alerts = firing()
    assert all(labels in [cluster_in(each["labels"]) for each in alerts] for labels in CLUSTERS)
    for alert in alerts:
        assert alert["labels"]["alertname"] == "ParamdSnapshotFailed"
        assert HOSTILE_NAME in alert["annotations"]["summary"]

"""One release, and one trainer in another namespace that goes on through every test, in order."""

import json
import secrets
import signal
import urllib.request

import pytest

from .api import ApiError
from .release import Release
from .services import endpoints_of
from .tools import CommandError, run, wait_until
from .trainer import Trainer

# The CronJob must pass it on as it is.
JOB = "-run $(PARAMD_ADDRESS)"
COORDINATOR = "paramd.v1.Coordinator"


@pytest.fixture(scope="module")
def release(api, nodes, new_namespace):
    release = Release(api, new_namespace(), nodes)
    release.apply("--wait")
    yield release
    release.uninstall()


@pytest.fixture(scope="module")
def trainer(release, new_namespace):
    trainer = Trainer(release, new_namespace(), JOB)
    trainer.wait_for_progress()
    yield trainer
    trainer.pod.stop(0)


@pytest.fixture(autouse=True)
def no_shard_fails(nodes, release):
    """None crashes, fails a probe, or ends with a job unsaved."""
    yield
    shards = [pod for pod in nodes.pods(release.namespace) if "subdomain" in pod.manifest["spec"]]
    assert [(pod.name, pod.failures) for pod in shards if pod.failures] == []


@pytest.fixture
def grpcurl(release, tmp_path):
    """Calls a shard from the node, by the name that a port-forward would give it."""
    authority = tmp_path / "ca.crt"
    authority.write_text(release.secrets()["paramd-client"]["ca.crt"])

    def grpcurl(token, method, request=None, shard=0):
        words = ["-cacert", authority, "-servername", "localhost"]
        words += ["-expand-headers", "-H", "authorization: Bearer ${TOKEN}"]
        words += ["-d", json.dumps(request)] if request else []
        address = f"{release.shard(shard).sandbox.address}:7070"
        return run("grpcurl", *words, address, method, env={"TOKEN": token})

    return grpcurl


def shards_in_use(release):
    return [each["index"] for each in release.ctl("status")["shards"] if each["reserved_bytes"]]


def named_snapshots(release):
    listed = release.ctl("snapshot", "list", "--", JOB)["snapshots"]
    return {each["name"] for each in listed if not each["automatic"]}


def test_an_install_without_values_is_ready_and_passes_its_test(release):
    assert release.readiness() == [True, True]
    assert f"paramd-1.paramd-shards.{release.namespace}.svc.cluster.local:7070" in release.test()


def test_a_shard_has_no_privileges_and_takes_its_limit_from_the_cgroup(release):
    shard = release.shard(1)
    assert shard.exec("id", "-u") == "65532\n"
    for path in ("/file", "/etc/paramd/file"):
        with pytest.raises(CommandError, match="Read-only file system"):
            shard.exec("touch", path)
    limits = [each["limit_bytes"] for each in release.ctl("status")["shards"]]
    assert limits == [pytest.approx(0.9 * 2**32)] * 2


def test_a_trainer_in_another_namespace_uses_both_shards(release, trainer):
    (job,) = release.ctl("status")["jobs"]
    assert job["name"] == JOB
    assert [route["transport"] for route in job["trainers"][0]["routes"]] == ["grpc", "grpc"]
    assert shards_in_use(release) == [0, 1]


def test_every_endpoint_of_the_headless_service_has_metrics(api, release):
    service = api.get("services", release.namespace, "paramd-shards")
    endpoints = list(endpoints_of(service, api.list("endpointslices")))
    assert len(endpoints) == 2
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _, address, ports in endpoints:
        with direct.open(f"http://{address}:{ports['metrics']}/metrics", timeout=30) as page:
            assert b"\nparamd_" in page.read()


def test_grpcurl_lists_the_service_and_takes_a_snapshot(release, trainer, grpcurl):
    writer, reader = (release.secrets()[f"paramd-{role}"]["token"] for role in ("client", "reader"))
    create = f"{COORDINATOR}/CreateSnapshot", {"job": JOB, "name": "by-grpcurl"}
    with pytest.raises(CommandError, match="Unauthenticated"):
        grpcurl("a-token-that-nobody-issued", "list")
    assert COORDINATOR in grpcurl(reader, "list").split()
    with pytest.raises(CommandError, match="PermissionDenied"):
        grpcurl(reader, *create)
    assert json.loads(grpcurl(writer, *create))["name"] == "by-grpcurl"
    assert "by-grpcurl" in named_snapshots(release)


def test_the_cronjobs_pod_replaces_its_own_snapshot_and_no_other(api, release, trainer):
    before = named_snapshots(release)
    # Never due, so that only the run that is asked for happens.
    never = {"enabled": True, "jobs": [JOB], "schedule": "0 0 30 2 *", "keep": 1}
    release.apply(snapshotCronJob=never)
    made = []
    for job in ("first", "second"):
        api.kubectl("-n", release.namespace, "create", "job", job, "--from=cronjob/paramd-snapshot")
        wait_until(
            lambda job=job: api.get("jobs", release.namespace, job)["status"].get("succeeded"), job
        )
        (name,) = named_snapshots(release) - before
        made.append(name)
    assert "scheduled-" < made[0] < made[1]
    assert before < named_snapshots(release)


def test_the_shards_are_on_two_nodes_and_have_standbys(release, trainer):
    release.wait_until_job_survives("node")
    shards = release.ctl("status")["shards"]
    assert [each["node"] for each in shards] == [release.shard(0).node, release.shard(1).node]
    assert all(each["standby_bytes"] for each in shards)


def test_killed_containers_lose_no_step(release, trainer):
    shards = [release.shard(0), release.shard(1)]
    shards[1].kill("keeper")
    wait_until(lambda: shards[1].holds_memory("keeper"), "a new keeper to be given the memory")
    release.wait_until_job_survives("node")
    # Both die, so that only the keepers have any copy.
    for pod in shards:
        pod.kill("paramd")
    trainer.wait_for_progress()
    assert [pod.exit_codes for pod in shards] == [[-signal.SIGKILL, None]] * 2
    release.wait_until_ready()


def declare_out_of_service(api, pod):
    api.kubectl("taint", "node", pod.node, "node.kubernetes.io/out-of-service=lost:NoExecute")


def delete_by_force(api, pod):
    api.kubectl("--namespace", pod.namespace, "delete", "pod", pod.name, "--force")


@pytest.mark.parametrize(("index", "give_up"), [(1, declare_out_of_service), (0, delete_by_force)])
def test_a_lost_node_loses_no_step(api, nodes, release, trainer, index, give_up):
    old, survivor = release.shard(index), release.shard(1 - index)
    release.wait_until_job_survives("node")
    survivors_runs = survivor.exit_codes
    nodes.lose(old.node)
    give_up(api, old)
    wait_until(lambda: release.shard(index) is not old, "a new pod")
    trainer.wait_for_progress()
    assert release.shard(index).node not in (old.node, survivor.node)
    assert survivor.exit_codes == survivors_runs
    release.wait_until_job_survives("node")
    release.wait_until_ready()


@pytest.mark.parametrize("index", [1, 0])
def test_an_evicted_pod_comes_back_at_a_new_address(release, trainer, index):
    old = release.shard(index)
    release.wait_for_budget(healthy=2, disruptions=1)
    release.evict(old.name)
    wait_until(lambda: release.shard(index) is not old, "a new pod")
    release.wait_until_ready()
    assert release.shard(index).sandbox.address != old.sandbox.address
    trainer.wait_for_progress()


def test_a_rolling_upgrade_loses_no_step_and_keeps_the_credentials(release, trainer):
    old, credentials = [release.shard(0), release.shard(1)], release.secrets()
    release.apply(extraArgs=["--keep-snapshots=3"], podDisruptionBudget={"maxUnavailable": 0})
    release.wait_until_ready()
    assert [pod.exit_codes for pod in old] == [[0], [0]]
    assert release.secrets() == credentials
    trainer.wait_for_progress()

    release.wait_for_budget(healthy=2, disruptions=0)
    with pytest.raises(ApiError, match="disruption budget"):
        release.evict("paramd-1")


def test_growing_and_shrinking_restart_no_pod(release, trainer):
    staying = [release.shard(0), release.shard(1)]
    assert "paramctl resize 3" in release.apply(shards=3)
    release.wait_until_ready()
    assert shards_in_use(release) == [0, 1]
    release.ctl("resize", 3)
    assert shards_in_use(release) == [0, 1, 2]
    trainer.wait_for_progress()

    release.ctl("resize", 2)
    release.apply(shards=2)
    release.wait_until_ready()
    assert shards_in_use(release) == [0, 1]
    assert [pod.exit_codes for pod in staying] == [[None], [None]]
    trainer.wait_for_progress()


def test_shrinking_in_the_wrong_order_waits_for_the_resize(release, trainer):
    release.apply(shards=1)
    wait_until(lambda: len(release.readiness()) == 1, "shard 0 to be alone")
    assert [each["up"] for each in release.ctl("status")["shards"]][:2] == [True, False]
    # Through the client Service, which must still lead to shard 0.
    trainer.pod.exec("paramctl", "resize", 1)
    release.wait_until_ready()
    assert shards_in_use(release) == [0]
    trainer.wait_for_progress()

    release.apply(shards=2)
    release.wait_until_ready()
    release.ctl("resize", 2)
    trainer.wait_for_progress()


def test_a_token_is_rotated_without_a_restart(api, release, trainer, grpcurl):
    shards = [release.shard(0), release.shard(1)]
    old, new = release.secrets()["paramd-client"]["token"], secrets.token_hex()

    def put(namespace, name, *lines):
        api.patch("secrets", namespace, name, {"stringData": {"token": "\n".join(lines)}})

    def is_accepted(token, shard):
        try:
            return bool(grpcurl(token, "list", shard=shard))
        except CommandError as error:
            assert "Unauthenticated" in str(error)
            return False

    put(release.namespace, "paramd-tokens", old, new)
    wait_until(lambda: is_accepted(new, 0) and is_accepted(new, 1), "the new token")
    put(release.namespace, "paramd-tokens", "# Rotated.", new, old)
    release.apply()
    assert release.secrets()["paramd-client"]["token"] == new
    put(trainer.pod.namespace, "credentials", new)
    mounted = trainer.pod.sandbox.volumes["credentials"] / "token"
    wait_until(lambda: mounted.read_text() == new, "the trainer's copy")
    put(release.namespace, "paramd-tokens", new)
    wait_until(lambda: not is_accepted(old, 0) and not is_accepted(old, 1), "the old one's end")
    trainer.wait_for_progress()
    assert [pod.exit_codes for pod in shards] == [[None], [None]]
    assert not [pod.name for pod in release.nodes.pods() if old in pod.log]


def test_the_run_ends_on_an_unbroken_runs_weights(trainer):
    assert trainer.finish() == f"the weights match after {trainer.steps()[-1]} steps"


def test_the_logs_are_json_and_hold_no_secret(nodes, release):
    assert "joined" in release.shard(0).log
    lines = release.shard(0).log.splitlines()
    assert all(json.loads(line) for line in lines if not line.startswith("paramd listening"))
    tokens = release.secrets()["paramd-tokens"].values()
    assert not [pod.name for pod in nodes.pods() for token in tokens if token in pod.log]


def test_the_jobs_outlast_an_uninstall(release, trainer):
    def steps():
        return {job["name"]: job["step"] for job in release.ctl("job", "list")["jobs"]}

    before = steps()
    assert before[JOB] > 0
    release.uninstall()
    release.apply(shards=1)
    release.wait_until_ready()
    assert steps() == before

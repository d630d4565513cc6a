"""Releases with the other ways to secure and reach the shards, each with its pods running."""

import base64
import os
import secrets

import pytest

from bench import s3_server

from .api import ApiError
from .network import NODE_ADDRESS
from .nodes import HOSTNAME
from .release import Release, render
from .tools import CommandError, tool, wait_until
from .trainer import Trainer


@pytest.fixture
def new_release(api, nodes, new_namespace):
    releases = []

    def new_release(level="restricted"):
        releases.append(Release(api, new_namespace(level), nodes))
        return releases[-1]

    yield new_release
    for release in releases:
        release.uninstall()


def test_a_trainer_on_a_shards_node_uses_that_pods_relay(new_release):
    release = new_release()
    release.apply(security={"mutualTls": True})
    release.wait_until_ready()
    trainer = Trainer(release, release.namespace, "run", node=release.shard(1).node)
    trainer.wait_for_progress()
    job = release.wait_until_job_survives("node")
    assert [route["transport"] for route in job["trainers"][0]["routes"]] == ["relay", "grpc"]
    trainer.pod.stop(0)


def test_mutual_tls_and_shared_memory_on_one_node(nodes, new_release, tmp_path_factory):
    sockets = str(tmp_path_factory.mktemp("shm"))  # A socket's path must be short.
    release = new_release("privileged")
    os.chown(sockets, 65532, 65532)
    release.apply(
        security={"mutualTls": True},
        sharedMemory={"enabled": True, "hostPath": sockets},
        nodeSelector={HOSTNAME: nodes.names[0]},
    )
    release.wait_until_ready()
    trainer = Trainer(release, release.namespace, "run", shared_directory=sockets)
    trainer.wait_for_progress()
    job = release.wait_until_job_survives("daemon")
    assert job["why_not_more"] == "all shards are on one node"
    assert [route["transport"] for route in job["trainers"][0]["routes"]] == ["shm", "shm"]
    assert "paramd-1" in release.test()

    trainer.pod.exec("mkdir", "/tmp/partial")
    trainer.pod.exec("cp", "/etc/paramd/ca.crt", "/etc/paramd/token", "/tmp/partial")
    with pytest.raises(CommandError, match="mutual-tls"):
        trainer.pod.exec("paramctl", "--credentials", "/tmp/partial", "--timeout", 2, "status")
    assert trainer.finish().startswith("the weights match")


def test_secrets_and_a_claim_of_ones_own(api, new_release):
    release = new_release()
    issued = render(namespace=release.namespace)["Secret", "paramd-tls"]["data"]
    files = {
        key: base64.b64decode(issued[key]).decode() for key in ("ca.crt", "tls.crt", "tls.key")
    }
    api.create_secret(release.namespace, "issued", files)
    tokens = {key: secrets.token_hex() + "\n" for key in ("token", "read-only-token")}
    api.create_secret(release.namespace, "tokens", tokens)
    spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    claim = {"metadata": {"name": "mine"}, "spec": spec}
    api.create("persistentvolumeclaims", release.namespace, claim)

    release.apply(
        security={"tlsSecret": "issued", "tokenSecret": "tokens"},
        snapshots={"existingClaim": "mine"},
    )
    assert "paramd-1" in release.test()
    assert release.secrets().keys() == {"issued", "tokens"}
    assert api.get("persistentvolumeclaims", release.namespace, "paramd-snapshots") is None


def test_with_s3_the_jobs_need_no_volume(api, new_release, tmp_path):
    release = new_release()
    with s3_server.running(tool("weed"), tmp_path, NODE_ADDRESS) as server:
        api.create_secret(release.namespace, "s3", server.variables())
        snapshots = {"s3Url": f"s3://{s3_server.BUCKET}/$(POD_NAME)", "s3Secret": "s3"}
        assert "Pending" not in release.apply(snapshots=snapshots)
        release.wait_until_ready()
        assert api.list("persistentvolumeclaims", release.namespace) == []
        assert release.ctl("status")["snapshot_dir"] == snapshots["s3Url"]
        trainer = Trainer(release, release.namespace, "run")
        trainer.wait_for_progress()
        with pytest.raises(CommandError, match="would leave the jobs behind"):
            release.apply(snapshots={})

        release.uninstall()
        release.apply()
        trainer.wait_for_progress()
        assert trainer.finish().startswith("the weights match")
        release.uninstall()


def test_an_insecure_release_warns_and_can_be_secured_later(api, new_release):
    release = new_release()
    assert "WARNING: security is off" in release.apply(security={"enabled": False})
    assert "paramd-1" in release.test()
    assert release.secrets() == {}

    release.apply(security={})
    wait_until(lambda: release.readiness() == [True, False], "the rollout to stall")
    api.kubectl("-n", release.namespace, "delete", "pods", "--all", "--wait=false")
    release.wait_until_ready()
    with pytest.raises(CommandError, match="TLS"):
        release.shard(0).exec("paramctl", "--credentials", "", "--timeout", 1, "status")


def test_a_bad_image_or_flag_ends_an_upgrade_before_any_shard_stops(nodes, new_release):
    release = new_release()
    release.apply()
    release.wait_until_ready()
    shards = [release.shard(0), release.shard(1)]
    with pytest.raises(CommandError, match="upgrade-check"):
        release.apply("--timeout=3s", image={"repository": "misspelt"})
    with pytest.raises(CommandError, match="upgrade-check"):
        release.apply(extraArgs=["--keep-snapshots=$(POD_NAME)"])
    (line,) = nodes.pod(release.namespace, "paramd-upgrade-check").log.splitlines()
    assert line.startswith("paramd: --keep-snapshots") and "$(POD_NAME)" in line
    assert [pod.exit_codes for pod in shards] == [[None], [None]]
    release.ctl("status", "--wait")


def test_a_pod_that_cannot_start_stops_the_rollout_until_a_rollback(new_release):
    release = new_release()
    release.apply()
    release.wait_until_ready()
    release.apply(extraArgs=["--shm-socket-dir=/missing"])
    wait_until(lambda: release.shard(1).exit_codes.count(1) > 2, "the new pod to keep failing")
    assert "/missing" in release.shard(1).log.splitlines()[-1]

    # From 1.37, the controller would delete the old pod if it were not ready.
    assert release.readiness() == [True, False]
    # While a shard is missing, the other may hold the only copy of some steps.
    release.wait_for_budget(healthy=1, disruptions=0)
    with pytest.raises(ApiError, match="disruption budget"):
        release.evict("paramd-0")

    release.helm("rollback", "paramd")
    release.wait_until_ready()
    assert release.shard(0).exit_codes == [None]

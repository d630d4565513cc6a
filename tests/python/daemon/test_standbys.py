"""Losing one node loses no step. The soak cuts real links; here a node is only a name."""

import concurrent.futures
import shutil
import time

import pytest
import torch

import paramd
from daemons import Daemon
from faults import Proxy, paused
from hand_cluster import HandCluster, take_step
from support import (
    DEADLINE,
    adamw,
    assert_equal,
    assert_matches,
    train,
    trainer,
    wait_until,
    wide_mlp,
)


@pytest.fixture
def protected(attach):
    """Gives a trainer at step 3, whose job has all its standbys."""

    def protected(cluster, model):
        own = trainer(attach, model, adamw, address=cluster.address)
        train(own.model, own.optimizer, 3)
        cluster.wait_until_it_survives(own.job, "NODE")
        return own

    return protected


def assert_trains_on(own, reference):
    assert own.job.step == 3
    take_step(own)
    train(reference, adamw(reference), 4)
    assert_matches(own.job, reference)


@pytest.mark.parametrize(("nodes", "lost"), [("abb", [0]), ("abb", [1, 2]), ("aabc", [0, 1])])
def test_new_daemons_fill_themselves_from_the_standbys(protected, tmp_path, nodes, lost):
    reference = wide_mlp()
    with HandCluster(tmp_path, nodes) as cluster:
        own = protected(cluster, reference)
        for shard in lost:
            cluster.kill(shard)
        for shard in lost:
            cluster.replace(shard)
        assert_trains_on(own, reference)
        assert "from the standbys" in cluster.daemons[0].log()
        cluster.wait_until_it_survives(own.job, "NODE")


def test_a_standby_has_frozen_weights_writes_and_16_bit_weights(protected, tmp_path):
    model = wide_mlp().to(torch.bfloat16)
    model[2].weight.requires_grad_(False)
    with HandCluster(tmp_path, "ab") as cluster:
        own = protected(cluster, model)
        own.model.load_state_dict(wide_mlp().state_dict())
        cluster.wait_until_it_survives(own.job, "NODE")
        take_step(own)
        before = own.job.state_dict(), own.optimizer.state_dict()["state"]
        for shard in (0, 1):
            cluster.kill(shard)
            cluster.replace(shard)
            assert_equal((own.job.state_dict(), own.optimizer.state_dict()["state"]), before)
            cluster.wait_until_it_survives(own.job, "NODE")


def test_a_job_outlives_the_default_snapshot_directory(attach, tmp_path):
    reference = wide_mlp()
    reference[2].weight.requires_grad_(False)
    with HandCluster(tmp_path, "ab", shares_snapshots=False) as cluster:
        own = trainer(attach, reference, adamw, address=cluster.address)
        train(own.model, own.optimizer, 3)
        wait_until(lambda: "set --snapshot-dir" in cluster.ctl.job(own.job.name)["why_not_more"])
        cluster.kill(0)
        shutil.rmtree(cluster.daemons[0].data_dir)
        cluster.replace(0)
        assert_trains_on(own, reference)
        assert cluster.ctl.json("snapshot", "verify", own.job.name)["step"] == 3


def test_shards_wait_out_a_shard_0_with_the_wrong_snapshot_directory(protected, tmp_path):
    reference = wide_mlp()
    with HandCluster(tmp_path, "ab") as cluster:
        own = protected(cluster, reference)
        cluster.kill(0)
        with Daemon(tmp_path / "mistaken", f"--listen={cluster.address}", "--shards=2"):
            wait_until(lambda: "check --snapshot-dir" in cluster.daemons[1].log())
        cluster.replace(0)
        assert_trains_on(own, reference)


def test_a_standby_outlives_its_connection_to_the_primary(protected, tmp_path):
    reference = wide_mlp()
    with HandCluster(tmp_path, "ab") as cluster:
        cluster.daemons[1].process.terminate()
        cluster.daemons[1].process.wait()
        with Proxy(own_address := cluster.daemons[1].address) as proxy:
            cluster.replace(1, f"--listen={own_address}", f"--advertise={proxy.address}")
            own = protected(cluster, reference)
            take_step(own)
            proxy.cut()
            take_step(own)
            assert cluster.ctl.job(own.job.name)["survives"] == "NODE"
            assert cluster.daemons[0].log().count("shard 1 has a standby") == 1


def test_a_resize_goes_on_without_the_lost_node(protected, tmp_path):
    reference = wide_mlp()
    with HandCluster(tmp_path, "abc") as cluster:
        own = protected(cluster, reference)
        cluster.kill(2)
        wait_until(lambda: "shard 2 was lost" in cluster.daemons[0].log())
        cluster.ctl.text("resize", 2)
        assert_trains_on(own, reference)


def test_a_resize_does_not_wait_for_a_node_that_is_silent(protected, tmp_path):
    reference = wide_mlp()
    with HandCluster(tmp_path, "abcc") as cluster:
        own = protected(cluster, reference)
        with paused(cluster.daemons[2].process.pid), paused(cluster.daemons[3].process.pid):
            cluster.ctl.text("--timeout=30", "resize", 2)  # A keepalive takes longer.
        assert_trains_on(own, reference)


def test_a_resize_waits_for_a_silent_shard_that_has_no_standby(attach, tmp_path):
    reference = wide_mlp()
    with HandCluster(tmp_path, "aa") as cluster:
        own = trainer(attach, reference, adamw, address=cluster.address)
        train(own.model, own.optimizer, 3)
        with paused(cluster.daemons[1].process.pid):
            cluster.ctl.error("--timeout=3", "resize", 1)
        assert_trains_on(own, reference)


def test_a_shard_that_was_replaced_while_it_was_frozen_exits(protected, tmp_path):
    reference = wide_mlp()
    with HandCluster(tmp_path, "ab") as cluster:
        own = protected(cluster, reference)
        old = cluster.daemons[1]
        with paused(old.process.pid):
            cluster.replace(1)
            wait_until(lambda: "from the standbys" in cluster.daemons[0].log())
        assert old.process.wait(60) == 1
        assert "this daemon has been replaced" in old.log()
        assert_trains_on(own, reference)


@pytest.mark.parametrize(("nodes", "pause"), [("ab", 0), ("aa", 4)])
def test_a_second_daemon_displaces_none_that_answers_or_has_the_only_copy(
    attach, tmp_path, nodes, pause
):
    reference = wide_mlp()
    with HandCluster(tmp_path, nodes) as cluster:
        own = trainer(attach, reference, adamw, address=cluster.address)
        train(own.model, own.optimizer, 3)
        first = cluster.daemons[1]
        cluster.replace(1)
        wait_until(lambda: "waiting for the coordinator" in cluster.daemons[1].log())
        with paused(first.process.pid):
            time.sleep(pause)
        assert_trains_on(own, reference)
        assert cluster.ctl.json("status")["epoch"] == 1


def test_a_new_shard_0_learns_of_a_resize_and_waits_for_a_late_shard(protected, tmp_path):
    reference = wide_mlp()
    with HandCluster(tmp_path, "abc") as cluster:
        own = protected(cluster, reference)
        with paused(cluster.daemons[2].process.pid):
            cluster.kill(0)
            cluster.replace(0, shards=2)
            wait_until(lambda: len(cluster.ctl.json("status")["shards"]) == 3)
        assert_trains_on(own, reference)


def test_a_stop_saves_a_job_that_a_resize_could_not(protected, tmp_path, disk):
    with HandCluster(tmp_path, "abc") as cluster:
        own = protected(cluster, wide_mlp())
        own.job.close()
        cluster.kill(2)
        wait_until(lambda: "shard 2 was lost" in cluster.daemons[0].log())
        with disk.fault("full"):
            assert "stays in memory until it can be saved" in cluster.ctl.error("resize", 2)
        cluster.daemons[0].process.terminate()
        assert cluster.daemons[0].process.wait(60) == 0
        assert (tmp_path / "snapshots/jobs" / own.job.name / "snapshots/auto-3.json").exists()


def test_an_unloaded_job_leaves_the_memory_to_a_lost_shard(attach, protected, tmp_path):
    reference = wide_mlp()
    larger = torch.nn.Linear(2048, 5000)
    with HandCluster(tmp_path, "ab", "--memory-limit=26MiB") as cluster:
        attach(larger, address=cluster.address, name="a").close()
        own = protected(cluster, reference)
        assert cluster.ctl.job("a")["phase"] == "unloaded"
        cluster.kill(0)
        cluster.replace(0)
        assert_trains_on(own, reference)
        assert "cannot use its standbys" not in cluster.daemons[0].log()


@pytest.mark.parametrize("nodes", ["aa", "ab"])
def test_a_kill_in_the_middle_of_a_write_costs_no_step(attach, tmp_path, nodes):
    reference = wide_mlp()
    with HandCluster(tmp_path, nodes) as cluster, Proxy(cluster.address) as proxy:
        own = trainer(attach, reference, adamw, address=cluster.address)
        train(own.model, own.optimizer, 3)
        # The write waits until this reader has heard of it, which it never does.
        attach(wide_mlp(), address=proxy.address, resume=True)
        proxy.cut(only_the_client=True)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            write = pool.submit(own.model.load_state_dict, reference.state_dict())
            wait_until(lambda: cluster.ctl.job(own.job.name)["why_not_more"].startswith("a write"))
            cluster.kill(1)
            cluster.restart(1)
            concurrent.futures.wait([write], DEADLINE)
        assert cluster.ctl.json("status", "--wait")["jobs"][0]["step"] == 3


def test_losing_a_shard_with_its_standby_is_announced(protected, tmp_path):
    with HandCluster(tmp_path, "ab") as cluster:
        own = protected(cluster, wide_mlp())
        for act in (cluster.kill, cluster.replace):
            act(0)
            act(1)
        with pytest.raises(paramd.StepAborted, match="from step 3 to its snapshot of step 0"):
            own.job.state_dict()


def test_a_job_without_room_for_standbys_runs_and_says_so(attach, tmp_path):
    reference = wide_mlp()
    with HandCluster(tmp_path, "ab", "--memory-limit=16MiB") as cluster:
        own = trainer(attach, reference, adamw, address=cluster.address)
        train(own.model, own.optimizer, 3)
        report = cluster.ctl.text("status")
        assert "survives killed daemons, but no lost node: no daemon on another node has" in report
        assert_trains_on(own, reference)


def test_standbys_give_way_to_another_job(attach, protected, tmp_path):
    reference = wide_mlp()
    with HandCluster(tmp_path, "ab", "--memory-limit=26MiB") as cluster:
        own = protected(cluster, reference)
        other = trainer(attach, reference, adamw, address=cluster.address, name="other")
        assert cluster.ctl.job(own.job.name)["survives"] == "DAEMON"
        other.job.close()
        cluster.ctl.text("job", "delete", "other")
        cluster.wait_until_it_survives(own.job, "NODE")
        assert_trains_on(own, reference)


def test_one_node_has_no_standbys_and_says_so(attach, ctl):
    model, optimizer, job, _ = trainer(attach, wide_mlp())
    assert ctl.job(job.name)["survives"] == "CLUSTER"
    train(model, optimizer, 1)
    expected = f"{job.name}: survives killed daemons, but no lost node: all shards are on one node"
    assert expected in ctl.text("status")
    assert [shard["standby_bytes"] for shard in ctl.json("status")["shards"]] == [0, 0]

"""Snapshots in the background: schedules, the copy budget, and disks that fail."""

import concurrent.futures
import copy
import os
import pty
import signal
import subprocess
import time

import pytest
import torch

import paramd
from faults import restart_shards
from paramctl import PARAMCTL, run
from support import (
    DEADLINE,
    adamw,
    assert_equal,
    assert_matches,
    mlp,
    train,
    trainer,
    wait_until,
    wide_mlp,
)


@pytest.fixture
def daemon_args():
    return []


@pytest.fixture
def cluster(disk, daemon_args):
    with paramd.LocalCluster(2, daemon_args=daemon_args) as cluster:
        yield cluster


def files_of(cluster, job):
    return set((cluster.data_dir / "snapshots" / "jobs" / job.name / "files").iterdir())


def wait_until_idle(ctl, job):
    wait_until(lambda: ctl.job(job.name)["phase"] == "ready")


def test_steps_go_on_while_a_snapshot_is_written_and_do_not_leak_into_it(attach, ctl, disk):
    reference = wide_mlp()
    model, optimizer, job, _ = trainer(attach, reference, adamw)
    train(model, optimizer, 2)
    at_the_cut = job.state_dict()
    with disk.fault("stall-writes"):
        assert job.snapshot("cut", wait=False).step == 2
        train(model, optimizer, range(2, 5))
        wait_until(disk.has_stalled)
        status = ctl.job(job.name)
        assert (status["phase"], status["head"]) == ("snapshotting", "auto-0")
        assert [each["activity"] for each in status["progress"]] == ["saving"]
    job.restore("cut")
    assert_equal(job.state_dict(), at_the_cut)
    train(model, optimizer, range(2, 4))
    train(reference, adamw(reference), 4)
    assert_matches(job, reference)


@pytest.mark.parametrize(
    ("verb", "fault", "activity"),
    [("create", "stall-writes", b"saving"), ("restore", "stall-reads", b"verifying")],
)
def test_a_terminal_shows_progress(attach, cluster, disk, verb, fault, activity):
    model, optimizer, job, _ = trainer(attach, large_layer())
    train(model, optimizer, 1)
    screen, terminal = pty.openpty()
    command = [PARAMCTL, "--address", cluster.address, "snapshot", verb, job.name]
    with disk.fault(fault):
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=terminal)
        os.close(terminal)
        shown = b""
        while activity not in shown:
            shown += os.read(screen, 4096)
    assert process.wait(DEADLINE) == 0
    os.close(screen)
    assert b"%" in shown


def large_layer():
    """More on each shard than the writer's buffers hold."""
    return torch.nn.Sequential(torch.nn.Linear(8, 600_000), torch.nn.Linear(600_000, 4))


@pytest.mark.parametrize("daemon_args", [["--snapshot-memory", "1MiB"]])
def test_past_the_copy_budget_the_update_waits_for_the_disk(attach, disk):
    model, optimizer, job, _ = trainer(attach, large_layer(), adamw)
    train(model, optimizer, 1)
    at_the_cut = job.state_dict()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        with disk.fault("stall-writes"):
            job.snapshot("cut", wait=False)
            trained = pool.submit(train, model, optimizer, range(1, 3))
            with pytest.raises(TimeoutError):
                trained.result(2)
        trained.result(DEADLINE)
    job.restore("cut")
    assert_equal(job.state_dict(), at_the_cut)


@pytest.mark.parametrize("daemon_args", [["--snapshot-memory", "1MiB", "--disk-timeout", "3"]])
def test_a_stuck_disk_fails_the_snapshot_and_frees_the_steps(attach, cluster, ctl, disk):
    model, optimizer, job, _ = trainer(attach, large_layer(), adamw)
    train(model, optimizer, 1)
    files = files_of(cluster, job)
    with disk.fault("stall-writes"):
        job.snapshot("stuck", wait=False)
        train(model, optimizer, range(1, 4))
        wait_until(lambda: "too slow" in ctl.job(job.name)["snapshot_error"])
        with pytest.raises(paramd.Error, match="disk"):
            job.snapshot("stuck-too")
    wait_until(lambda: files_of(cluster, job) == files)
    # It is refused until the stuck writes have returned.
    command = ("--address", cluster.address, "snapshot", "create", job.name, "stuck")
    wait_until(lambda: run(*command).returncode == 0)
    assert ctl.snapshots(job.name) == ["auto-0", "stuck"]
    assert ctl.job(job.name)["snapshot_error"] == ""


def test_a_full_disk_fails_the_snapshot_and_harms_nothing_else(attach, cluster, ctl, disk):
    reference = wide_mlp()
    model, optimizer, job, _ = trainer(attach, reference, adamw, snapshot_every_steps=3)
    train(model, optimizer, 1)
    job.snapshot("earlier")
    files = files_of(cluster, job)
    with disk.fault("full"):
        train(model, optimizer, range(1, 3))
        wait_until(lambda: "'auto-3' failed" in ctl.job(job.name)["snapshot_error"])
        assert "No space left" in ctl.text("status")
        with pytest.raises(paramd.Error, match=r"\.safetensors.*No space left"):
            job.snapshot("later")
        assert "goes on at its old size" in ctl.error("resize", 1)
        train(model, optimizer, range(3, 5))
        assert files_of(cluster, job) == files
    assert ctl.json("snapshot", "verify", job.name)["name"] == "earlier"
    train(reference, adamw(reference), 5)
    assert_matches(job, reference)


def test_a_job_that_cannot_be_saved_is_not_created(attach, ctl, disk, job_name):
    model = mlp()
    with disk.fault("full"), pytest.raises(paramd.Error, match=r"was not created.*No space left"):
        attach(model)
    wait_until(lambda: ctl.job(job_name) is None)
    assert_matches(attach(copy.deepcopy(model)), model)


@pytest.mark.parametrize("shard", [0, 1])
def test_a_kill_during_a_snapshot_leaves_the_one_before(attach, cluster, ctl, disk, shard):
    model, optimizer, job, _ = trainer(attach, wide_mlp(), adamw)
    train(model, optimizer, 1)
    job.snapshot("before")
    files = files_of(cluster, job)
    train(model, optimizer, [1])
    with disk.fault("stall-writes"):
        job.snapshot("torn", wait=False)
        wait_until(disk.has_stalled)
        restart_shards(cluster, [shard], signal.SIGKILL)
    wait_until_idle(ctl, job)
    assert (ctl.job(job.name)["step"], ctl.job(job.name)["head"]) == (2, "before")
    assert ctl.snapshots(job.name) == ["auto-0", "before"]
    wait_until(lambda: files_of(cluster, job) == files)


def test_the_time_between_snapshots_follows_what_they_cost(attach, ctl, disk):
    model, optimizer, job, _ = trainer(attach, mlp())
    assert ctl.job(job.name)["snapshot_every_seconds"] == 30
    train(model, optimizer, 1)
    with disk.fault("stall-writes"):
        job.snapshot("slow", wait=False)
        wait_until(disk.has_stalled)
        time.sleep(1)
    wait_until_idle(ctl, job)
    status = ctl.job(job.name)
    assert status["snapshot_seconds"] > 1
    expected = min(900, status["snapshot_seconds"] / 0.02)
    assert status["snapshot_every_seconds"] == pytest.approx(expected, rel=0.01)

    job.close()
    trainer(attach, mlp(), resume=True, snapshot_every_seconds=5000)
    assert ctl.job(job.name)["snapshot_every_seconds"] == 5000


def test_retention_keeps_the_latest_automatic_snapshots_and_all_named_ones(attach, cluster, ctl):
    model, optimizer, job, _ = trainer(attach, mlp(), snapshot_every_steps=2, keep_snapshots=3)
    for step in range(9):
        train(model, optimizer, [step])
        if step == 0:
            job.snapshot("named")
        wait_until_idle(ctl, job)
    assert ctl.snapshots(job.name) == ["named", "auto-4", "auto-6", "auto-8"]
    assert len(files_of(cluster, job)) == 4 * 2


@pytest.mark.parametrize("daemon_args", [["--snapshot-every-seconds", "0.3"]])
def test_snapshots_by_time_skip_a_job_that_has_not_changed(attach, ctl):
    model, optimizer, job, _ = trainer(attach, mlp())
    train(model, optimizer, 1)
    wait_until(lambda: ctl.job(job.name)["head"] == "auto-1")
    time.sleep(1)
    assert ctl.snapshots(job.name) == ["auto-0", "auto-1"]


def test_frozen_weights_are_stored_once(attach, cluster):
    reference = wide_mlp()
    reference[2].requires_grad_(False)
    reference[4].requires_grad_(False)
    model, optimizer, job, _ = trainer(attach, reference, adamw)
    for step in range(3):
        train(model, optimizer, [step])
        size = job.snapshot(f"after-{step}").bytes
        job.load_state_dict({"6.bias": torch.zeros(4)}, strict=False)
    assert sum(path.stat().st_size for path in files_of(cluster, job)) < 1.2 * size


def test_a_weights_only_snapshot_is_small_and_never_the_head(attach, ctl):
    model, optimizer, job, _ = trainer(attach, wide_mlp(), adamw)
    train(model, optimizer, 1)
    whole = job.snapshot("whole")
    train(model, optimizer, [1])
    best = job.state_dict()
    assert job.snapshot("best", weights_only=True).bytes == pytest.approx(whole.bytes / 3, 0.01)
    assert ctl.job(job.name)["head"] == "whole"
    train(model, optimizer, [2])
    with pytest.raises(paramd.Error, match="weights_only=True"):
        job.restore("best")
    job.restore("best", weights_only=True)
    assert job.step == 3
    assert_equal(job.state_dict(), best)

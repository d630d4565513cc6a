import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import paramd
from paramctl import Paramctl
from paramd._cluster.status import StallTimer
from paramd._native import usable_memory_bytes
from support import (
    DEADLINE,
    adamw,
    assert_matches,
    in_processes,
    mlp,
    process_context,
    train,
    trainer,
    wait_until,
)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_closing_leaves_no_daemon_and_no_temporary_folder():
    with paramd.LocalCluster(3) as cluster:
        pids = cluster.pids
        assert len(pids) == 3
        assert all(map(is_running, pids))
        # A terminal signals its foreground process group.
        assert os.getpgid(0) not in map(os.getpgid, pids)
    cluster.close()
    assert not any(map(is_running, pids))
    with pytest.raises(paramd.Error, match="the cluster is closed"):
        cluster.resize(4)
    assert not cluster.data_dir.exists()


@pytest.mark.parametrize("shard", [0, 1])
def test_a_killed_shard_is_restarted_with_its_memory(attach, shard):
    reference = mlp()
    with paramd.LocalCluster(2) as cluster:
        address, victim = cluster.address, cluster.pids[shard]
        model, optimizer, job, _ = trainer(attach, reference, adamw, address=address)
        train(model, optimizer, 2)
        job.close()
        os.kill(victim, signal.SIGKILL)
        wait_until(lambda: cluster.pids[shard] != victim)
        cluster.wait_until_ready()
        assert cluster.address == address
        model, optimizer, job, _ = trainer(attach, mlp(), adamw, address=address, resume=True)
        assert job.step == 2
        train(model, optimizer, range(2, 4))
        train(reference, adamw(reference), 4)
        assert_matches(job, reference)


def test_daemon_arguments_are_passed_on_and_a_fallback_is_logged(attach, caplog):
    with paramd.LocalCluster(1, daemon_args=["--transports", "grpc"]) as cluster:
        (route,) = attach(mlp(), address=cluster.address).routes
    assert route.transport == "grpc"
    assert route.fallback_reason
    assert [record.name for record in caplog.records] == ["paramd"]
    assert route.fallback_reason in caplog.text


def test_every_shard_listens_on_the_given_host(attach):
    with paramd.LocalCluster(2, host="127.0.0.2") as cluster:
        shards = Paramctl(cluster).json("status")["shards"]
        addresses = [cluster.address, *(shard["address"] for shard in shards)]
        assert [address.split(":")[0] for address in addresses] == ["127.0.0.2"] * 3
        attach(mlp(), address=cluster.address).close()
    with pytest.raises(ValueError, match="trainers can connect to"):
        paramd.LocalCluster(host="0.0.0.0")


def test_closing_without_saving_leaves_a_job_at_its_last_snapshot(attach, tmp_path, job_name):
    with paramd.LocalCluster(1, tmp_path) as cluster:
        model, optimizer, job, _ = trainer(attach, mlp(), address=cluster.address)
        train(model, optimizer, 1)
        job.snapshot("safe")
        train(model, optimizer, 1)
        job.close()
        cluster.close(save=False)
    with paramd.LocalCluster(1, tmp_path) as cluster:
        assert Paramctl(cluster).job(job_name)["step"] == 1


def test_the_daemons_together_count_on_no_more_memory_than_there_is(ctl):
    limits = [shard["limit_bytes"] for shard in ctl.json("status")["shards"]]
    assert sum(limits) == pytest.approx(0.9 * usable_memory_bytes())


def test_bad_start_gives_the_daemons_reason():
    children = psutil.Process().children()
    with pytest.raises(paramd.Error, match="no-such-option"):
        paramd.LocalCluster(daemon_args=["--no-such-option"])
    assert psutil.Process().children() == children
    with pytest.raises(ValueError, match="at least one shard"):
        paramd.LocalCluster(0)


def test_crash_loop_ends_in_an_error(tmp_path):
    cluster = paramd.LocalCluster(1, tmp_path)
    shutil.rmtree(tmp_path / "shard-0")
    (tmp_path / "shard-0").write_text("a file where the folder should be")
    victim = cluster.pids[0]
    os.kill(victim, signal.SIGKILL)
    wait_until(lambda: not is_running(victim))
    with pytest.raises(paramd.Error, match=r"keeps crashing.*shard-0"):
        cluster.wait_until_ready()
    with pytest.raises(paramd.Error, match="keeps crashing"):
        cluster.close()


def test_a_spare_that_keeps_crashing_costs_the_jobs_nothing(attach, tmp_path, job_name):
    cluster = paramd.LocalCluster(2, tmp_path)
    cluster.resize(1)
    model, optimizer, job, _ = trainer(attach, mlp(), address=cluster.address)
    train(model, optimizer, 2)
    job.close()
    shutil.rmtree(tmp_path / "shard-1")
    (tmp_path / "shard-1").write_text("a file where the folder should be")
    os.kill(cluster.pids[1], signal.SIGKILL)
    cluster._supervisor.join(DEADLINE)
    with pytest.raises(paramd.Error, match="keeps crashing"):
        cluster.close()
    with paramd.LocalCluster(1, tmp_path) as cluster:
        assert Paramctl(cluster).job(job_name)["step"] == 2


def own_a_cluster_and_fork(data_dir, connection):
    cluster = paramd.LocalCluster(2, data_dir)
    if (worker := os.fork()) == 0:
        time.sleep(DEADLINE)
        os._exit(0)
    connection.send((cluster.pids, worker))
    signal.pause()


def test_daemons_stop_when_their_parent_is_killed_even_if_its_fork_lives(tmp_path):
    context = process_context()
    ours, theirs = context.Pipe()
    parent = context.Process(target=own_a_cluster_and_fork, args=(tmp_path, theirs), daemon=True)
    parent.start()
    assert ours.poll(DEADLINE)
    daemons, worker = ours.recv()
    parent.kill()
    try:
        wait_until(lambda: not any(map(is_running, daemons)))
    finally:
        os.kill(worker, signal.SIGKILL)
        parent.join()


@pytest.mark.slow
def test_minimal_example_learns_and_exits_cleanly():
    example = Path(__file__).parents[3] / "examples" / "minimal.py"
    result = subprocess.run(
        [sys.executable, example], capture_output=True, text=True, timeout=DEADLINE
    )
    assert (result.returncode, result.stderr) == (0, "")
    losses = [float(line.split()[-1]) for line in result.stdout.splitlines()]
    assert losses[-1] < losses[0] / 10


def fork_trainers():
    def run_rank(rank):
        model = mlp()
        optimizer = adamw(model)
        with paramd.attach(
            model, optimizer, name="forked", address=cluster.address, rank=rank, world_size=2
        ):
            train(model, optimizer, 2, rank, 2)

    with paramd.LocalCluster() as cluster:
        in_processes(run_rank, [(0,), (1,)], multiprocessing.get_context("fork"))


def test_process_that_only_owns_a_cluster_can_fork_trainers():
    in_processes(fork_trainers, [()])


def test_a_failed_save_leaves_the_daemons_trying(attach, tmp_path, job_name, disk):
    with paramd.LocalCluster(2, tmp_path / "data") as cluster:
        model, optimizer, job, _ = trainer(attach, mlp(), address=cluster.address)
        train(model, optimizer, 3)
        job.close()
        with disk.fault("full"), pytest.raises(paramd.Error, match=r"No space.*keep the jobs"):
            cluster.close()
        assert all(map(is_running, cluster.pids))
        cluster.close()
    assert not any(map(is_running, cluster.pids))
    assert [path.stat().st_mode & 0o077 for path in cluster.data_dir.glob("*.log")] == [0, 0]
    with paramd.LocalCluster(1, tmp_path / "data") as cluster:
        assert Paramctl(cluster).job(job_name)["step"] == 3


def test_only_a_wait_without_moving_bytes_times_out(monkeypatch):
    def has_stalled(seconds, done_bytes):
        monkeypatch.setattr(time, "monotonic", lambda: seconds)
        status = {"jobs": [{"name": "run", "progress": [{"done_bytes": done_bytes}]}]}
        return progress.has_stalled(status)

    with monkeypatch.context() as monkeypatch:
        monkeypatch.setattr(time, "monotonic", lambda: 0)
        progress = StallTimer(timeout=600)
        moments = [(500, 1), (1000, 2), (1500, 3), (2000, 3), (2101, 3)]
        assert [has_stalled(*each) for each in moments] == [False, False, False, False, True]

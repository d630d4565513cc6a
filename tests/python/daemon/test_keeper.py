"""A dead daemon's memory reaches its successor, nobody else, and never leaks for good."""

import signal
import subprocess

import psutil
import pytest

import paramd
from daemons import PARAMD, Daemon, as_user, run_paramd, the_complaint
from faults import restart_shards
from hand_cluster import HandCluster
from paramctl import Paramctl
from support import mlp, train, trainer, wait_until


def keepers_of(pid):
    return [each for each in psutil.Process(pid).children() if is_running(each)]


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def holds_memory(process):
    return process.num_fds() > 6  # It has its standard files, a folder and two sockets anyway.


@pytest.fixture
def two_steps(attach):
    """Leaves a job at step 2, with a head of step 0."""

    def two_steps(cluster):
        model, optimizer, job, _ = trainer(attach, mlp(), address=cluster.address)
        train(model, optimizer, 2)
        job.close()

    return two_steps


def step_after_restart(cluster):
    cluster.restart(0)
    (job,) = cluster.ctl.json("status", "--wait")["jobs"]
    return job["step"]


def test_memory_that_nobody_comes_back_for_is_freed(two_steps, tmp_path):
    with HandCluster(tmp_path, "a", "--keep-memory-seconds=0.5") as cluster:
        two_steps(cluster)
        (keeper,) = keepers_of(cluster.daemons[0].process.pid)
        cluster.kill(0)
        wait_until(lambda: not is_running(keeper))
        assert step_after_restart(cluster) == 0


@pytest.mark.parametrize("folder", ["temporary", "saved", "unsaved"])
def test_a_closed_cluster_leaves_no_keeper(two_steps, tmp_path, folder):
    cluster = paramd.LocalCluster(2, None if folder == "temporary" else tmp_path)
    two_steps(cluster)
    keepers = [keeper for pid in cluster.pids for keeper in keepers_of(pid)]
    assert len(keepers) == 2
    restart_shards(cluster, [0], signal.SIGKILL)  # That keeper is now another daemon's child.
    cluster.close(save=folder == "saved")
    wait_until(lambda: not any(map(is_running, keepers)))


def test_a_deleted_job_leaves_the_keeper(two_steps, tmp_path, job_name):
    with HandCluster(tmp_path, "a") as cluster:
        two_steps(cluster)
        (keeper,) = keepers_of(cluster.daemons[0].process.pid)
        wait_until(lambda: holds_memory(keeper))
        cluster.ctl.text("job", "delete", job_name)
        wait_until(lambda: not holds_memory(keeper))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_keeper_is_replaced(two_steps, tmp_path, how):
    with HandCluster(tmp_path, "a") as cluster:
        two_steps(cluster)
        pid = cluster.daemons[0].process.pid
        (keeper,) = keepers_of(pid)
        keeper.send_signal(how)
        wait_until(lambda: any(each != keeper and holds_memory(each) for each in keepers_of(pid)))
        cluster.kill(0)
        assert step_after_restart(cluster) == 2


def test_a_sidecar_takes_over_from_the_daemons_own_keeper(two_steps, tmp_path):
    with HandCluster(tmp_path, "a") as cluster:
        two_steps(cluster)
        daemon = cluster.daemons[0]
        (own,) = keepers_of(daemon.process.pid)
        with subprocess.Popen([PARAMD, "--keeper", f"--data-dir={daemon.data_dir}"]) as sidecar:
            try:
                wait_until(lambda: not is_running(own))
                cluster.kill(0)
                assert step_after_restart(cluster) == 2
                assert keepers_of(cluster.daemons[0].process.pid) == []
                cluster.daemons[0].process.terminate()
                sidecar.terminate()
                assert (cluster.daemons[0].process.wait(60), sidecar.wait(60)) == (0, 0)
            finally:
                sidecar.kill()


def test_a_daemon_with_another_index_refuses_and_leaves_the_memory(two_steps, tmp_path):
    with HandCluster(tmp_path, "a") as cluster:
        two_steps(cluster)
        cluster.kill(0)
        mistaken = ["--shard-index=1", f"--coordinator={cluster.address}", "--listen=127.0.0.1:0"]
        result = run_paramd(f"--data-dir={cluster.daemons[0].data_dir}", *mistaken)
        assert "it had --shard-index 0" in the_complaint(result)
        assert step_after_restart(cluster) == 2


def test_another_user_gets_no_memory(two_steps, tmp_path):
    with HandCluster(tmp_path, "a") as cluster:
        two_steps(cluster)
        cluster.kill(0)
        own = [f"--data-dir={cluster.daemons[0].data_dir}", "--listen=127.0.0.1:0"]
        command = [*as_user(65534), PARAMD, *own]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert "another user's" in the_complaint(result)
        assert step_after_restart(cluster) == 2


def test_another_cluster_in_the_data_directory_gets_no_job(two_steps, tmp_path):
    with HandCluster(tmp_path, "a") as cluster:
        two_steps(cluster)
        (keeper,) = keepers_of(cluster.daemons[0].process.pid)
        cluster.kill(0)
        data_dir = cluster.daemons[0].data_dir
        (data_dir / "catalog").rename(tmp_path / "catalog")
        with Daemon(data_dir.parent, f"--snapshot-dir={tmp_path / 'other'}") as other:
            assert Paramctl(other).json("status", "--wait")["jobs"] == []
            wait_until(lambda: not holds_memory(keeper))

"""Real daemons on a full or shared disk. tests/cc/simulation tries each operation and fault."""

import contextlib
import os
import subprocess

import pytest

from daemons import Daemon, run_paramd, the_complaint
from paramctl import Paramctl
from support import DEADLINE, mlp, train, trainer, wait_until


@pytest.fixture
def volume(tmp_path):
    folder = tmp_path / "volume"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode != 0:
        pytest.skip("this user cannot mount a small file system")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(volume):
    with contextlib.suppress(OSError), (volume / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def test_a_full_volume_costs_no_step(attach, job_name, tmp_path, volume):
    folders = [f"--data-dir={volume}/data", f"--snapshot-dir={volume}/snapshots"]
    with Daemon(tmp_path, *folders) as daemon:
        model, optimizer, job, _ = trainer(attach, mlp(), address=daemon.address)
        fill(volume)
        while "kept in memory" not in daemon.log():
            assert job.step < 1000
            train(model, optimizer, 10)
        train(model, optimizer, 1)
        steps = job.step
        job.close()
        daemon.process.terminate()
        wait_until(lambda: "not stopping yet" in daemon.log())
        (volume / "filler").unlink()
        assert daemon.process.wait(DEADLINE) == 0
    fill(volume)
    with Daemon(tmp_path, *folders) as daemon:
        (status,) = Paramctl(daemon).json("status", "--wait")["jobs"]
        assert (status["name"], status["phase"], status["step"]) == (job_name, "ready", steps)


def test_a_snapshot_directory_is_private_and_has_one_owner(attach, job_name, tmp_path):
    snapshots = tmp_path / "mount" / "snapshots"
    flags = ["--listen=127.0.0.1:0", f"--snapshot-dir={snapshots}"]
    with Daemon(tmp_path / "first", *flags) as first:
        attach(mlp(), address=first.address).close()
        second = run_paramd(*flags, f"--data-dir={tmp_path}/second")
        assert "another running cluster owns" in the_complaint(second)
        for path in (tmp_path / "first/data", snapshots, *snapshots.rglob("*")):
            assert path.stat().st_mode & 0o077 == 0, path

    os.rename(tmp_path / "mount", tmp_path / "away")
    unmounted = run_paramd(*flags, f"--data-dir={tmp_path}/first/data")
    assert "is not this cluster's snapshot directory" in the_complaint(unmounted)
    os.rename(tmp_path / "away", tmp_path / "mount")

    with Daemon(tmp_path / "successor", *flags) as successor:
        jobs = Paramctl(successor).json("status", "--wait")["jobs"]
        assert [job["name"] for job in jobs] == [job_name]

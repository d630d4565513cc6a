"""paramctl and readers find local clusters and their jobs without an address."""

import contextlib
import json
import os
import shutil
import signal
import subprocess

import pytest

import paramd
from monitoring import do_without, program
from namespaces import Namespace
from paramctl import PARAMCTL, Paramctl, run, the_error
from paramd._cluster import Listing, make_credentials
from support import assert_equal, mlp, sgd, train

pytestmark = pytest.mark.usefixtures("registry")


def output(*words):
    result = run(*words)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def listed_jobs():
    return [job["name"] for job in json.loads(output("--json", "job", "list"))["jobs"]]


def make_job(cluster, name, **options):
    model = mlp()
    optimizer = sgd(model)
    with paramd.attach(model, optimizer, name=name, address=cluster.address, **options) as job:
        train(model, optimizer, 1)
        return job.state_dict()


def test_each_command_finds_the_cluster_that_has_its_job(tmp_path):
    keys = tmp_path / "keys"
    secured = make_credentials(keys, [])
    with (
        paramd.LocalCluster(1) as plain,
        paramd.LocalCluster(1, daemon_args=secured, credentials=keys) as locked,
    ):
        make_job(plain, "twin")
        make_job(plain, "tuning-0123abcd")
        make_job(locked, "twin", credentials=keys)
        weights = make_job(locked, "secret", credentials=keys)

        assert listed_jobs() == ["tuning-0123abcd", "twin", "secret", "twin"]
        assert {f"== {plain.address}", f"== {locked.address}"} < set(output("status").splitlines())
        assert "of job 'tuning-0123abcd'" in output("snapshot", "create", "tuning", "best")
        assert "did you mean 'best'?" in the_error(run("snapshot", "verify", "tuning", "bets"))
        assert "did you mean 'secret'?" in the_error(run("job", "history", "secert"))
        with paramd.attach(mlp(), name="secret", resume=True) as reader:
            assert_equal(reader.state_dict(), weights)
        with pytest.raises(paramd.Error, match="did you mean 'secret'"):
            paramd.attach(mlp(), name="secert", resume=True)

        for words in (["--json", "status"], ["job", "delete", "twin"]):
            refusal = the_error(run(*words))
            assert plain.address in refusal and locked.address in refusal
        output("job", "delete", "twin", "--address", plain.address)

        # A silent cluster may have a job of the same name, which matters only before a loss.
        os.kill(plain.pids[0], signal.SIGSTOP)
        try:
            assert "may have a job 'twin'" in the_error(run("job", "delete", "twin", "--timeout=1"))
            assert "GRAD NORM" in output("job", "history", "twin", "--timeout=1")
        finally:
            os.kill(plain.pids[0], signal.SIGCONT)
        plain.close()
        assert listed_jobs() == ["secret", "twin"]
        assert json.loads(output("--json", "status", "--wait"))["ready"]
    assert "no run of yours was found" in the_error(run("status", "--timeout=0.1"))


def test_a_runs_name_finds_the_job_that_its_script_has_named(attach, job_name):
    with paramd.LocalCluster(1) as cluster:
        make_job(cluster, "earlier")
        cluster._listing.show(cluster.address, "", "run-7")
        assert "'run-7' is not training any job" in the_error(run("job", "delete", "run-7"))
        model = mlp()
        with attach(model, sgd(model), address=cluster.address):
            assert f"of job '{job_name}'" in output("snapshot", "create", "run-7")
        assert output("job", "list").startswith(f"== {cluster.address} (run 'run-7')\n")


def test_only_live_entries_in_a_private_folder_count(registry, cluster, caplog):
    listing = Listing()
    listing.show(cluster.address, "")
    (entry,) = registry.iterdir()
    assert (registry.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    # A copy is what a killed process leaves: the same file, with no lock on it.
    stale = registry / "0.cluster"
    stale.write_bytes(entry.read_bytes().replace(cluster.address.encode(), b"not an address"))
    (registry / "notes.txt").touch()
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    assert json.loads(output("--json", "status"))["ready"]
    assert set(registry.iterdir()) == {entry, registry / "notes.txt"}

    registry.chmod(0o770)
    assert "no run of yours was found" in the_error(run("status", "--timeout=0.1"))
    listing.show(cluster.address, "")
    assert f"paramctl will need --address {cluster.address}" in caplog.text
    assert "only this user can enter" in caplog.text


def test_the_daemon_at_the_default_address_comes_first(cluster, tmp_path):
    with paramd.LocalCluster(1, tmp_path / "run") as first:
        make_job(first, "twin")
    shutil.copytree(tmp_path / "run/snapshots/jobs", tmp_path / "daemon/snapshots/jobs")
    elsewhere = Listing()
    elsewhere.show(cluster.address, "")
    program("ip")
    try:
        network = Namespace()
    except PermissionError:
        do_without("only root can make a network namespace")
    network.ip("link set dev lo up")
    command = [PARAMCTL.with_name("paramd"), "--data-dir", tmp_path / "daemon", "--exit-with-stdin"]
    with (
        contextlib.closing(network),
        network.entered(),
        subprocess.Popen(command, stdin=subprocess.PIPE),
    ):
        output("status", "--wait")
        with paramd.LocalCluster(1, tmp_path / "run") as local:
            headings = [line for line in output("status").splitlines() if line.startswith("==")]
            assert headings == ["== 127.0.0.1:7070", f"== {local.address}"]
            status = json.loads(output("--json", "status"))
            assert status["shards"][0]["address"] == "127.0.0.1:7070"
            output("snapshot", "create", "twin", "here")
            assert "here" not in Paramctl(local).snapshots("twin")
            assert "several clusters" in the_error(run("snapshot", "restore", "twin", "here"))

"""A daemon keeps its jobs through signals, an unread log, and each of the system's limits."""

import contextlib
import fcntl
import os
import shutil
import signal
import socket
import subprocess

import psutil
import pytest
import torch

import paramd
from daemons import PARAMD, Daemon, as_user, the_complaint
from monitoring import get
from paramctl import PARAMCTL, Paramctl
from support import DEADLINE, mlp, train, trainer, wait_until

CRASHES = {"SIGILL", "SIGTRAP", "SIGABRT", "SIGBUS", "SIGFPE", "SIGSEGV", "SIGSYS", "SIGKILL"}
PAUSES = {"SIGSTOP", "SIGTSTP", "SIGTTIN"}
STOPS = {"SIGTERM", "SIGINT", "SIGQUIT", "SIGXCPU", "SIGPWR"}


@pytest.fixture
def take_steps(attach):
    def take_steps(address, steps, **options):
        model, optimizer, job, _ = trainer(attach, mlp(), address=address, resume=True, **options)
        train(model, optimizer, steps)
        job.close()

    return take_steps


def steps_of(daemon):
    return [job["step"] for job in Paramctl(daemon).json("status", "--wait")["jobs"]]


def test_each_signal_is_ignored_or_saves_the_jobs(tmp_path, take_steps):
    ignored = signal.valid_signals() - {signal.Signals[name] for name in CRASHES | PAUSES | STOPS}
    for name in sorted(STOPS):
        with Daemon(tmp_path) as daemon:
            for number in ignored:
                daemon.process.send_signal(number)
            take_steps(daemon.address, 1)
            daemon.process.send_signal(signal.Signals[name])
            assert daemon.process.wait(DEADLINE) == 0
    with Daemon(tmp_path) as daemon:
        assert steps_of(daemon) == [len(STOPS)]


def failed_snapshots(daemon):
    return Paramctl(daemon).json("status")["jobs"][0]["totals"]["failed_snapshots"]


def test_only_a_deliberate_second_signal_gives_up_a_failing_save(tmp_path, take_steps, disk):
    with Daemon(tmp_path) as daemon:
        take_steps(daemon.address, 1)
        with disk.fault("full"):
            # Ctrl-C reaches a parent too, which passes it on and dies.
            daemon.process.send_signal(signal.SIGINT)
            daemon.process.terminate()
            daemon.process.stdin.close()
            wait_until(lambda: failed_snapshots(daemon) >= 3)
            daemon.process.terminate()
            assert daemon.process.wait(DEADLINE) == 1
        assert "a second signal: stopping before the jobs are saved" in daemon.log()


def test_an_orphan_keeps_its_jobs_until_its_folder_is_deleted(tmp_path, take_steps, disk):
    with Daemon(tmp_path) as daemon:
        take_steps(daemon.address, 1)
        with disk.fault("full"):
            daemon.process.stdin.close()
            wait_until(lambda: failed_snapshots(daemon) >= 2)
            daemon.process.terminate()  # The first signal.
            wait_until(lambda: failed_snapshots(daemon) >= 3)
            shutil.rmtree(tmp_path / "data")
            assert daemon.process.wait(DEADLINE) == 1
        assert "directories were deleted" in daemon.log()


def test_an_unread_log_holds_up_neither_steps_nor_a_stop(tmp_path, take_steps):
    unread, log = os.pipe()
    os.write(log, bytes(fcntl.fcntl(log, fcntl.F_GETPIPE_SZ)))
    command = [PARAMD, "--listen=127.0.0.1:0", "--data-dir", tmp_path]
    env = os.environ | {"GRPC_VERBOSITY": "debug", "GRPC_TRACE": "api"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=env) as process:
        try:
            take_steps(process.stdout.readline().split()[-1].decode(), 3, snapshot_every_steps=1)
            process.terminate()
            assert process.wait(DEADLINE) == 0
        finally:
            process.kill()
            os.close(unread)
            os.close(log)


def test_every_port_answers_again_after_connections_reach_the_descriptor_limit(tmp_path):
    args = ["--metrics-listen=127.0.0.1:0", "--health-listen=127.0.0.1:0"]
    with Daemon(tmp_path, *args, prefix=["prlimit", "--nofile=128"]) as daemon:
        metrics, health = daemon.address_of("metrics"), daemon.address_of("health")
        assert steps_of(daemon) == []
        with contextlib.ExitStack() as stack:
            burst = [
                stack.enter_context(socket.create_connection(address.split(":")))
                for address in (daemon.address, health, metrics) * 60
            ]
            assert steps_of(daemon) == []  # Silent connections take no descriptors.
            for connection in burst:
                connection.send(b"P")
            wait_until(lambda: "refused a connection" in daemon.log())
        wait_until(lambda: psutil.Process(daemon.process.pid).num_fds() < 64)
        assert steps_of(daemon) == []
        assert "paramd_ready" in get(f"http://{metrics}/metrics")


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ("--nofile=96", "ulimit -n"),
        ("--nproc=64", "ulimit -u"),
        (f"--as={900 * 2**20}", "ulimit -v"),
        (f"--data={700 * 2**20}", "ulimit -v or -d"),
    ],
)
def test_at_a_limit_newcomers_are_refused_and_all_else_goes_on(
    tmp_path, attach, job_name, limit, cause
):
    # Root has no limit on threads. The number is this process's own, so no other test shares it.
    user = as_user(2**30 + os.getpid()) if limit.startswith("--nproc") else []
    args = ["--threads=2", "--token-file", tmp_path / "token"]
    (tmp_path / "token").write_text("the-token-of-this-test")
    with Daemon(tmp_path, *args, prefix=[*user, "prlimit", "--stack=8388608", limit]) as daemon:
        options = {"address": daemon.address, "credentials": tmp_path}
        model, optimizer, _, _ = trainer(attach, mlp(), **options)
        readers = []
        with pytest.raises(paramd.Error, match=cause):
            for _ in range(100):
                readers.append(
                    attach(torch.nn.Linear(2, 2), name="read", resume=bool(readers), **options)
                )
        assert readers
        train(model, optimizer, 2)
        ctl = [PARAMCTL, "--address", daemon.address, "--credentials", tmp_path]
        subprocess.run([*ctl, "snapshot", "create", job_name], check=True, timeout=DEADLINE)
        train(model, optimizer, 1)
        daemon.process.terminate()
        assert daemon.process.wait(DEADLINE) == 0
    with Daemon(tmp_path) as daemon:
        assert sorted(steps_of(daemon)) == [0, 3]


def test_too_few_threads_end_start_up_with_one_line(tmp_path):
    limited = [*as_user(2**30 + os.getpid()), "prlimit", "--nproc=32"]
    command = [*limited, PARAMD, "--data-dir", tmp_path, "--listen=127.0.0.1:0", "--threads=64"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    assert "ulimit -u" in the_complaint(result)

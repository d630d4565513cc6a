"""The paramd program as a process, and its services as any gRPC client sees them."""

import concurrent.futures
import contextlib
import copy
import datetime
import glob
import json
import os
import pty
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import psutil
import pytest
import torch
from google.protobuf import descriptor, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc

import paramd
from daemons import PARAMD, Daemon, run_paramd, the_complaint
from faults import restart_shards
from monitoring import get
from paramctl import PARAMCTL, Paramctl
from raw_grpc import Conversation, Schema, connect
from support import wait_until


def linear():
    model = torch.nn.Linear(600, 600)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def take_step(model, optimizer):
    model(torch.ones(600)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--listen", "nowhere"], "HOST:PORT"),
        (["--shards", "0"], "--shards is 0"),
        (["--shard-index", "1"], "needs --coordinator"),
        (["--coordinator", "127.0.0.1:1"], "--coordinator requires --shard-index"),
        (["--memory-limit", "lots"], "--memory-limit"),
        (["--device", "cuda:99"], "cannot use cuda:99"),
        (["--device", "tpu"], "neither cpu nor cuda:N"),
        (["--gpu-memory-limit", "1GiB"], "needs --device cuda:N"),
        (["--transports", "rdma"], "rdma"),
        (["--disk-timeout", "0"], "--disk-timeout must be 0.1 or more"),
        (["--snapshot-every-seconds", "nan"], "--snapshot-every-seconds must be 0 or more"),
        (["--snapshot-every-steps", "-1"], "--snapshot-every-steps"),
        (["--keep-snapshots", "0"], "--keep-snapshots"),
        (["--memory-limit=-1"], "--memory-limit"),
        (["--log-format", "xml"], "--log-format"),
        (["--health-listen", "7071"], "HOST:PORT"),
        (["--metrics-listen", "9090"], "HOST:PORT"),
        (["--shm-socket-dir", "sockets"], "must be absolute"),
        (["--shm-socket-dir", "/no/such/folder"], "No such file"),
        (["--shm-socket-dir", "/" + "x" * 100], "too long"),
        (["--colour"], "--colour"),
    ],
)
def test_a_bad_flag_ends_start_up_with_one_line(tmp_path, args, cause):
    assert cause in the_complaint(run_paramd("--data-dir", tmp_path, *args))


def test_each_flag_has_a_variable():
    text = run_paramd("--help").stdout
    flags = set(re.findall(r"^  (--[a-z-]+)", text, re.MULTILINE)) - {"--version", "--check-flags"}
    expected = {"PARAMD" + flag[1:].upper().replace("-", "_") for flag in flags}
    assert "PARAMD_TLS_CERT" in expected
    assert set(re.findall(r"Env:(\w+)", text)) == expected


def test_a_variable_sets_its_flag_unless_that_is_given(tmp_path):
    env = {"PARAMD_MEMORY_LIMIT": "3MiB", "PARAMD_SHARDS": "none", "PARAMD_THREADS": ""}
    with Daemon(tmp_path, "--shards=1", env=env | {"PARAMD_MUTUAL_TLS": "false"}) as daemon:
        (shard,) = Paramctl(daemon).json("status", "--wait")["shards"]
    assert shard["limit_bytes"] == 3 * 2**20


@pytest.mark.parametrize(
    "name", ["SHARDS", "MEMORY_LIMIT", "DISK_TIMEOUT", "INSECURE", "TRANSPORTS"]
)
def test_a_bad_variable_is_named(tmp_path, name):
    result = run_paramd("--data-dir", tmp_path, env={f"PARAMD_{name}": "several"})
    assert f"(from PARAMD_{name})" in the_complaint(result)


@pytest.mark.parametrize("flag", ["--data-dir", "--snapshot-dir"])
def test_a_directory_that_has_become_unwritable_ends_start_up(tmp_path, flag):
    folders = {"--data-dir": tmp_path / "data", "--snapshot-dir": tmp_path / "snapshots"}
    args = [f"{name}={folder}" for name, folder in folders.items()]
    with Daemon(tmp_path, *args):
        pass
    folders[flag].chmod(0o500)
    as_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    result = subprocess.run([*as_user, PARAMD, *args], capture_output=True, text=True, timeout=60)
    assert f"cannot write to '{folders[flag]}': Permission denied" in the_complaint(result)


def test_a_busy_health_port_ends_start_up(cluster, tmp_path):
    args = ["--data-dir", tmp_path, "--listen=127.0.0.1:0", "--health-listen", cluster.address]
    assert f"cannot listen on {cluster.address}" in the_complaint(run_paramd(*args))


def probe(daemon, service):
    with connect(daemon.address_of("health")) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=30)
    return answer.status == health_pb2.HealthCheckResponse.SERVING


def test_shards_are_live_at_once_but_ready_only_while_the_cluster_is_whole(tmp_path):
    env = {"PARAMD_HEALTH_LISTEN": "127.0.0.1:0"}
    with Daemon(tmp_path / "0", "--shards=2", env=env) as first:
        assert [probe(first, each) for each in ("", "started", "ready")] == [True, False, False]
        assert "shard 1 has not joined" in Paramctl(first).error("status", "--wait", "--timeout=1")
        env["PARAMD_COORDINATOR"] = first.address
        with Daemon(tmp_path / "1", "--shard-index=1", env=env) as second:
            assert Paramctl(first).json("status", "--wait")["restored"]
            with Daemon(tmp_path / "2", "--shard-index=2", env=env) as spare:
                wait_until(lambda: all(probe(each, "ready") for each in (first, second, spare)))
                second.process.kill()
                wait_until(lambda: not probe(first, "ready") and not probe(spare, "ready"))
                assert probe(first, "") and probe(first, "started") and probe(spare, "started")


def test_checking_the_flags_starts_nothing(tmp_path):
    args = ["--check-flags", "--data-dir", tmp_path / "data"]
    assert (run_paramd(*args).returncode, list(tmp_path.iterdir())) == (0, [])
    assert "--keep-snapshots" in the_complaint(run_paramd(*args, "--keep-snapshots=0"))
    assert "bogus" in the_complaint(run_paramd(*args, "--device=bogus"))


@pytest.mark.parametrize(("seconds", "warns"), [(0.0001, True), (600, False)])
def test_a_snapshot_that_needs_half_of_the_grace_period_is_warned_of(
    tmp_path, attach, seconds, warns
):
    with Daemon(tmp_path, f"--grace-seconds={seconds}") as daemon:
        attach(*linear(), address=daemon.address).close()
    assert (f"over half of the {seconds} s that a stop may take" in daemon.log()) == warns


def test_a_shard_is_not_ready_until_its_jobs_are_loaded(tmp_path, attach, disk):
    with Daemon(tmp_path) as daemon:
        attach(*linear(), address=daemon.address).close()
    with contextlib.ExitStack() as stack:
        with disk.fault("stall-reads"):
            daemon = stack.enter_context(Daemon(tmp_path, "--health-listen=127.0.0.1:0"))
            ctl = Paramctl(daemon)
            wait_until(disk.has_stalled)
            assert "jobs are still loading" in ctl.error("status", "--wait", "--timeout=1")
            assert not probe(daemon, "ready")
        wait_until(lambda: probe(daemon, "ready"))
        assert [job["phase"] for job in ctl.json("status")["jobs"]] == ["ready"]


def test_a_job_that_no_longer_fits_fails_the_wait_but_not_the_probe(tmp_path, attach):
    with Daemon(tmp_path) as daemon:
        attach(*linear(), address=daemon.address, name="run").close()
    with Daemon(tmp_path, "--memory-limit=1MiB", "--health-listen=127.0.0.1:0") as daemon:
        assert "job 'run' is offline" in Paramctl(daemon).error("status", "--wait")
        wait_until(lambda: probe(daemon, "ready"))


def test_a_snapshot_without_a_name_can_always_be_taken(attach, ctl, job_name):
    model, optimizer = linear()
    job = attach(model, optimizer)
    names = [ctl.json("snapshot", "create", job_name)["name"] for _ in range(2)]
    job.load_state_dict(linear()[0].state_dict())
    names += [ctl.json("snapshot", "create", job_name)["name"] for _ in range(2)]
    assert names == ["step-0", "step-0", "step-0-2", "step-0-2"]


def test_a_trainer_may_start_long_before_the_cluster(tmp_path, attach, monkeypatch):
    with Daemon(tmp_path) as daemon:
        address = daemon.address
    monkeypatch.setenv("PARAMD_RECONNECT_TIMEOUT", "100")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        attached = pool.submit(attach, *linear(), address=address)
        time.sleep(11)  # This is past the default limit for the first connection.
        with Daemon(tmp_path, "--listen", address):
            assert attached.result().step == 0


@pytest.mark.skipif(not Path("/proc/net/if_inet6").exists(), reason="the kernel has no IPv6")
def test_every_port_may_be_ipv6(tmp_path):
    args = [f"--{port}listen=[::1]:0" for port in ("", "health-", "metrics-")]
    with Daemon(tmp_path, *args) as daemon:
        wait_until(lambda: probe(daemon, "ready"))
        assert "\nparamd_shards_up 1" in get(f"http://{daemon.address_of('metrics')}/metrics")


def test_a_local_cluster_does_not_inherit_what_is_meant_for_one_daemon(cluster, monkeypatch):
    monkeypatch.setenv("PARAMD_METRICS_LISTEN", cluster.address)
    monkeypatch.setenv("PARAMD_DEVICE", "cuda:99")
    monkeypatch.setenv("PARAMD_MEMORY_LIMIT", "3MiB")
    with paramd.LocalCluster(1) as other:
        (shard,) = Paramctl(other).json("status")["shards"]
    assert (shard["device"], shard["limit_bytes"]) == ("cpu", 3 * 2**20)


def test_json_logs_keep_names_as_text(tmp_path, attach):
    name = 'a"}\\n{"level":"error" é'
    with Daemon(tmp_path, "--log-format=json") as daemon:
        attach(*linear(), address=daemon.address, name=name).close()
        wait_until(lambda: '"job"' in daemon.log())
    entries = [json.loads(line) for line in daemon.log().splitlines()]
    assert {(entry["level"], entry["shard"]) for entry in entries} == {("info", 0)}
    assert {entry.get("job") for entry in entries} == {None, name}
    logged = datetime.datetime.fromisoformat(entries[-1]["time"])
    assert abs(logged.timestamp() - time.time()) < 120
    fatal = the_complaint(run_paramd("--log-format=json", "--data-dir", tmp_path, "--shards=0"))
    assert json.loads(fatal)["level"] == "error"


def test_shared_memory_is_handed_over_through_the_socket_directory(tmp_path, attach):
    with (
        tempfile.TemporaryDirectory() as sockets,  # Their paths must be short.
        Daemon(tmp_path, "--shm-socket-dir", sockets) as daemon,
    ):
        before = os.stat(sockets).st_mtime_ns
        time.sleep(0.02)
        model, optimizer = linear()
        expected = model.bias.detach() - 0.1
        with attach(model, optimizer, address=daemon.address, transport="shm"):
            take_step(model, optimizer)
            torch.testing.assert_close(model.bias.clone(), expected)
        assert os.stat(sockets).st_mtime_ns > before
        assert os.listdir(sockets) == []


def test_status_can_be_watched_through_a_restart(attach):
    with paramd.LocalCluster(1) as cluster:
        command = [PARAMCTL, "--address", cluster.address, "--json", "status", "--watch"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
            try:
                statuses = map(json.loads, watcher.stdout)
                assert next(statuses)["jobs"] == []
                attach(*linear(), address=cluster.address, name="watched").close()
                restart_shards(cluster, [0], signal.SIGTERM)
                later = next(each for each in statuses if each["epoch"] == 2)
            finally:
                watcher.send_signal(signal.SIGINT)
    assert [job["name"] for job in later["jobs"]] == ["watched"]
    assert watcher.returncode == 0


def test_a_watched_status_is_redrawn_in_place_on_a_terminal(cluster, attach):
    attach(*linear(), name="red\x1b[31m")
    screen, terminal = pty.openpty()
    command = [PARAMCTL, "--address", cluster.address, "status", "--watch"]
    with subprocess.Popen(command, stdout=terminal) as watcher:
        os.close(terminal)
        shown = b""
        try:
            while shown.count(b"\x1b[J") < 2:
                shown += os.read(screen, 65536)
        finally:
            watcher.terminate()
    os.close(screen)
    assert re.match(rb"\x1b\[H\d{4}-[^\n]+\nparamd ", shown)
    assert rb"red\x1b[31m" in shown
    assert b"\x1b[31m" not in shown


def test_a_port_or_data_directory_in_use_is_refused(cluster, tmp_path):
    busy_port = run_paramd("--data-dir", tmp_path, "--listen", cluster.address)
    assert busy_port.returncode == 1
    assert "the port is in use" in busy_port.stderr
    busy_dir = run_paramd("--data-dir", cluster.data_dir / "shard-0", "--listen", "127.0.0.1:0")
    assert busy_dir.returncode == 1
    assert "another paramd is using" in busy_dir.stderr


def test_a_shard_that_does_not_belong_is_refused(cluster, tmp_path):
    joining = ["--data-dir", tmp_path, "--listen", "127.0.0.1:0", "--coordinator", cluster.address]
    assert "below 1024" in run_paramd(*joining, "--shard-index", "1024").stderr
    elsewhere = run_paramd(*joining, "--shard-index", "1", "--snapshot-dir", tmp_path / "other")
    assert elsewhere.returncode == 1
    assert "does not share the coordinator's snapshot directory" in elsewhere.stderr


def test_the_default_address_is_loopback():
    assert "127.0.0.1:7070" in run_paramd("--help").stdout


def test_health_and_reflection_answer(cluster):
    with connect(cluster.address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        services = Schema(channel).service_names
    assert health.status == health_pb2.HealthCheckResponse.SERVING
    assert {"paramd.v1.Coordinator", "paramd.v1.Shard"} <= set(services)


def test_another_shards_address_is_explained(cluster, attach):
    (port,) = {
        connection.laddr.port
        for connection in psutil.Process(cluster.pids[1]).net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    with pytest.raises(paramd.Error, match="use shard 0's address"):
        attach(*linear(), address=f"127.0.0.1:{port}")


def test_deleted_jobs_leave_no_threads_or_descriptors(attach):
    with paramd.LocalCluster(2) as cluster:
        daemons = [psutil.Process(pid) for pid in cluster.pids]

        def train_and_delete(name):
            model, optimizer = linear()
            job = attach(model, optimizer, name=name, address=cluster.address)
            take_step(model, optimizer)
            job.close()
            Paramctl(cluster).text("job", "delete", name)

        def usage():
            return [count for each in daemons for count in (each.num_threads(), each.num_fds())]

        train_and_delete("first")
        before, jobs = usage(), 40
        for number in range(jobs):
            train_and_delete(f"job-{number}")
        # gRPC's pools grow and shrink by a few threads.
        wait_until(lambda: all(n - was < jobs / 2 for n, was in zip(usage(), before, strict=True)))


def shared_files(pids):
    """The size and path of each file that these processes map as shared, by its identity."""
    files = {}
    for pid in pids:
        with contextlib.suppress(OSError):  # Another test's process may end meanwhile.
            for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
                span, mode, _, device, inode, *path = line.split(maxsplit=5)
                if mode.endswith("s"):
                    start, end = (int(address, 16) for address in span.split("-"))
                    major, minor = (int(number, 16) for number in device.split(":"))
                    files[os.makedev(major, minor), int(inode)] = end - start, *path
    return files


def files_in_use():
    files = set(shared_files(psutil.pids()))
    for link in glob.glob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            status = os.stat(link)
            files.add((status.st_dev, status.st_ino))
    return files


def test_shared_memory_is_gone_after_every_process_is_killed():
    script = """
import time, torch, paramd
cluster = paramd.LocalCluster(2)
model = torch.nn.Linear(8192, 8192)
job = paramd.attach(model, name="large", address=cluster.address, transport="shm")
model(torch.ones(8192))
print(cluster.data_dir, *cluster.pids, flush=True)
time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as trainer:
        try:
            data_dir, *pids = trainer.stdout.readline().split()
            pids = [int(pid) for pid in pids]
            memory = shared_files(pids)
            trainer.send_signal(signal.SIGSTOP)  # Otherwise it would restart the daemons.
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
        finally:
            trainer.kill()
    shutil.rmtree(data_dir)
    assert sum(size for size, _ in memory.values()) > 200 * 2**20
    # The kernel frees a file that has no name as soon as no process holds it.
    assert all(path.startswith("/memfd:") for _, path in memory.values()), memory
    deadline = time.monotonic() + 30
    while memory.keys() & files_in_use():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_auto_falls_back_when_the_shard_cannot_have_shared_memory(attach, caplog):
    with paramd.LocalCluster(1) as cluster:
        # Shared memory counts as a file. The ring is past this limit, but the snapshot is not.
        psutil.Process(cluster.pids[0]).rlimit(psutil.RLIMIT_FSIZE, (2**21, 2**21))
        model, optimizer = linear()
        expected = model.bias.detach() - 0.1
        with attach(model, optimizer, address=cluster.address):
            take_step(model, optimizer)
            torch.testing.assert_close(model.bias.clone(), expected)
    assert "using grpc for shard 0: no shm" in caplog.text
    assert "File too large" in caplog.text


def test_connections_past_the_limit_are_refused_until_some_close(attach, job_name):
    with paramd.LocalCluster(1, daemon_args=["--max-connections", "16"]) as cluster:
        jobs, model = [], torch.nn.Linear(2, 2)
        with pytest.raises(paramd.Error, match="--max-connections"):
            for _ in range(17):
                jobs.append(attach(copy.deepcopy(model), address=cluster.address))
        assert jobs
        assert Paramctl(cluster).json("snapshot", "create", job_name)["step"] == 0
        for job in jobs:
            job.close()
        assert attach(model, address=cluster.address).step == 0


class Garbler:
    """Fills messages with values that are often plausible and often absurd."""

    NUMBERS = (0, 0, 0, 1, 1, 1, 2, 3, 600, 2**18, 2**31 - 1, 2**32 - 1, 2**63 - 1, 2**64 - 1, -1)
    TEXTS = ("", "garbled", "garbled", "garbled", "grpc", "shm", "nccl", "../x", "\0", "x" * 2000)

    def __init__(self, seed):
        self.random = random.Random(seed)

    def fill(self, message):
        oneofs = {self.random.choice(oneof.fields) for oneof in message.DESCRIPTOR.oneofs}
        for field in message.DESCRIPTOR.fields:
            if field in oneofs or (not field.containing_oneof and self.random.random() < 0.8):
                with contextlib.suppress(ValueError, TypeError):  # Out of the field's range.
                    self.fill_field(message, field)
        return message

    def fill_field(self, message, field):
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            value[self.random.choice(self.TEXTS)] = ""
        elif field.is_repeated:
            for _ in range(self.random.randrange(3)):
                self.fill(value.add()) if field.message_type else value.append(self.scalar(field))
        elif field.message_type:
            self.fill(value).SetInParent()
        else:
            setattr(message, field.name, self.scalar(field))

    def scalar(self, field):
        types = descriptor.FieldDescriptor
        return self.random.choice(
            {
                types.TYPE_STRING: self.TEXTS,
                types.TYPE_BYTES: [b"", b"abcd", bytes(2400)],
                types.TYPE_BOOL: [False, True],
                types.TYPE_DOUBLE: [0, 0.5, 1, -1, float("nan"), float("inf")],
            }.get(field.type, self.NUMBERS)
        )


def test_no_request_crashes_a_daemon_or_touches_another_job(attach):
    with (
        paramd.LocalCluster(1, daemon_args=["--memory-limit", "64MiB"]) as cluster,
        connect(cluster.address) as channel,
    ):
        pids = cluster.pids
        schema = Schema(channel)
        request, reply = schema["TrainerMessage"], schema["CoordinatorMessage"]
        frame = schema["Frame"]
        bystander, optimizer = linear()
        expected = bystander.bias.detach() - 0.1
        attach(bystander, optimizer, address=cluster.address)
        tensor = {"name": "w", "shape": [600], "dtype": "F32", "trainable": True}
        spec = {"tensors": [tensor], "optimizer": "ADAM", "group_count": 1}
        codes = set()

        for seed in range(40):
            garbler = Garbler(seed)
            session = Conversation(channel, "/paramd.v1.Coordinator/Session")
            session.send(request(id=1, attach={"job": f"job {seed}", "spec": spec}))
            stamp = reply.FromString(next(session.incoming)).view.stamp
            if seed % 2:
                session.send(request(id=2, end_write={}))
                session.send(request(seen={"serial": 2**60}))
                session.send(request(id=3, claim={"world_size": 1}))
                while reply.FromString(next(session.incoming)).id != 3:
                    pass

            exchange = Conversation(channel, "/paramd.v1.Shard/Exchange")
            exchange.send(frame(header={"open": {"transport": "grpc"}, "stamp": stamp}))
            for _ in range(100):
                garbled = garbler.fill(frame())
                garbled.header.stamp.CopyFrom(stamp)  # An early stamp would rightly wait.
                if seed % 2 == 0 and garbled.header.HasField("gather"):
                    garbled.header.stamp.version = 0
                exchange.send(garbled)
                exchange.send(garbler.random.randbytes(garbler.random.randrange(20)))
            results = [frame.FromString(raw).header.result for raw in exchange.finish()]
            assert len(results) == 201
            codes |= {result.error.code for result in results}

            for _ in range(100):
                garbled = garbler.fill(request())
                if not garbled.HasField("detach"):
                    session.send(garbled)
            session.finish()

            stranger = Conversation(channel, "/paramd.v1.Coordinator/Session")
            for _ in range(20):
                stranger.send(request(attach=garbler.fill(request().attach)))
            stranger.finish()
            for method in schema.methods("paramd.v1.Coordinator"):
                garbled = garbler.fill(message_factory.GetMessageClass(method.input_type)())
                call = channel.unary_unary(f"/paramd.v1.Coordinator/{method.name}")
                with contextlib.suppress(grpc.RpcError):
                    call(garbled.SerializeToString(), timeout=10)

        assert {0, grpc.StatusCode.INVALID_ARGUMENT.value[0]} <= codes
        take_step(bystander, optimizer)
        torch.testing.assert_close(bystander.bias.clone(), expected)
        assert cluster.pids == pids


def test_the_cpp_example_learns_on_two_trainers(cluster, job_name):
    program = PARAMD.resolve().with_name("linear_regression")
    trainers = [
        subprocess.Popen([program, cluster.address, job_name, rank, "2"], stdout=subprocess.PIPE)
        for rank in "01"
    ]
    for trainer in trainers:
        losses = [
            float(line.split()[-1]) for line in trainer.communicate(timeout=60)[0].splitlines()
        ]
        assert trainer.returncode == 0
        assert losses[0] > 5
        assert losses[-1] < 1e-6

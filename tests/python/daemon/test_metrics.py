"""What real daemons serve at /metrics, after known events."""

import concurrent.futures
import math
import os
import socket
import subprocess
import time
import types

import psutil
import pytest
import torch

import paramd
from certificates import Authority
from faults import lose_shards
from monitoring import WITH_METRICS, Scrape, failing_snapshots, metrics_address
from paramctl import PARAMCTL, Paramctl, run
from support import (
    DEADLINE,
    adamw,
    batch,
    loss_of,
    mlp,
    train,
    train_together,
    trainer,
    trainers,
    wait_until,
    wide_mlp,
)

PARAMD = PARAMCTL.with_name("paramd")


@pytest.fixture(scope="module")
def cluster():
    with paramd.LocalCluster(2, daemon_args=[*WITH_METRICS, "--memory-limit", "1GiB"]) as cluster:
        yield cluster


@pytest.fixture
def of_job(cluster, job_name):
    """A fresh value of paramd_job_<name>, for this test's job."""
    return lambda name, **labels: Scrape(cluster)(f"paramd_job_{name}", job_name=job_name, **labels)


def phases_of(cluster, job):
    samples = Scrape(cluster).all("paramd_job_phase_seconds_total", job_name=job.name)
    return {sample.labels["phase"]: sample.value for sample in samples}


def test_each_daemon_describes_itself_and_only_shard_0_the_cluster(attach, cluster, ctl):
    trainer(attach, wide_mlp(), adamw)
    status = ctl.json("status")
    for index, shard in enumerate(status["shards"]):
        metrics = Scrape(cluster, index)
        assert metrics("paramd_build_info", version=status["version"], shard=str(index)) == 1
        assert metrics("paramd_ready") == 1
        assert metrics("paramd_memory_limit_bytes", tier="host") == 1 << 30
        assert metrics("paramd_memory_reserved_bytes", tier="host") == shard["reserved_bytes"] > 0
        assert metrics("paramd_memory_limit_bytes", tier="gpu") == 0
        assert metrics("paramd_memory_reserved_bytes", tier="gpu") == 0
        assert metrics("paramd_refused_calls_total") == 0
        assert not metrics.all("paramd_certificate_expiry_timestamp_seconds")

    first, second = Scrape(cluster, 0), Scrape(cluster, 1)
    assert first("paramd_epoch") == status["epoch"]
    assert first("paramd_shards") == first("paramd_shards_up") == 2
    for name in ("paramd_epoch", "paramd_shards", "paramd_shards_up", "paramd_job_step"):
        assert not second.all(name)


def test_a_new_job_has_its_memory_and_counters_that_start_at_zero(attach, cluster, ctl, of_job):
    job = trainer(attach, wide_mlp(), adamw).job
    assert of_job("memory_bytes", tier="host") == ctl.job(job.name)["reserved_bytes"] > 0
    assert of_job("memory_bytes", tier="gpu") == 0
    assert of_job("usable") == 1
    # Prometheus sees no increase in a series that first appears at 1.
    for counter in ("steps", "skipped_steps", "void_attempts", "failed_snapshots"):
        assert of_job(f"{counter}_total") == 0
    assert not Scrape(cluster).all("paramd_job_grad_norm", job_name=job.name)


def test_steps_and_skips_are_counted_and_a_restore_takes_none_back(attach, of_job):
    model, optimizer, job, _ = trainer(attach, mlp())
    train(model, optimizer, 2)
    job.snapshot("two")
    train(model, optimizer, 1)
    assert of_job("grad_norm") == pytest.approx(job.last.grad_norm)
    assert (of_job("step"), of_job("steps_total"), of_job("skipped_steps_total")) == (3, 3, 0)

    (loss_of(model, batch(3)) * math.nan).backward()
    optimizer.step()
    assert not math.isfinite(of_job("grad_norm"))
    assert (of_job("step"), of_job("steps_total"), of_job("skipped_steps_total")) == (4, 4, 1)

    job.restore("two")
    assert (of_job("step"), of_job("steps_total"), of_job("skipped_steps_total")) == (2, 4, 1)
    assert of_job("void_attempts_total") == 0


def test_a_trainer_that_leaves_voids_an_attempt_only_in_mid_step(attach, of_job):
    first = trainer(attach, mlp())
    train(first.model, first.optimizer, 1)
    assert of_job("trainers") == 1
    first.job.close()
    wait_until(lambda: of_job("trainers") == 0)
    assert of_job("void_attempts_total") == 0

    stays, leaves = trainers(attach, mlp(), resume=True)
    assert of_job("trainers") == 2
    for each in (stays, leaves):
        loss_of(each.model, batch(1)).backward()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        step = pool.submit(stays.optimizer.step)
        wait_until(lambda: of_job("step_wait_seconds") > 0)
        leaves.job.close()
        with pytest.raises(paramd.StepAborted):
            step.result(DEADLINE)
    assert (of_job("void_attempts_total"), of_job("steps_total"), of_job("trainers")) == (1, 1, 1)


def test_snapshots_are_counted_aged_and_timed(attach, of_job):
    model, optimizer, job, _ = trainer(attach, mlp())
    assert of_job("snapshots_total") == 1  # It holds the initial weights.
    train(model, optimizer, 3)
    assert of_job("unsaved_steps") == 3

    start = time.monotonic()
    job.snapshot("saved")
    took = time.monotonic() - start
    assert (of_job("snapshots_total"), of_job("unsaved_steps")) == (2, 0)
    duration = of_job("snapshot_duration_seconds")
    assert 0 < duration <= took
    time.sleep(0.3)
    assert 0.29 < of_job("snapshot_age_seconds") < time.monotonic() - start + 0.01


def test_a_failed_snapshot_is_counted_and_saves_no_step(attach, cluster, of_job):
    model, optimizer, job, _ = trainer(attach, mlp())
    train(model, optimizer, 2)
    age, duration = of_job("snapshot_age_seconds"), of_job("snapshot_duration_seconds")
    with failing_snapshots(cluster, job), pytest.raises(paramd.Error, match="not a directory"):
        job.snapshot("lost")
    assert (of_job("failed_snapshots_total"), of_job("snapshots_total")) == (1, 1)
    assert (of_job("unsaved_steps"), of_job("snapshot_duration_seconds")) == (2, duration)
    assert of_job("snapshot_age_seconds") >= age


def test_a_slow_rank_shows_as_the_wait_the_phase_and_the_slowest_trainer(attach, cluster, of_job):
    fast, slow = team = trainers(attach, mlp())
    train_together(team, 1)
    assert of_job("step_wait_seconds") == 0
    start = time.monotonic()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        step = pool.submit(train, fast.model, fast.optimizer, 1)
        wait_until(lambda: of_job("step_wait_seconds") > 0.5)
        assert time.monotonic() - start > 0.5
        train(slow.model, slow.optimizer, 1)
        step.result(DEADLINE)
    assert of_job("step_wait_seconds") == 0
    assert phases_of(cluster, fast.job)["waiting"] > 0.5
    (slowest,) = Scrape(cluster).all("paramd_job_slowest_trainer_seconds", job_name=fast.job.name)
    assert slowest.value > 0.5
    assert f"pid {os.getpid()}" in slowest.labels["trainer"]


def test_the_phases_add_up_to_the_time_that_has_passed(attach, cluster, of_job):
    model, optimizer, job, _ = trainer(attach, mlp())
    outer_start = time.monotonic()
    before = phases_of(cluster, job)
    inner_start = time.monotonic()
    loss_of(model, batch(0)).backward()
    time.sleep(0.2)
    optimizer.step()
    job.close()
    wait_until(lambda: of_job("trainers") == 0)
    time.sleep(0.3)
    inner = time.monotonic() - inner_start
    after = phases_of(cluster, job)
    outer = time.monotonic() - outer_start

    spent = {phase: seconds - before.get(phase, 0) for phase, seconds in after.items()}
    assert inner - 0.01 < sum(spent.values()) < outer + 0.01
    assert spent["computing"] > 0.19
    assert spent["idle"] > 0.29
    assert spent["stepping"] > 0
    assert before["creating"] > 0 == spent["creating"]


@pytest.mark.parametrize("transport", ["grpc", "shm"])
def test_a_steps_bytes_are_counted_under_its_transport(attach, cluster, transport):
    def totals():
        scrapes = [Scrape(cluster, shard) for shard in range(2)]
        return {
            (kind, direction): sum(
                scrape("paramd_transport_bytes_total", transport=kind, direction=direction)
                for scrape in scrapes
            )
            for kind in ("grpc", "shm", "cuda-ipc", "nccl")
            for direction in ("received", "sent")
        }

    reference = wide_mlp()
    model_bytes = sum(parameter.nbytes for parameter in reference.parameters())
    before = totals()
    model, optimizer, job, _ = trainer(attach, reference, transport=transport)
    train(model, optimizer, 3)
    with torch.no_grad():  # Leaves no prefetch under way.
        loss_of(model, batch(0))
    moved = {key: total - before[key] for key, total in totals().items()}

    # The upload, and then each step's gradients.
    assert moved.pop((transport, "received")) == 4 * model_bytes
    sent = moved.pop((transport, "sent"))
    assert sent == (job.traffic["gathered_bytes"] if transport == "grpc" else 0)
    assert transport == "shm" or sent >= 4 * model_bytes
    assert set(moved.values()) == {0}


@pytest.mark.parametrize("name", ['a"b\\n{x="1"} 2 # é', "ends in \\", "two\nparamd_ready 0\n"])
def test_a_jobs_name_is_only_ever_a_labels_value(attach, cluster, ctl, name):
    model, optimizer, job, _ = trainer(attach, mlp(), name=name)
    train(model, optimizer, 2)
    metrics = Scrape(cluster)
    assert metrics("paramd_ready") == 1
    assert metrics("paramd_job_step", job_name=name) == 2

    job.close()
    wait_until(lambda: not ctl.job(name)["trainers"])
    ctl.text("job", "delete", name)
    assert not [each for each in Scrape(cluster).samples if each.labels.get("job_name") == name]


def test_what_a_job_would_survive(attach, cluster, of_job):
    def survived():
        return [of_job("survives", fault=fault) for fault in ("daemon", "node", "cluster")]

    model, optimizer, _, _ = trainer(attach, mlp())
    assert survived() == [1, 1, 1]
    train(model, optimizer, 1)
    assert survived() == [1, 0, 0]
    assert of_job("survival_limit_info", reason="all shards are on one node") == 1
    assert Scrape(cluster)("paramd_nodes") == 1


def test_a_spare_is_not_counted_and_a_damaged_job_comes_back_unusable(attach, job_name):
    with paramd.LocalCluster(3, daemon_args=WITH_METRICS) as cluster:
        cluster.resize(2)
        model, optimizer, job, _ = trainer(attach, mlp(), address=cluster.address)
        train(model, optimizer, 2)
        job.close()
        before = Scrape(cluster)
        assert before("paramd_shards") == before("paramd_shards_up") == 2

        (cluster.snapshot_dir / "jobs" / job_name / "HEAD").write_text("damaged")
        lose_shards(cluster, [0])
        assert "is offline" in Paramctl(cluster).error("status", "--wait")
        wait_until(lambda: Scrape(cluster)("paramd_ready") == 1)
        after = Scrape(cluster)
        assert after("paramd_epoch") > before("paramd_epoch")
        assert (after("paramd_ready"), after("paramd_job_usable", job_name=job_name)) == (1, 0)
        assert after("paramd_job_steps_total", job_name=job_name) == 0


def test_a_cluster_that_misses_a_shard_is_not_ready(tmp_path):
    flags = ["--data-dir", tmp_path, "--listen", "127.0.0.1:0", "--shards", "2", *WITH_METRICS]
    alone = types.SimpleNamespace(data_dir=tmp_path)
    with (
        (tmp_path / "shard-0.log").open("w") as log,
        subprocess.Popen([PARAMD, *flags], stdout=subprocess.PIPE, stderr=log) as daemon,
    ):
        try:
            assert daemon.stdout.readline().startswith(b"paramd listening")
            wait_until(lambda: Scrape(alone)("paramd_shards_up") == 1)
            metrics = Scrape(alone)
            assert (metrics("paramd_shards"), metrics("paramd_ready")) == (2, 0)
        finally:
            daemon.kill()


def test_refused_calls_are_counted_and_no_token_is_shown(tmp_path):
    authority = Authority(tmp_path)
    flags = [*WITH_METRICS, *authority.daemon_args()]
    with paramd.LocalCluster(1, daemon_args=flags, credentials=authority.client) as cluster:
        as_reader = ["--address", cluster.address, "--credentials", authority.reader]
        assert run(*as_reader, "status").returncode == 0
        assert Scrape(cluster)("paramd_refused_calls_total") == 0
        assert run(*as_reader, "resize", 1).returncode == 1
        metrics = Scrape(cluster)
    assert metrics("paramd_refused_calls_total") == 1
    assert authority.token not in metrics.text
    assert authority.read_only_token not in metrics.text


def test_metrics_are_off_unless_asked_for(cluster, cluster_of):
    def listening(pid):
        connections = psutil.Process(pid).net_connections("tcp")
        return {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}

    assert len(listening(cluster_of(2).pids[0])) == 1
    addresses = (cluster.address, metrics_address(cluster, 0))
    assert listening(cluster.pids[0]) == {int(each.split(":")[1]) for each in addresses}


def test_a_busy_metrics_port_ends_start_up_with_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        address = f"127.0.0.1:{busy.getsockname()[1]}"
        flags = ["--data-dir", tmp_path, "--listen", "127.0.0.1:0", "--metrics-listen", address]
        result = subprocess.run([PARAMD, *flags], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.count("\n") == 1
    assert address in result.stderr

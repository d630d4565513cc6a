"""The daemon and the extension, linked against the emulated GPUs of tests/cc/emulation."""

import concurrent.futures
import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import habits
import paramd
from hand_cluster import HandCluster
from monitoring import WITH_METRICS, Scrape
from paramctl import Paramctl
from support import (
    DEADLINE,
    Trainer,
    adamw,
    assert_matches,
    train,
    train_together,
    trainer,
    wait_until,
    wide_mlp,
)

EMULATED = Path(__file__).parents[3] / "build" / "bin" / "emulated"
pytestmark = pytest.mark.skipif(not EMULATED.is_dir(), reason="the build found no CUDA toolkit")


@pytest.fixture
def gpu_cluster(monkeypatch):
    """LocalCluster, with its shards on cuda:1."""
    find = paramd._cluster.group.find_program
    monkeypatch.setattr(
        paramd._cluster.group,
        "find_program",
        lambda name: str(EMULATED / name) if name == "paramd" else find(name),
    )
    return lambda *args, **options: paramd.LocalCluster(*args, **{"device": "cuda:1"} | options)


@pytest.mark.parametrize("offload", [False, True])
def test_gpu_shards_train_as_plain_pytorch_and_hand_over_to_cpu_shards(
    attach, gpu_cluster, tmp_path, offload
):
    reference = wide_mlp()
    plain_optimizer = adamw(reference)
    with gpu_cluster(2, tmp_path) as cluster:
        options = {"offload_weights": offload, "offload_optimizer": offload}
        first = trainer(attach, reference, adamw, address=cluster.address, **options)
        train(first.model, first.optimizer, 2)
        assert first.job.routes[0].transport == "shm"
        (job,) = Paramctl(cluster).json("status")["jobs"]
        assert job["gpu_reserved_bytes"] == (0 if offload else job["reserved_bytes"])
        assert ("on GPUs" in Paramctl(cluster).text("status")) != offload
    with gpu_cluster(2, tmp_path, device=["cpu", "cuda:0"]) as cluster:
        second = trainer(attach, reference, adamw, address=cluster.address, resume=True)
        train(second.model, second.optimizer, range(2, 4))
        train(reference, plain_optimizer, 4)
        assert_matches(second.job, reference)


@pytest.mark.parametrize("optimizers", ["adamw", "two kinds"])
def test_gpu_shards_follow_a_loop_that_changes_gradients_and_weights(
    attach, gpu_cluster, optimizers
):
    steps = [habits.Step(habits.clamp, [[habits.mask_rows], [habits.clip_norm, habits.clip_value]])]
    with gpu_cluster(2) as cluster:
        make = habits.OPTIMIZERS[optimizers]
        habits.check_against_plain(attach, steps * 2, make, address=cluster.address).close()


def test_a_shard_whose_gpu_fails_ends_and_the_job_returns_to_its_snapshot(
    attach, gpu_cluster, tmp_path, monkeypatch
):
    fault = tmp_path / "fault"
    monkeypatch.setenv("EMULATED_GPU_FAULT", str(fault))
    reference = wide_mlp()
    with gpu_cluster(1) as cluster:
        model, optimizer, job, _ = trainer(attach, reference, address=cluster.address)
        train(model, optimizer, 1)
        (pid,) = cluster.pids
        fault.touch()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            second_step = pool.submit(train, model, optimizer, 1)
            wait_until(lambda: cluster.pids != [pid])
            fault.unlink()
            with pytest.raises(paramd.StepAborted, match="rolled back from step 1"):
                second_step.result(DEADLINE)
        log = (cluster.data_dir / "shard-0.log").read_text()
        assert "paramd: the GPU cuda:1 has failed: an illegal memory access" in log
        assert_matches(job, reference)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:8"}, "cannot use cuda:8: 8 GPUs are visible"),
        ({"daemon_args": ["--gpu-memory-limit=5GiB"]}, "5.0 GiB, but cuda:1 has only 4.0 GiB free"),
    ],
)
def test_a_missing_gpu_or_too_high_a_limit_ends_the_start(gpu_cluster, options, message):
    with pytest.raises(paramd.Error, match=message):
        gpu_cluster(1, **options)


def test_a_gpu_that_a_shard_has_to_itself_is_refused_with_the_remedy(
    gpu_cluster, monkeypatch, tmp_path
):
    monkeypatch.setenv("EMULATED_GPU_EXCLUSIVE", str(tmp_path))
    script = "import _native; print(_native.is_gpu_exclusive(1)); _native.Device('cuda:1', print)"
    with gpu_cluster(1):
        result = subprocess.run(
            [sys.executable, "-c", script], cwd=EMULATED, capture_output=True, text=True
        )
    assert result.stdout == "True\n"
    assert "cuda:1: it is in exclusive-process mode, and another process has it" in result.stderr


@pytest.mark.parametrize(("gpu_mib", "route"), [(4096, "cuda-ipc"), (16, "shm")])
def test_the_extension_moves_gpu_tensors_on_the_callers_stream(
    gpu_cluster, monkeypatch, gpu_mib, route
):
    monkeypatch.setenv("EMULATED_GPU_MIB", str(gpu_mib))
    with gpu_cluster(1) as cluster:
        script = Path(__file__).parents[1] / "helpers" / "emulated_trainer.py"
        output = subprocess.check_output([sys.executable, script, EMULATED, cluster.address])
    result = json.loads(output)
    assert result["weights"] == [[1, 2, 3], [0.5, 1, 1.5], [0.25, 0.5, 0.75]]
    assert result["route"][0] == route
    assert ("no cuda-ipc: cannot allocate 16.0 MiB" in result["route"][1]) == (route == "shm")
    assert "no room" in result["refusal"]


@pytest.mark.parametrize(
    ("program", "arguments", "key"),
    [
        ("optimizer_bench", ["--mebi-elements=1", "--steps=2"], "last_weights"),
        ("gather_bench", ["--transport=shm", "--mebibytes=2"], "gather_gbps"),
    ],
)
def test_the_benchmarks_run_on_a_gpu(program, arguments, key):
    on_gpu, on_cpu = (
        json.loads(subprocess.check_output([EMULATED / program, *arguments, f"--device={device}"]))
        for device in ("cuda:1", "cpu")
    )
    assert len(on_gpu[key]) == len(on_cpu[key]) > 0
    if key == "last_weights":
        torch.testing.assert_close(on_gpu[key], on_cpu[key])


@pytest.mark.skipif(
    not list(EMULATED.parents[1].glob("tests/cc/emulation/libnccl*")),
    reason="the build found no nccl.h",
)
def test_daemons_relay_for_each_other_by_nccl(attach, tmp_path, monkeypatch):
    """The emulated NCCL dies if a process has two transfers at once."""
    reference, team = wide_mlp(), []
    as_own_host = ["sh", "-c", 'NCCL_HOSTID=$$ exec "$@"', "sh"]
    flags = ["--device=cuda:1", "--transports=nccl", *WITH_METRICS]
    with HandCluster(
        tmp_path, "abc", *flags, program=EMULATED / "paramd", prefix=as_own_host
    ) as cluster:
        for rank, node in enumerate("abc"):
            monkeypatch.setenv("PARAMD_NODE", node)
            model = copy.deepcopy(reference)
            optimizer = adamw(model)
            job = attach(model, optimizer, address=cluster.address, rank=rank, world_size=3)
            team.append(Trainer(model, optimizer, job, rank))
        train_together(team, 3)
        train(reference, adamw(reference), 3)
        assert_matches(team[0].job, reference)
        sums = 4 * sum(each.numel() for each in reference.parameters())
        labels = {"transport": "nccl", "direction": "received"}
        received = sum(
            Scrape(cluster, shard)("paramd_transport_bytes_total", **labels) for shard in range(3)
        )
        assert received == 3 * 2 * sums

"""paramd-run's command line and defaults."""

import os
import shlex
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from paramd._frameworks import names
from paramd._run import progress, shards
from paramd._run.messages import RunError
from paramd._run.options import parse


@pytest.fixture(autouse=True)
def _folder_with_a_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Path("s.py").touch()


WANTS_A_SIZE = "--cache must be a size in whole units, such as 4GiB or 500MB"


def options(line):
    return parse(shlex.split(line))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "name the script"),
        ("--shards 2", "name the script"),
        ("--shards", "--shards: expected one argument"),
        ("--shardz 2 s.py", "unrecognized arguments: --shardz"),
        ("missing.py", "no script 'missing.py'"),
        ("--no-python s.py", "no program 's.py'"),
        ("--no-python -m s", "both"),
        ("--cache lots s.py", f"{WANTS_A_SIZE}, not 'lots'"),
        ("--cache 1.5GiB s.py", f"{WANTS_A_SIZE}, not '1.5GiB'"),
        ("--cache=-1GiB s.py", "--cache must be a size"),
        ("--cache= s.py", "--cache must be a size"),
        ("--shards 0 s.py", "--shards must be 1 to"),
        ("--shards 1 --address h:1 s.py", "--shards is for shards that paramd-run starts"),
        ("--data-dir d --address h:1 s.py", "--data-dir is for shards"),
        ("--address host s.py", "--address must be HOST:PORT"),
        ("--data-dir s.py s.py", "not a folder"),
        ("--job-name '' s.py", "--job-name.* 1 to 56 bytes"),
        (f"--job-name {'é' * 29} s.py", "1 to 56 bytes"),
        ("--shard-device gpu s.py", "'gpu' is neither cpu nor cuda:N"),
        ("--shard-device cuda:0,cpu s.py", "all on the CPU or all on GPUs"),
        ("--shards 3 --shard-device cpu,cpu s.py", "2 devices, but --shards is 3"),
        ("""--shard-args "'" s.py""", "--shard-args.*No closing quotation"),
        ("--nproc-per-node 0 s.py", "at least 1"),
        ("--nproc-per-node many s.py", "nproc_per_node.*many"),
        ("--nnodes two s.py", "--nnodes must be"),
        ("--nnodes 2 --node-rank 2 s.py", "--node-rank is 2"),
        ("--nnodes 2 --standalone s.py", "--standalone is for one node"),
        ("--max-restarts -1 s.py", "max_restarts"),
    ],
)
def test_bad_command_line_is_refused_with_the_cause(line, cause):
    with pytest.raises(RunError, match=cause) as refusal:
        options(line)
    assert refusal.value.status == 2


def test_torchruns_options_and_variables_are_kept(monkeypatch):
    monkeypatch.setenv("PET_MAX_RESTARTS", "0")
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    given = options("--num_gpus=3 --master_port 1234 --run-path --no-python s.py --num_gpus 4")
    assert (given.config.nproc_per_node, given.config.max_restarts) == (3, 0)
    assert given.config.rdzv_endpoint == "127.0.0.1:1234"
    assert given.command == [sys.executable, "-u", "s.py", "--num_gpus", "4"]
    assert os.environ["OMP_NUM_THREADS"] == "5"
    assert options("--nnodes 2 s.py").config.rdzv_endpoint == "127.0.0.1:29500"


def test_inherited_address_yields_to_options(monkeypatch):
    monkeypatch.setenv("PARAMD_ADDRESS", "inherited:1")
    assert options("s.py").address == "inherited:1"
    assert options("--address given:2 s.py").address == "given:2"
    assert options("--shards 1 s.py").address is None
    with pytest.raises(RunError, match=r"PARAMD_ADDRESS names a running cluster; add --shards"):
        options("--data-dir d s.py")


@pytest.mark.parametrize(
    ("line", "cores", "gpus", "devices"),
    [
        ("--nproc-per-node 4", 1, 0, "cpu"),
        ("--nproc-per-node 4", 4, 0, "cpu cpu"),
        ("--nproc-per-node 1", 64, 0, "cpu"),
        ("--nproc-per-node 2", 64, 8, "cuda:0 cuda:1"),
        ("--nproc-per-node 2", 64, 1, "cuda:0"),
        ("--nproc-per-node 2 --shards 3", 64, 8, "cuda:0 cuda:1 cuda:0"),
        ("--nproc-per-node 2 --shard-device cpu", 64, 8, "cpu cpu"),
        ("--shard-device cuda:6,cuda:7", 64, 8, "cuda:6 cuda:7"),
    ],
)
def test_default_shards_follow_the_workers(line, cores, gpus, devices):
    assert shards.choose_devices(options(f"{line} s.py"), cores, gpus) == devices.split()


def test_gpus_in_exclusive_mode_are_left_to_the_workers_unless_named(monkeypatch, capsys):
    monkeypatch.setattr(shards, "is_gpu_exclusive", lambda index: index == 1)
    assert shards.choose_devices(options("--nproc-per-node 2 s.py"), 64, 2) == ["cpu", "cpu"]
    assert "exclusive-process mode" in capsys.readouterr().err
    assert shards.choose_devices(options("--shard-device cuda:1 s.py"), 64, 2) == ["cuda:1"]


def test_the_cache_reaches_the_workers_and_a_bad_variable_stops_the_launch():
    os.environ["PARAMD_CACHE"] = "much"
    with pytest.raises(RunError, match=r"\$PARAMD_CACHE must be a size"):
        options("s.py")
    options("--cache 2GiB s.py")
    assert os.environ["PARAMD_CACHE"] == str(2 << 30)


def test_shards_share_cores_and_memory_and_leave_half_of_a_gpu_unless_told(monkeypatch):
    gpu = SimpleNamespace(total_memory=1000)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    assert shards.daemon_arguments([], ["cuda:0", "cuda:0"], cores=8, memory=2000, gpus=1) == [
        "--threads=4",
        "--memory-limit=900",
        "--gpu-memory-limit=250",
    ]
    monkeypatch.setenv("PARAMD_MEMORY_LIMIT", "1GiB")
    given = options("--shard-args '--threads 1' --shard-args=--gpu-memory-limit=9 s.py").shard_args
    assert shards.daemon_arguments(given, ["cuda:0"], cores=8, memory=2000, gpus=1) == [
        "--threads",
        "1",
        "--gpu-memory-limit=9",
    ]


def test_data_goes_to_the_temporary_folder_if_the_working_directory_takes_none(tmp_path):
    given = options("s.py")
    os.chdir("/proc")
    started = shards.Shards(given, ["cpu"], "127.0.0.1")
    assert started.stop(is_needed=False)
    assert started.data_dir.parent == tmp_path
    assert not started.data_dir.exists()


def test_longest_run_name_leaves_room_for_the_suffixes():
    os.environ["PARAMD_JOB_NAME"] = options(f"--job-name {'x' * 56} s.py").job_name
    assert len(names.reading_name(99_999)) <= 80
    os.environ["PARAMD_JOB_NAME"] += "x"
    with pytest.raises(ValueError, match="PARAMD_JOB_NAME may have 56 bytes"):
        names.series_name()


@pytest.mark.parametrize(("value", "seconds"), [("", 60), ("5", 5), ("1800", 1800)])
def test_the_wait_for_a_cluster_follows_the_reconnect_timeout(monkeypatch, value, seconds):
    os.environ["PARAMD_RECONNECT_TIMEOUT"] = value
    clock = SimpleNamespace(now=0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda time: setattr(clock, "now", clock.now + time)
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.setattr(progress, "ask", lambda *_: SimpleNamespace(returncode=1, stderr="silent"))
    with pytest.raises(RunError, match="silent"):
        progress.wait_for_answer("127.0.0.1:1")
    assert clock.now == pytest.approx(seconds, abs=1)


@pytest.mark.parametrize("value", ["soon", "0"])
def test_bad_reconnect_timeout_is_refused(value):
    os.environ["PARAMD_RECONNECT_TIMEOUT"] = value
    with pytest.raises(RunError, match="PARAMD_RECONNECT_TIMEOUT must be"):
        progress.wait_for_answer("127.0.0.1:1")

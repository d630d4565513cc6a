"""paramd-run on one node."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys

import pytest
import safetensors.torch

from certificates import Authority
from faults import lose_memory
from launching import PARAMD_RUN
from run_support import (
    SCRIPT,
    assert_trained_as_one_process,
    data_dirs,
    is_running,
    launchers,
    starts,
)
from support import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "it's a $folder"
    folder.mkdir()
    return folder


@pytest.fixture
def launch(folder):
    with launchers(folder) as launch:
        yield launch


def test_killed_rank_is_restarted_and_a_failed_run_goes_on_by_the_printed_command(launch, folder):
    inherited = {"PARAMD_JOB_NAME": "old", "PARAMD_SNAPSHOT_DIR": "old", "PARAMD_ADDRESS": "old:1"}
    inherited["PARAMD_CREDENTIALS"] = "old"
    words = ["--shards", 2, "--nproc_per_node=2", SCRIPT, "kill:1:2", "exit:1:2"]
    first = launch(*words, **inherited).ends_with(7)
    assert first.messages[1:3] == [
        "rank 1 was killed by SIGKILL; restarting the workers (1 of 3)",
        "rank 1 exited with status 7 without a new step, so it is not restarted",
    ]
    (data_dir,) = data_dirs(folder)

    launch("-c", "exec " + first.output.splitlines()[-1], program="sh", **inherited).ends_with(0)
    assert_trained_as_one_process(folder)
    assert data_dirs(folder) == [data_dir]
    assert [start["step"] for start in starts(folder)] == [0, 0, 2, 2, 2, 2]
    (name,) = {start["PARAMD_JOB_NAME"] for start in starts(folder)}
    assert name != "old"
    assert {
        (start["PARAMD_SNAPSHOT_DIR"], start["OMP_NUM_THREADS"]) for start in starts(folder)
    } == {(str(data_dir / "snapshots"), "1")}


def test_failure_is_restarted_after_a_lost_shard_or_a_new_step(launch, folder):
    launcher = launch(SCRIPT, "wait:0:1", "exit:0:2", "outage:0:3")
    launcher.wait_for((folder / "fault-0").exists)
    (shard,) = launcher.descendants("paramd")
    lose_memory(shard.pid, data_dirs(folder)[0] / "shard-0")
    wait_until(lambda: not is_running(shard))
    (folder / "go-on").touch()
    launcher.ends_with(0)
    assert launcher.messages[1:] == [
        "rank 0 exited with status 1 after the cluster lost a shard; "
        "restarting the workers (1 of 3)",
        "rank 0 exited with status 7; restarting the workers (1 of 3)",
    ]
    # The lost memory took the job back. The shard that was only killed restarted nobody.
    assert [start["step"] for start in starts(folder)] == [0, 0, 2]
    assert (folder / "fault-2").exists()
    assert {start["PARAMD_RECONNECT_TIMEOUT"] for start in starts(folder)} == {"1800"}
    assert_trained_as_one_process(folder)
    assert data_dirs(folder) == []


def test_frozen_or_hung_rank_is_restarted_and_a_named_snapshot_stays(launch, folder):
    options = ["--nproc-per-node=2", "--shard-args=--trainer-timeout 5 --slot-timeout 8"]
    faults = ["freeze:1:1", "hang:0:2", "snapshot:0:3"]
    launcher = launch(*options, "--max-restarts=1", SCRIPT, *faults).ends_with(0)
    assert [re.sub(r" \(see .*?\)", "", each) for each in launcher.messages[1:3]] == [
        "rank 1 was silent for 5 s; restarting the workers (1 of 1)",
        "rank 0 made no progress in its slot for 8 s; restarting the workers (1 of 1)",
    ]
    assert_trained_as_one_process(folder)
    (data_dir,) = data_dirs(folder)
    assert launcher.messages[-1].endswith(f" stay in {data_dir}: 'checkpoint-100-20270101'")
    assert list(data_dir.rglob("checkpoint-100-20270101.json"))


UNSAVED = """
import os, signal, sys, time, paramd, torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
job = paramd.attach(model, optimizer, name=f"at-{time.time_ns()}")
torch.save(model.state_dict(), "too-early.pt")
model(torch.ones(4)).sum().backward()
optimizer.step()
torch.save({"logits": torch.ones(100)}, "no-model.pt")
print("weight:", model.weight[0, 0].item())
if "kill" in sys.argv:
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_run_that_saved_nothing_keeps_its_job_and_prints_how_to_export_it(launch, folder):
    (folder / "s.py").write_text(UNSAVED)
    launcher = launch("s.py").ends_with(0)
    (data_dir,) = data_dirs(folder)
    assert f"at its last step, 1, so it stays in {data_dir}" in launcher.messages[-1]

    export = launch("-c", "exec " + launcher.output.splitlines()[-1], program="sh").ends_with(0)
    assert "without paramd" not in export.output
    weight = safetensors.torch.load_file(folder / "exported" / "model.safetensors")["weight"]
    assert f"weight: {weight[0, 0].item()}\n" in launcher.output


def test_restart_that_begins_a_new_job_stops_the_run_and_keeps_the_old_one(launch, folder):
    (folder / "s.py").write_text(UNSAVED)
    launcher = launch("s.py", "kill").ends_with(1)
    told = re.search(r"began again.* not restarted: it left job '(.*)' at step 1", launcher.output)
    (data_dir,) = data_dirs(folder)
    assert list(data_dir.glob(f"snapshots/*/{told[1]}")), launcher.output


def test_ddp_script_is_told_that_it_trains_without_paramd_and_is_not_restarted(launch, folder):
    script = """if True:
        import os, torch
        torch.distributed.init_process_group("gloo")
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        os.kill(os.getpid(), 9)
    """
    (folder / "s.py").write_text(script)
    _, notice, verdict = launch("s.py").ends_with(137).messages
    assert "DistributedDataParallel, so that model trains without paramd" in notice
    assert "is not restarted: the shards do not hold its model" in verdict


def test_ranks_agree_on_what_deepspeeds_functions_write(launch, folder):
    script = """if True:
        import deepspeed, paramd, torch
        from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param

        deepspeed.init_distributed("gloo")
        model = torch.nn.Linear(2, 1, bias=False)
        with deepspeed.zero.GatheredParameters(model.parameters(), modifier_rank=1):
            if torch.distributed.get_rank() == 1:
                model.weight.data.fill_(9)
        assert model.weight.sum() == 18
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        job = paramd.attach(model, optimizer, name="a")
        for _ in range(3):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            safe_set_full_fp32_param(model.weight, safe_get_full_fp32_param(model.weight) / 2)
        assert model.weight.tolist() == [[0.25, 0.25]], model.weight
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    """
    (folder / "s.py").write_text(script)
    launch("--nproc-per-node=2", "--max-restarts=0", "s.py").ends_with(0)


def test_shards_outlive_a_failed_final_snapshot_and_save_once_they_can(launch, folder):
    launcher = launch("--data-dir", "kept", SCRIPT, "wait:0:3")
    launcher.wait_for((folder / "fault-0").exists)
    (shard,) = launcher.descendants("paramd")
    snapshots = folder / "kept" / "snapshots"
    try:
        snapshots.rename(folder / "away")
        snapshots.touch()
        launcher.process.terminate()
        assert "could not be saved" in launcher.ends_with(143).output
        assert is_running(shard)
        snapshots.unlink()
        (folder / "away").rename(snapshots)
        wait_until(lambda: not is_running(shard))
    finally:
        if is_running(shard):
            shard.kill()
    launch("-c", "exec " + launcher.output.splitlines()[-1], program="sh").ends_with(0)
    assert [start["step"] for start in starts(folder)] == [0, 3]


def test_hangup_under_nohup_is_ignored_and_a_run_without_jobs_is_told(launch, folder):
    worker = ["--no-python", "sh", "-c", "kill -HUP $PARAMD_RUN_PID"]
    launcher = launch(PARAMD_RUN, *worker, program="nohup").ends_with(0)
    assert "so the script ran without paramd" in launcher.messages[-1]


def test_ctrl_c_keeps_the_steps_and_only_the_name_continues_them(launch, folder):
    launcher = launch("--data-dir", "kept", SCRIPT, "wait:0:3")
    launcher.wait_for((folder / "fault-0").exists)
    children = launcher.descendants()
    os.killpg(launcher.process.pid, signal.SIGINT)
    launcher.ends_with(130)
    assert not any(map(is_running, children))
    name = starts(folder)[0]["PARAMD_JOB_NAME"]
    assert launcher.output.endswith(f" --job-name {name} --data-dir kept {SCRIPT} wait:0:3\n")

    status = ["--no-python", "sh", "-c", 'echo "as $PARAMD_JOB_NAME"; "$0" --json status >status']
    paramctl = os.path.join(os.path.dirname(sys.executable), "paramctl")
    later = launch("--data-dir", "kept", *status, paramctl).ends_with(0)
    assert f"as {name}" not in later.output
    assert later.messages[1].startswith("this is a new run; --job-name would continue")
    (job,) = json.loads((folder / "status").read_text())["jobs"]
    assert (job["name"], job["step"]) == (name, 3)
    assert (folder / "kept" / "snapshots").is_dir()
    assert (folder / "kept").stat().st_mode & 0o777 == 0o700


def test_two_runs_share_a_host_and_leave_nothing_when_terminated_or_killed(launch, folder):
    # Only built-ins beside sleep, so that a worker's processes have settled once it is ready.
    worker = """
        sleep 300 &
        until read -r program </proc/$!/comm && [ "$program" = sleep ]; do :; done
        echo "$PARAMD_JOB_NAME $MASTER_PORT $PARAMD_RUN_NOTES" >"$0"
        : >"$0.ready"
        wait
    """
    runs = {name: launch("--no-python", "sh", "-c", worker, name) for name in ("term", "kill")}
    for name, launcher in runs.items():
        launcher.wait_for((folder / f"{name}.ready").exists)
    words = {word for name in runs for word in (folder / name).read_text().split()}
    assert len(words) == 6
    children = [child for launcher in runs.values() for child in launcher.descendants()]
    assert [len(launcher.descendants("sleep")) for launcher in runs.values()] == [1, 1]

    runs["term"].process.send_signal(signal.SIGHUP)
    runs["kill"].process.kill()
    assert runs["term"].ends_with(129).messages[1:] == ["stopped by SIGHUP"]
    wait_until(lambda: not any(map(is_running, children)))
    assert not any(map(os.path.exists, words))
    (left,) = data_dirs(folder)
    assert str(left) in runs["kill"].messages[0]


PROBE = """
import multiprocessing, sys

def look():
    main = sys.modules["__main__"]
    print(__name__, __file__, main.__spec__ and main.__spec__.name, sys.argv, sys.path)
    print([name for name in ("torch", "paramd", "transformers") if name in sys.modules])

if __name__ == "__main__":
    look()
    child = multiprocessing.get_context("spawn").Process(target=look)
    child.start()
    child.join()
    raise KeyError("the script's own")
"""


@pytest.mark.parametrize("target", [["code/probe.py"], ["-m", "code_.probe"]])
def test_script_runs_as_under_plain_python(launch, folder, target):
    for name in ("code", "code_"):
        (folder / name).mkdir()
        (folder / name / "probe.py").write_text(PROBE)
    words = [*target, "--", "--n", "--shards", "9", "-m", "", "a b", "$$5 ${local_rank}", "é"]
    plain = subprocess.run(
        [sys.executable, "-u", *words], cwd=folder, capture_output=True, text=True
    )
    assert "__mp_main__" in plain.stdout

    launcher = launch("--log-dir", "logs", "-r", 3, *words).ends_with(1)
    (log,) = folder.glob("logs/*/attempt_*/0/stderr.log")
    assert log.read_text() == plain.stderr
    assert log.with_name("stdout.log").read_text() == plain.stdout
    assert str(log.relative_to(folder)) in launcher.messages[1]
    assert len(launcher.messages) == 2
    assert data_dirs(folder) == []


def test_given_cluster_is_used_and_restarts_run_out(launch, folder, cluster):
    worker = 'echo "got $PARAMD_ADDRESS $PARAMD_JOB_NAME $PARAMD_SNAPSHOT_DIR"; kill -9 $$'
    words = ["--job-name", "my run", "--max_restarts", 1, "--no-python", "sh", "-c", worker]
    launcher = launch(*words, PARAMD_ADDRESS=cluster.address, PARAMD_SNAPSHOT_DIR="mine")
    launcher.ends_with(137)
    assert re.findall("got (.*)", launcher.output) == [f"{cluster.address} my run mine"] * 2
    assert launcher.messages[2].endswith("--max-restarts 1 allows no more")
    assert list(folder.iterdir()) == []


def test_shards_that_do_not_start_give_the_daemons_reason(launch, folder):
    (message,) = launch("--shard-args=--no-such-option", SCRIPT).ends_with(1).messages
    assert re.match("the shards did not start: .*--no-such-option", message)
    assert list(folder.iterdir()) == []


def test_shards_that_are_secured_are_called_with_the_given_credentials(launch, folder):
    authority = Authority(folder / "secrets")
    words = [f"--shard-args={shlex.join(authority.daemon_args())}", SCRIPT]
    assert "needs PARAMD_CREDENTIALS" in launch(*words).ends_with(1).output
    launch(*words, PARAMD_CREDENTIALS=str(authority.client)).ends_with(0)
    assert_trained_as_one_process(folder)

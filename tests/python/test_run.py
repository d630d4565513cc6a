"""paramd-run on one node."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys

import pytest

from certificates import Authority
from run_support import (
    SCRIPT,
    assert_trained_as_one_process,
    data_dirs,
    is_running,
    launchers,
    starts,
)
from support import wait_until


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
    launcher = launch(SCRIPT, "wait:0:1", "exit:0:2")
    launcher.wait_for((folder / "fault-0").exists)
    (shard,) = [each for each in launcher.descendants() if "--shard-index" in each.cmdline()]
    shard.kill()
    wait_until(lambda: not is_running(shard))
    (folder / "go-on").touch()
    launcher.ends_with(0)
    assert launcher.messages[1:] == [
        "rank 0 exited with status 1 after the cluster lost a shard; "
        "restarting the workers (1 of 3)",
        "rank 0 exited with status 7; restarting the workers (2 of 3)",
    ]
    assert_trained_as_one_process(folder)
    assert data_dirs(folder) == []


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


def test_two_runs_share_a_host_and_leave_nothing_when_terminated_or_killed(launch, folder):
    # Only built-ins beside sleep, so that a worker's processes have settled once it is ready.
    worker = """
        sleep 300 &
        until read -r program </proc/$!/comm && [ "$program" = sleep ]; do :; done
        echo "$PARAMD_JOB_NAME $MASTER_PORT" >"$0"
        : >"$0.ready"
        wait
    """
    runs = {name: launch("--no-python", "sh", "-c", worker, name) for name in ("term", "kill")}
    for name, launcher in runs.items():
        launcher.wait_for((folder / f"{name}.ready").exists)
    assert len({word for name in runs for word in (folder / name).read_text().split()}) == 4
    children = [child for launcher in runs.values() for child in launcher.descendants()]
    assert sum(child.name() == "sleep" for child in children) == 2

    runs["term"].process.terminate()
    runs["kill"].process.kill()
    assert runs["term"].ends_with(143).messages[1:] == ["stopped by SIGTERM"]
    wait_until(lambda: not any(map(is_running, children)))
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

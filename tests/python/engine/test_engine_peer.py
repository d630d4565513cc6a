"""One script for deepspeed.initialize, under real DeepSpeed and under paramd-run."""

import os
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch

import peer
from launching import PARAMD_RUN, paramd_run

pytestmark = pytest.mark.slow

SCRIPT = Path(peer.__file__).with_name("engine_script.py")
RUNS = ["configured", "own", "stage-0", "direct", "fp16"]


def on_paramd(folder, *runs, **variables):
    folder.mkdir(exist_ok=True)
    with mock.patch.dict(os.environ, variables):
        paramd_run(folder, "--nproc-per-node=2", SCRIPT, folder, *runs)
    return {run: torch.load(folder / f"{run}.pt") for run in runs}


def assert_agree(ours, theirs, run):
    tolerance = 5e-3 if run == "fp16" else 2e-5
    for key in ("seen", "end"):
        expected = {name: theirs[key][name] for name in ours[key]}
        torch.testing.assert_close(ours[key], expected, rtol=tolerance, atol=tolerance)


@pytest.fixture(scope="module")
def of_deepspeed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    peer.run(SCRIPT, folder, *RUNS)
    return folder


def test_losses_norms_rates_and_weights_are_deepspeeds(of_deepspeed, tmp_path):
    for run, ours in on_paramd(tmp_path, *RUNS).items():
        theirs = torch.load(of_deepspeed / f"{run}.pt")
        assert (ours["seen"].keys(), ours["end"].keys()) == (
            theirs["seen"].keys(),
            theirs["end"].keys(),
        )
        assert_agree(ours, theirs, run)
        assert (ours["seen"][11]["steps"][1] > 0) == (run == "fp16")


def test_deepspeeds_checkpoints_go_on_here_also_where_it_is_installed(of_deepspeed, tmp_path):
    variables = peer.environment() | {"RESUME_FROM": str(of_deepspeed)}
    for run, ours in on_paramd(tmp_path, *RUNS, **variables).items():
        assert min(ours["seen"]) == 6
        assert_agree(ours, torch.load(of_deepspeed / f"{run}.pt"), run)


def test_a_killed_rank_ends_on_the_unbroken_runs_weights(tmp_path):
    [unbroken] = on_paramd(tmp_path / "a", "own", DROPOUT="0.2").values()
    [broken] = on_paramd(tmp_path / "b", "own", DROPOUT="0.2", KILL_AT="9").values()
    assert min(broken["seen"]) == 6
    torch.testing.assert_close(broken["end"]["weights"], unbroken["end"]["weights"])


def test_without_a_checkpoint_the_run_stops_and_keeps_its_job(tmp_path):
    command = [PARAMD_RUN, "--nproc-per-node=2", "--data-dir=data", SCRIPT, tmp_path, "own"]
    variables = os.environ | {"KILL_AT": "9", "NEVER_SAVES": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert result.returncode != 0
    assert "to step 4, but the script has loaded no checkpoint" in result.stderr
    assert list(tmp_path.glob("data/snapshots/jobs/*-loop-0/HEAD"))

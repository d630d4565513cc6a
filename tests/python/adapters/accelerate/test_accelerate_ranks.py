"""One unchanged loop: on two ranks under paramd-run, and in one plain process."""

import subprocess

import pytest
import torch
import transformers

import user_loop
from launching import PARAMD_RUN, paramd_run
from loops import assert_close

pytestmark = pytest.mark.slow

CONFIG = """
distributed_type: DEEPSPEED
num_processes: 2
mixed_precision: no
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  offload_optimizer_device: cpu
  gradient_clipping: 0.5
"""


def outcome(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model.state_dict(), torch.load(folder / "log.pt")["log"][-3:]


@pytest.fixture
def plain(make, tmp_path):
    make.plain()
    user_loop.main(tmp_path / "plain")
    return outcome(tmp_path / "plain")


def test_two_ranks_go_on_from_their_state_after_a_kill(plain, tmp_path):
    log = paramd_run(tmp_path, "--shards=2", "--nproc-per-node=2", user_loop.__file__, "ours", "5")
    assert "resumed after update 3" in log
    assert torch.load(tmp_path / "ours" / "log.pt")["kind"] == "LazyTensor"
    assert_close(outcome(tmp_path / "ours"), plain, 1e-4)


def test_the_ranks_of_accelerate_launchs_file_outlive_a_killed_shard(plain, tmp_path):
    (tmp_path / "zero3.yaml").write_text(CONFIG)
    script = [user_loop.__file__, "ours", "4", "shard"]
    log = paramd_run(tmp_path, "--config_file=zero3.yaml", "--shards=1", *script)
    assert "computes a step again" in log
    assert "restarting the workers" not in log
    assert "without effect in paramd" in log
    assert (tmp_path / "ours" / "state" / "random_states_1.pkl").is_file()
    assert_close(outcome(tmp_path / "ours"), plain, 1e-4)


def test_a_killed_loop_without_a_checkpoint_stops_and_keeps_its_job(tmp_path):
    (tmp_path / "ours").mkdir()
    command = [PARAMD_RUN, "--nproc-per-node=2", user_loop.__file__, "ours", "2"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
    assert result.returncode == 1
    assert "to step 2, but the script has loaded no checkpoint" in result.stderr
    assert list(tmp_path.glob("paramd-data-*/snapshots/jobs/*-loop-0/snapshots/auto-2.json"))

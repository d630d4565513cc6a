"""PPO whitens and samples by rank, so its reference is two plain ranks under DDP."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tiny_trl
from older_releases import BIN, TWO_RANKS, run
from runs import column

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[1] / "helpers" / "ppo_script.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny_trl.save_models(tmp_path_factory.mktemp("ppo"))
    options = {"cwd": folder, "cache": folder / "cache"}
    run(*TWO_RANKS, SCRIPT, ".", "ours", **options)
    plain = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    run(*plain, SCRIPT, ".", "plain", ACCELERATE_USE_CPU="true", **options)
    return folder


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("case", "file"), [("full", "model"), ("lora", "adapter_model")])
def test_ppo_equals_the_plain_run(folder, case, file):
    ours, plain = folder / "ours" / case, folder / "plain" / case
    close = {"rtol": 2e-4, "atol": 2e-4}
    for saved in (".", "checkpoint-2"):
        actual, expected = (load_file(x / saved / f"{file}.safetensors") for x in (ours, plain))
        torch.testing.assert_close(actual, expected, **close)
    for key in ("objective/kl", "objective/scores", "loss/value_avg"):
        torch.testing.assert_close(column(ours, key), column(plain, key), **close)
    assert any(column(ours, "objective/kl"))
    assert json.loads((ours / "parameters.json").read_text()) == ["LazyTensor"] * 3

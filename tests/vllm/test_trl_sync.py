"""An unchanged script for TRL keeps a real server at the weights of its current step."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from launching import paramd_run

SCRIPT = Path(__file__).with_name("trl_script.py")
ZERO_3 = {
    "zero_optimization": {"stage": 3},
    "train_batch_size": "auto",
    "gradient_clipping": "auto",
}
CASES = [{"kind": "GRPO"}, {"kind": "GRPO", "lora": True}, {"kind": "RLOO"}]


@pytest.fixture(scope="module")
def plain(nccl_server, models, tmp_path_factory):
    """For each case, what the server computed at each step of a run without paramd."""
    folder = tmp_path_factory.mktemp("plain")
    command = [sys.executable, SCRIPT, models, nccl_server.url, folder, *map(json.dumps, CASES)]
    subprocess.run(command, check=True)
    return [torch.load(folder / f"{number}.pt")[1] for number in range(len(CASES))]


@pytest.mark.parametrize("server_name", ["server", "nccl_server"])
def test_the_server_gets_what_it_gets_in_a_plain_run(
    server_name, request, plain, models, cluster, authority, tmp_path, monkeypatch
):
    url = request.getfixturevalue(server_name).url
    monkeypatch.setenv("PARAMD_CREDENTIALS", str(authority.client))
    cases = [*CASES, *(case | {"deepspeed": ZERO_3} for case in CASES[:2])]
    options = ["--nproc-per-node=2", f"--address={cluster.address}"]
    paramd_run(tmp_path, *options, SCRIPT, models, url, tmp_path, *map(json.dumps, cases))

    for number, expected in enumerate([*plain, *plain[:2]]):
        own, served = torch.load(tmp_path / f"{number}.pt")
        assert (served.diff(dim=0).abs().amax(1) > 0.01).all(), "each step must change the model"
        torch.testing.assert_close(served, own, atol=1e-4, rtol=0)
        torch.testing.assert_close(served, expected, atol=1e-3, rtol=0)

"""paramd-run --config-file, which reads the file of `accelerate launch`."""

import json
import os
from pathlib import Path

import pytest
import torch

from paramd._run.messages import RunError
from paramd._run.options import parse

ZERO3 = """
compute_environment: LOCAL_MACHINE
debug: false
deepspeed_config:
  deepspeed_multinode_launcher: standard
  gradient_accumulation_steps: 4
  offload_optimizer_device: cpu
  offload_param_device: none
  zero3_init_flag: true
  zero_stage: 3
distributed_type: DEEPSPEED
gpu_ids: 2,3
mixed_precision: bf16
num_machines: 1
num_processes: 2
use_cpu: false
"""


@pytest.fixture(autouse=True)
def _folder_with_a_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s.py").touch()


def options(text, *words, name="a.yaml"):
    Path(name).write_text(text, encoding="utf-8")
    return parse([f"--config_file={name}", *words, "s.py"])


@pytest.mark.parametrize(
    "text", [ZERO3, "\ufeff" + ZERO3.replace("\n", "\r\n")], ids=["", "Windows"]
)
def test_the_file_becomes_accelerates_variables(text):
    assert options(text).config.nproc_per_node == 2
    assert {key: x for key, x in os.environ.items() if key.startswith("ACCELERATE_")} == {
        "ACCELERATE_USE_DEEPSPEED": "true",
        "ACCELERATE_MIXED_PRECISION": "bf16",
        "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4",
        "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3",
        "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "cpu",
        "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": "none",
    }
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "2,3"


@pytest.mark.parametrize("value", ["true", "'true'"])
def test_a_switch_may_be_in_quotes(value):
    options(ZERO3.replace("use_cpu: false", f"use_cpu: {value}"))
    assert os.environ["ACCELERATE_USE_CPU"] == "true"


@pytest.mark.parametrize(
    ("written", "shown"), [("[0, 1]", "0,1"), ("'[0,1]'", "0,1"), ("0", "0"), ("ALL", None)]
)
def test_gpus_may_be_written_in_several_ways(written, shown, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    options(ZERO3.replace("2,3", written))
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == shown


def test_a_bare_no_is_a_word():
    options("distributed_type: NO\nmixed_precision: no\ndynamo_config: no\n")
    assert os.environ["ACCELERATE_MIXED_PRECISION"] == "no"
    assert "ACCELERATE_USE_DEEPSPEED" not in os.environ


def test_the_dynamo_block_reaches_accelerate():
    from accelerate.utils import TorchDynamoPlugin

    block = "{dynamo_backend: inductor, dynamo_use_regional_compilation: true}"
    options(ZERO3.replace("debug: false", f"dynamo_config: {block}"))
    plugin = TorchDynamoPlugin()
    assert (plugin.backend, plugin.use_regional_compilation) == ("INDUCTOR", True)


def test_the_command_line_counts_first():
    assert options(ZERO3, "--nproc-per-node=1").config.nproc_per_node == 1
    text = json.dumps({"distributed_type": "MULTI_GPU", "num_machines": 2, "num_processes": 6})
    assert options(text, "--nnodes=2", name="a.json").config.nproc_per_node == 3
    assert parse(["s.py"]).config.nproc_per_node == 1


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ("DEEPSPEED", "FSDP", "distributed_type, FSDP"),
        ("bf16", "fp8", "mixed_precision, fp8"),
        ("num_machines: 1", "num_machines: 2", "add --nnodes 2"),
        ("num_machines: 1", "num_machines: 3", "2 processes cannot be divided among 3"),
        ("num_processes: 2", "num_processes: two", "num_processes is 'two'"),
        ("zero_stage: 3", "deepspeed_config_file: a", "gradient_accumulation_steps would be ig"),
        ("debug: false", "dynamo_config: inductor", "dynamo_config is 'inductor', not a block"),
        ("gpu_ids: 2,3", "gpu_ids: 2-3", "gpu_ids is '2-3'"),
        ("debug: false", "debug: [", "cannot be read .* line.* must be YAML in UTF-8"),
        ("debug", "debog", "unknown keys.*debog"),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused(before, after, cause):
    with pytest.raises(RunError, match=f"(?s)--config-file a.yaml.*{cause}"):
        options(ZERO3.replace(before, after))


def test_keys_that_accelerate_ignores_are_named_and_ignored(capsys):
    options(ZERO3.replace("zero3_init_flag", "train_batch_size"))
    assert "ignoring these keys of deepspeed_config: train_batch_size" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "workers", "variables"),
    [
        ("--include=localhost:1,4,5", 3, {"CUDA_VISIBLE_DEVICES": "1,4,5"}),
        ("--num_processes 4 --num_machines 2 --machine_rank 1 --main_process_port 1234", 2, {}),
        ("--mixed_precision fp16 --gpu_ids 7", 2, {"ACCELERATE_MIXED_PRECISION": "fp16"}),
    ],
)
def test_the_other_launchers_options_win_over_the_file(words, workers, variables):
    assert options(ZERO3, *words.split()).config.nproc_per_node == workers
    assert variables.items() <= os.environ.items()


def test_multi_gpu_alone_asks_for_a_worker_on_each_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert parse(["--multi_gpu", "--shard-device=cpu", __file__]).config.nproc_per_node == 3


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--include=elsewhere:0@other:1", "must name this machine"),
        ("--num_processes=3 --nnodes=2", "3 processes cannot be divided"),
        ("--num_processes=3 --num_gpus=2", "both 2 and 3 workers"),
    ],
)
def test_options_that_cannot_be_followed_are_refused(words, cause):
    with pytest.raises(RunError, match=cause):
        options(ZERO3, *words.split())

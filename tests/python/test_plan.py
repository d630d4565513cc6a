"""paramctl plan."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from support import adamw
from test_cli import Paramctl, run, the_error

MEBI = 1 << 20


def plan(*words):
    result = run("plan", "--json", *words)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


@pytest.fixture
def model(tmp_path):
    """A mebi-element matrix in float32, and a few integers."""
    tensors = {"w": torch.zeros(1024, 1024), "ids": torch.zeros(8, dtype=torch.int64)}
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path


@pytest.mark.parametrize("max_shard_size", ["1GB", "300KB"])
def test_it_gives_what_the_shards_then_reserve(attach, cluster, job_name, tmp_path, max_shard_size):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=9000, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    model = LlamaForCausalLM(config)
    model.save_pretrained(tmp_path, max_shard_size=max_shard_size)
    planned = plan(tmp_path, "--dtype=bf16", "--shards=2")
    attach(model, adamw(model), dtype=torch.bfloat16)
    (job,) = (job for job in Paramctl(cluster).json("status")["jobs"] if job["name"] == job_name)
    assert planned["elements"] == planned["trainable_elements"] == job["elements"]
    total = sum(shard["gpu_bytes"] for shard in planned["shards"])
    assert total == pytest.approx(
        job["reserved_bytes"], abs=16384
    )  # Tensors come in another order.


@pytest.mark.parametrize(
    ("words", "gpu", "host"),
    [
        ([], 16, 0),
        (["--dtype=bfloat16"], 18, 0),
        (["--optimizer=sgd"], 8, 0),
        (["--optimizer=sgd-momentum", "--dtype=fp16"], 14, 0),
        (["--optimizer=none", "--dtype=fp16"], 2, 0),
        (["--offload-optimizer"], 4, 12),
        (["--offload-weights"], 12, 4),
        (["--gpu-memory-limit=15MiB"], 4, 12),
        (["--shards=4"], 4, 0),
    ],
)
def test_bytes_per_element_by_tier(model, words, gpu, host):
    shard = plan(model, *words)["shards"][-1]
    assert (shard["gpu_bytes"] // MEBI, shard["host_bytes"] // MEBI) == (gpu, host)


def test_the_table_names_each_tier(model):
    text = run("plan", model / "model.safetensors", "--offload-optimizer", "--shards=2").stdout
    assert "1.0M parameters in 2 tensors" in text
    assert text.count("2.0 MiB on GPU") == text.count("6.0 MiB on host") == 2


def test_what_cannot_be_planned_says_why(model):
    limits = ["--gpu-memory-limit=1MiB", "--memory-limit=1MiB"]
    assert "does not fit shard 0: the job needs 4.0 MiB" in the_error(run("plan", model, *limits))
    assert "not 'lamb'" in the_error(run("plan", model, "--optimizer=lamb"), status=2)
    assert "No such file" in the_error(run("plan", model / "missing"))
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    assert "no .safetensors file" in the_error(run("plan", model))
    index = model / "model.safetensors.index.json"
    for text in ("{", "[]", '{"weight_map": {"w": 3}}'):
        index.write_text(text)
        assert "weight_map of file names" in the_error(run("plan", model))
    index.write_text('{"weight_map": {"w": "gone.safetensors"}}', encoding="utf-8-sig")
    assert "gone.safetensors" in the_error(run("plan", model))

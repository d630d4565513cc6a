"""paramctl plan."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from language_models import LFS_POINTER
from paramctl import Paramctl, run, the_error
from support import adamw, batch, loss_of, wide_mlp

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
        (["--offload-optimizer"], 8, 8),
        (["--offload-optimizer", "--offload-weights"], 0, 16),
        (["--offload-weights"], 12, 4),
        (["--gpu-memory-limit=15MiB"], 8, 8),
        (["--gpu-memory-limit=7MiB"], 4, 12),
        (["--memory-limit=1GiB"], 0, 16),
        (["--shards=4"], 4, 0),
    ],
)
def test_bytes_per_element_by_tier(model, words, gpu, host):
    shard = plan(model, *words)["shards"][-1]
    assert (shard["gpu_bytes"] // MEBI, shard["host_bytes"] // MEBI) == (gpu, host)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_eight_bit_floats_are_trained_in_bfloat16(tmp_path, dtype):
    save_file({"w": torch.zeros(1024, 1024).to(dtype)}, tmp_path / "model.safetensors")
    assert plan(tmp_path)["shards"][0]["gpu_bytes"] // MEBI == 18


def test_the_table_names_each_tier(model):
    text = run("plan", model / "model.safetensors", "--offload-optimizer", "--shards=2").stdout
    assert "1.0M parameters in 2 tensors" in text
    assert (text.count("2.0 MiB on GPU"), text.count("4.0 MiB on host")) == (4, 2)


def test_what_cannot_be_planned_says_why(model):
    limits = ["--gpu-memory-limit=1MiB", "--memory-limit=1MiB"]
    assert "does not fit shard 0: the job needs 4.0 MiB" in the_error(run("plan", model, *limits))
    assert "not 'lamb'" in the_error(run("plan", model, "--optimizer=lamb"), status=2)
    assert "No such file" in the_error(run("plan", model / "missing"))
    (model / "model.safetensors").write_text(LFS_POINTER)
    assert "model.safetensors is a Git LFS pointer" in the_error(run("plan", model))
    (model / "model.safetensors").unlink()
    assert "no .safetensors file" in the_error(run("plan", model))
    torch.save({}, model / "pytorch_model.bin")
    assert "give --parameters instead" in the_error(run("plan", model))
    index = model / "model.safetensors.index.json"
    for text in ("{", "[]", '{"weight_map": {"w": 3}}'):
        index.write_text(text)
        assert "weight_map of file names" in the_error(run("plan", model))
    index.write_text('{"weight_map": {"w": "gone.safetensors"}}', encoding="utf-8-sig")
    assert "gone.safetensors" in the_error(run("plan", model))


@pytest.mark.parametrize("size", ["7B", "7b", "7000M", "0.007T", "7e9"])
def test_a_size_stands_in_for_files(size):
    planned = plan("--parameters", size, "--shards=7")
    assert planned["elements"] == 7 * 10**9
    assert planned["shards"][0]["gpu_bytes"] == pytest.approx(18e9, rel=1e-4)
    assert planned["step"] is None


# 2 GB of weights, which take 2 s over the link. Forward takes 1 s and backward 2.
TRAINING = ["--parameters=1B", "--tokens=500", "--tflops=1", "--link-gbps=8"]


@pytest.mark.parametrize(
    ("words", "seconds", "gathered", "scattered"),
    [
        (["--cache=1"], 2 + 2, 4, 2),
        (["--cache=1", "--micro-batches=3"], 3 * (2 + 2), 12, 6),
        (["--cache=1", "--trainers=4", "--shards=2"], 4 + 4 + 2, 4, 2),
        (["--trainers=4", "--shards=4", "--colocated"], 1.5 + 2 + 1, 1.5, 1.5),
        (["--trainers=8", "--shards=4", "--hosts=4"], 1.5 + 3 + 1, 1.5, 3),
        (["--trainers=16", "--shards=2", "--hosts=2", "--micro-batches=3"], 3 * 3 + 2, 1, 2),
        (["--cache=1GB", "--micro-batches=2"], 2 + 2 + 1 + 2, 5, 4),
        (["--cache=2GB", "--micro-batches=4"], 2 + 3 + 4 * 2, 2, 8),
        (["--cache=6GB", "--micro-batches=4"], 2 + 3 + 3 * 2 + 4, 2, 4),
        (["--cache=6GB", "--micro-batches=2"], 2 + 1 + 2 * 2, 2, 4),
        (["--colocated"], 1 + 2, 0, 0),
    ],
)
def test_a_pass_takes_as_long_as_its_arithmetic_or_its_link(words, seconds, gathered, scattered):
    step = plan(*TRAINING, *words)["step"]
    assert step["seconds"] == pytest.approx(seconds)
    assert step["gathered_bytes"] == pytest.approx(gathered * 1e9)
    assert step["scattered_bytes"] == pytest.approx(scattered * 1e9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("micro_batches", [1, 2, 3])
def test_the_estimated_traffic_is_a_real_trainers(attach, tmp_path, dtype, micro_batches):
    model = wide_mlp()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    words = [f"--dtype={str(dtype).removeprefix('torch.')}", f"--micro-batches={micro_batches}"]
    planned = plan(tmp_path, *words, *TRAINING[1:])["step"]
    optimizer = adamw(model)
    job = attach(model, optimizer, dtype=dtype, transport="grpc")
    for step in range(2):
        before = job.traffic
        for _ in range(micro_batches):
            loss_of(model, batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    for counter in ("gathered_bytes", "scattered_bytes"):
        assert job.traffic[counter] - before[counter] == planned[counter]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 1, "give a MODEL or --parameters"),
        (["model", "--parameters=7B"], 2, "excludes"),
        *(([f"--parameters={size}"], 2, "such as 7B") for size in ("7GB", "B", "-1", "nan", "18T")),
        (["--parameters=7B", "--tokens=1"], 2, "--tokens requires"),
        (["--parameters=7B", "--trainers=2"], 2, "--trainers requires --tokens"),
        ([*TRAINING[:-1], "--link-gbps=nan"], 2, "--link-gbps must be from"),
        ([*TRAINING, "--hosts=2", "--shards=2"], 1, "cannot be spread evenly over 2 hosts"),
        ([*TRAINING, "--colocated", "--shards=2"], 1, "as many trainers as shards, not 1 and 2"),
        ([*TRAINING, "--optimizer=none"], 1, "nothing is trained"),
    ],
)
def test_what_cannot_be_estimated_says_why(words, status, message):
    assert message in the_error(run("plan", *words), status=status)

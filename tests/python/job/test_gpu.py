"""Trainers and shards on $PARAMD_TEST_DEVICE, as the GPU bundle runs them.

Without it they run on the CPU, which keeps these tests themselves in working order.
"""

import contextlib
import copy
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

import habits
import paramd
from hand_cluster import HandCluster
from support import (
    adamw,
    assert_close,
    assert_equal,
    batch,
    batch_norm_net,
    in_processes,
    loss_of,
    sgd,
    wide_mlp,
)

DEVICE = torch.device(os.environ.get("PARAMD_TEST_DEVICE", "cpu"))
IS_GPU = DEVICE.type == "cuda"
needs_gpu = pytest.mark.skipif(not IS_GPU, reason="PARAMD_TEST_DEVICE names no GPU")


MEMORY = ["--gpu-memory-limit=2GiB"] * IS_GPU


@pytest.fixture(scope="module")
def cluster():
    with paramd.LocalCluster(2, device=str(DEVICE), daemon_args=MEMORY) as cluster:
        yield cluster


def train(model, optimizer, steps, rank=0, world_size=1, clip=None):
    device = next(model.parameters()).device
    for step in range(steps):
        loss_of(model, batch(step, rank, world_size).to(device)).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()


def plain_copy(model):
    return copy.deepcopy(model).to(DEVICE)


def assert_matches(job, reference):
    assert_close(job.state_dict(), {key: x.cpu() for key, x in reference.state_dict().items()})


@pytest.mark.parametrize("cache_bytes", [0, 1 << 30])
@pytest.mark.parametrize(
    ("options", "route"),
    [
        ({}, "cuda-ipc" if IS_GPU else "shm"),
        ({"offload_optimizer": True}, "cuda-ipc" if IS_GPU else "shm"),
        ({"offload_optimizer": True, "offload_weights": True}, "cuda-ipc" if IS_GPU else "shm"),
        ({"transport": "shm"}, "shm"),
        ({"transport": "grpc"}, "grpc"),
        pytest.param({"transport": "nccl"}, "cuda-ipc", marks=needs_gpu),
    ],
)
def test_training_matches_plain_pytorch(attach, options, route, cache_bytes):
    model = wide_mlp().to(DEVICE)
    reference, optimizer = plain_copy(model), sgd(model, momentum=0.9)
    job = attach(model, optimizer, max_grad_norm=0.5, cache_bytes=cache_bytes, **options)
    train(model, optimizer, 3)
    train(reference, sgd(reference, momentum=0.9), 3, clip=0.5)
    assert [each.transport for each in job.routes] == [route] * 2
    assert_matches(job, reference)


@pytest.mark.parametrize("optimizers", ["adamw", "two kinds"])
def test_a_loop_that_changes_gradients_and_weights_matches_plain_pytorch(attach, optimizers):
    step = habits.Step(habits.clamp, [[habits.mask_rows], [habits.clip_norm, habits.clip_value]])
    habits.check_against_plain(attach, [step] * 3, habits.OPTIMIZERS[optimizers], on=DEVICE)


@needs_gpu
def test_training_over_nccl_matches_plain_pytorch(attach, monkeypatch):
    # NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
    for name, value in {"HOSTID": "shards", "NET": "Socket", "SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(f"NCCL_{name}", value)
    arguments = ["--transports=nccl", *MEMORY]
    with paramd.LocalCluster(2, device=str(DEVICE), daemon_args=arguments) as cluster:
        monkeypatch.setenv("NCCL_HOSTID", "trainer")
        model = wide_mlp().to(DEVICE)
        reference, optimizer = plain_copy(model), sgd(model)
        job = attach(model, optimizer, address=cluster.address, transport="nccl")
        train(model, optimizer, 3)
        train(reference, sgd(reference), 3)
        assert [each.transport for each in job.routes] == ["nccl"] * 2
        assert_matches(job, reference)


@pytest.mark.parametrize("offload", [False, True])
def test_shards_that_are_killed_or_lost_cost_no_step(attach, tmp_path, offload):
    model = wide_mlp().to(DEVICE)
    reference, optimizer = plain_copy(model), sgd(model, momentum=0.9)
    arguments = [f"--device={DEVICE}", *MEMORY]
    with HandCluster(tmp_path, "ab", *arguments) as cluster:
        job = attach(model, optimizer, address=cluster.address, offload_optimizer=offload)
        train(model, optimizer, 2)
        weights = job.state_dict()
        for start, shards in ((cluster.restart, [0, 1]), (cluster.replace, [0])):
            cluster.wait_until_it_survives(job, "NODE")
            for act in (cluster.kill, start):
                for shard in shards:
                    act(shard)
            assert_equal(job.state_dict(), weights)
        train(model, optimizer, 2)
        its_optimizer = sgd(reference, momentum=0.9)
        for _ in range(2):
            train(reference, its_optimizer, 2)
        assert_matches(job, reference)


def test_a_shard_that_is_killed_while_gradients_move_costs_only_that_attempt(attach, tmp_path):
    model = wide_mlp()
    # A GPU sends nothing until it has a batch of 16 MiB.
    model.insert(4, torch.nn.Sequential(*(torch.nn.Linear(1201, 1201) for _ in range(8 * IS_GPU))))
    model.to(DEVICE)
    reference, optimizer = plain_copy(model), sgd(model)
    with HandCluster(tmp_path, "a", f"--device={DEVICE}", *MEMORY) as cluster:
        job = attach(model, optimizer, address=cluster.address)
        loss = loss_of(model, batch(0).to(DEVICE))

        def kill_and_restart(_):
            cluster.kill(0)
            cluster.restart(0)

        with model[0].weight.register_hook(kill_and_restart), pytest.raises(paramd.StepAborted):
            loss.backward()
            optimizer.step()
        optimizer.zero_grad()
        train(model, optimizer, 2)
        train(reference, sgd(reference), 2)
        assert_matches(job, reference)


def test_micro_batches_are_summed_before_they_cross_the_network(attach):
    model = wide_mlp().to(DEVICE)
    reference, optimizer = plain_copy(model), sgd(model)
    job = attach(model, optimizer, transport="grpc")
    for each, its_optimizer in ((model, optimizer), (reference, sgd(reference))):
        for micro_batches in (3, 3, 2):
            for index in range(micro_batches):
                (loss_of(each, batch(index).to(DEVICE)) / micro_batches).backward()
            its_optimizer.step()
            its_optimizer.zero_grad()
    assert_matches(job, reference)
    model_bytes = sum(parameter.nbytes for parameter in reference.parameters())
    assert job.traffic["scattered_bytes"] == (3 + 1 + 1) * model_bytes


def test_a_model_moves_to_the_device_with_its_buffers_and_back_to_a_snapshot(attach):
    model = batch_norm_net()
    reference, optimizer = plain_copy(model), adamw(model)
    job = attach(model, optimizer, device=DEVICE)
    assert {each.device for each in (*model.parameters(), *model.buffers())} == {DEVICE}
    train(model, optimizer, 2)
    train(reference, adamw(reference), 2)
    job.snapshot("two")
    train(model, optimizer, 1)
    job.restore("two")
    assert_matches(job, reference)
    assert_close(copy.deepcopy(model).state_dict(), reference.state_dict())


def test_steps_on_changing_and_busy_streams_are_ordered(attach):
    model = wide_mlp().to(DEVICE)
    reference, optimizer = plain_copy(model), sgd(model)
    job = attach(model, optimizer)
    for step in range(4):
        with torch.cuda.stream(torch.cuda.Stream(DEVICE)) if IS_GPU else contextlib.nullcontext():
            loss = loss_of(model, batch(step).to(DEVICE))
            if IS_GPU:
                torch.cuda._sleep(200_000_000)  # Backward's gradients come long after its calls.
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    train(reference, sgd(reference), 4)
    assert_matches(job, reference)


def test_a_llama_trains_under_autocast_generates_and_saves(attach, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=5000, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    model = LlamaForCausalLM(config).to(DEVICE)
    reference, optimizer = plain_copy(model), sgd(model)
    job = attach(model, optimizer)
    tokens = torch.randint(5000, (2, 16), device=DEVICE)
    losses = []
    for each, its_optimizer in ((model, optimizer), (reference, sgd(reference))):
        for _ in range(3):
            with torch.autocast(DEVICE.type, torch.bfloat16):
                loss = each(input_ids=tokens, labels=tokens).loss
            loss.backward()
            its_optimizer.step()
            its_optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert model.generate(tokens[:1], max_new_tokens=3, min_new_tokens=3).shape == (1, 19)
    model.save_pretrained(tmp_path)
    saved, state = load_file(tmp_path / "model.safetensors"), job.state_dict()
    assert_equal(saved, {key: state[key] for key in state if key != "lm_head.weight"})


def test_a_scaler_skips_an_overflow_and_then_trains_in_float16(attach):
    model = wide_mlp()
    optimizer = sgd(model)
    job = attach(model, optimizer, dtype=torch.float16, device=DEVICE)
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=2.0**30, backoff_factor=2.0**-24)
    skipped = []
    for step in range(2):
        scaler.scale(loss_of(model, batch(step).to(DEVICE))).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        skipped.append(job.last.skipped)
    assert skipped == [True, False]


def train_rank(address, name, rank, devices):
    torch.manual_seed(0)
    model = wide_mlp()
    optimizer = sgd(model)
    options = {"name": name, "address": address, "rank": rank, "world_size": len(devices)}
    with paramd.attach(model, optimizer, device=devices[rank], **options):
        train(model, optimizer, 3, rank, len(devices))


def test_trainer_processes_on_up_to_four_gpus_match_one_plain_process(attach, job_name):
    gpus = torch.cuda.device_count() if IS_GPU else 0
    devices = [f"cuda:{index}" for index in range(min(gpus // 2 * 2, 4))] or [str(DEVICE)] * 2
    with paramd.LocalCluster(len(devices), device=devices, daemon_args=MEMORY) as cluster:
        ranks = range(len(devices))
        in_processes(train_rank, [(cluster.address, job_name, rank, devices) for rank in ranks])
        reference = wide_mlp().to(DEVICE)
        train(reference, sgd(reference), 3)
        assert_matches(attach(wide_mlp(), address=cluster.address, resume=True), reference)


TRAINER_SCRIPT = """
import sys, torch, transformers
torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
config = transformers.LlamaConfig(vocab_size=5000, num_hidden_layers=2, **sizes)
rows = [{"input_ids": row, "labels": row} for row in torch.arange(256).view(16, 16)]
arguments = transformers.TrainingArguments(
    sys.argv[1], max_steps=3, per_device_train_batch_size=2, gradient_accumulation_steps=2,
    gradient_checkpointing=True, optim="sgd", learning_rate=0.1, use_cpu=sys.argv[2] == "cpu",
)
trainer = transformers.Trainer(transformers.LlamaForCausalLM(config), arguments, train_dataset=rows)
trainer.train()
trainer.save_model()
"""


@pytest.mark.slow
def test_a_trainer_script_under_paramd_run_matches_its_plain_run(tmp_path):
    (tmp_path / "train.py").write_text(TRAINER_SCRIPT)
    one_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": str(DEVICE.index) if IS_GPU else ""}
    for folder, launcher in (("plain", []), ("ours", ["-m", "paramd._run", "--cache=1MiB"])):
        command = [sys.executable, *launcher, "train.py", folder, DEVICE.type]
        subprocess.run(command, cwd=tmp_path, env=one_gpu, check=True)
    assert_close(*(load_file(tmp_path / each / "model.safetensors") for each in ("ours", "plain")))


@needs_gpu
def test_a_triton_kernel_takes_a_weight(attach):
    liger = pytest.importorskip("liger_kernel.transformers", reason="the bundle brings Liger")
    model = torch.nn.Sequential(wide_mlp()[0], liger.LigerRMSNorm(wide_mlp()[0].out_features))
    reference, optimizer = plain_copy(model.to(DEVICE)), sgd(model)
    job = attach(model, optimizer)
    for each, its_optimizer in ((model, optimizer), (reference, sgd(reference))):
        for step in range(2):
            each(batch(step)[:, :8].to(DEVICE)).sin().mean().backward()
            its_optimizer.step()
            its_optimizer.zero_grad()
    assert_matches(job, reference)


class ByAddress(torch.nn.Module):
    """Takes its weight's address from the storage, as C++ does, and on a GPU, a side stream."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(1 << 20, device=DEVICE))

    def forward(self, kernel):
        storage = torch._C._construct_storage_from_data_pointer(
            self.weight.untyped_storage().data_ptr(), DEVICE, self.weight.nbytes
        )
        values = torch.empty(0, device=DEVICE).set_(storage)
        if not IS_GPU:
            return kernel(values)
        side = torch.cuda.Stream(DEVICE)
        side.wait_stream(torch.cuda.current_stream(DEVICE))
        self.weight.record_stream(side)
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            return kernel(values)


def read_and_write_by_address(address, name):
    model = ByAddress()
    expected = model.weight.detach().clone()
    with paramd.attach(model, sgd(model), address=address, name=name):
        result = model(torch.clone)
        torch.zeros_like(expected)  # It would take the copy's memory, if that were free.
        torch.get_device_module(DEVICE).synchronize()
        assert_equal(result, expected)
        with pytest.raises(RuntimeError, match=r"a kernel changed|device-side assert"):
            model(torch.Tensor.neg_)
            torch.get_device_module(DEVICE).synchronize()
        os._exit(0)  # The assertion has left the GPU unusable.


@pytest.mark.skipif(torch.__version__ < "2.12", reason="an older torch cannot lend to C++")
def test_cpp_may_read_a_weight_but_not_write_it(cluster, job_name):
    in_processes(read_and_write_by_address, [(cluster.address, job_name)])


@needs_gpu
def test_weights_leave_the_trainers_gpu_memory(attach):
    before = torch.cuda.memory_allocated(DEVICE)
    model = wide_mlp().to(DEVICE)
    assert torch.cuda.memory_allocated(DEVICE) > before + (4 << 20)
    attach(model, sgd(model))
    assert torch.cuda.memory_allocated(DEVICE) < before + (1 << 20)


@needs_gpu
def test_a_cuda_graph_cannot_capture_a_weight(attach):
    model = wide_mlp().to(DEVICE)
    attach(model, sgd(model))
    rows = batch(0).to(DEVICE)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        rows = rows + 1
        with pytest.raises(paramd.Error, match=r"'0\.\w+': a CUDA graph"):
            model[0].weight.sum()
    assert loss_of(model, batch(0).to(DEVICE)).isfinite()

"""A real server pulls from a real cluster, over TLS and with a read-only token."""

import concurrent.futures
import itertools
import signal
import subprocess
import sys
import threading

import peft
import pytest
import torch
import transformers
from servers import VOCABULARY, logprobs_of

import paramctl
import paramd
import paramd.vllm
from faults import restart_shards
from language_models import train
from paramd.vllm._server import Server
from support import sgd

_numbers = itertools.count()


@pytest.fixture
def attach(cluster, authority):
    jobs = []

    def attach(model, optimizer=None, name=None):
        options = {"address": cluster.address, "credentials": authority.client}
        jobs.append(paramd.attach(model, optimizer, name=name or f"j{next(_numbers)}", **options))
        return jobs[-1]

    yield attach
    for job in jobs:
        job.close()


@pytest.fixture
def policy(models):
    def policy(**changes):
        config = transformers.AutoConfig.from_pretrained(models / "policy", **changes)
        return transformers.LlamaForCausalLM(config)

    return policy


@pytest.fixture
def trained(attach, policy):
    def trained(model=None, name=None):
        model = policy() if model is None else model
        optimizer = sgd(model)
        job = attach(model, optimizer, name)
        train(model, optimizer, 2, vocabulary=VOCABULARY)
        return model, optimizer, job

    return trained


def assert_serves(server, model):
    torch.testing.assert_close(server.logprobs(), logprobs_of(model), atol=1e-4, rtol=0)


def test_the_server_computes_with_each_step_and_says_which(server, trained, authority):
    model, optimizer, job = trained()
    for step in (2, 3):
        assert not torch.allclose(server.logprobs(), logprobs_of(model), atol=1e-3)
        assert paramd.vllm.pull(server.url, job) == step
        assert_serves(server, model)
        assert server.get("weight_info") == {"weight_version": str(step)}
        assert server.log.read_text().count(f"Loaded step {step} of job '{job.name}'") == 2
        train(model, optimizer, 1, vocabulary=VOCABULARY)
    for token in (authority.token, authority.read_only_token):
        assert token not in server.log.read_text()


def test_an_operator_pulls_a_run_by_name_and_may_then_delete_it(
    server, trained, cluster, authority
):
    model, _, job = trained(name="run-0123abcd")
    options = {"address": cluster.address, "credentials": authority.reader}
    assert paramd.vllm.pull(server.url, "run", **options) == 2
    assert_serves(server, model)

    served = server.logprobs()
    job.close()
    flags = ["--address", cluster.address, "--credentials", authority.client]
    paramctl.run(*flags, "job", "delete", job.name, check=True)
    with pytest.raises(paramd.Error, match=r"no job.*'run'"):
        paramd.vllm.pull(server.url, "run", **options)
    assert torch.equal(server.logprobs(), served)


def test_all_workers_get_one_step_of_a_job_that_trains_on(server, trained, cluster, authority):
    model, optimizer, job = trained()
    by_step, pulled, done = {}, {}, threading.Event()

    def train_on():
        while not done.is_set():
            by_step[job.step] = logprobs_of(model)
            train(model, optimizer, 1, vocabulary=VOCABULARY)
        by_step[job.step] = logprobs_of(model)

    options = {"address": cluster.address, "credentials": authority.reader}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        training = pool.submit(train_on)
        try:
            for _ in range(4):
                step = paramd.vllm.pull(server.url, job.name, **options)
                pulled[step] = server.logprobs()
        finally:
            done.set()
        training.result()
    assert len(pulled) > 1
    for step, served in pulled.items():
        torch.testing.assert_close(served, by_step[step], atol=1e-4, rtol=0)


def test_requests_under_way_survive_a_pull(server, trained):
    _, _, job = trained()
    request = {"prompt": [3], "max_tokens": 40, "ignore_eos": True}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        answers = [pool.submit(server.post, "v1/completions", **request) for _ in range(3)]
        paramd.vllm.pull(server.url, job)
        assert [each.result()["usage"]["completion_tokens"] for each in answers] == [40] * 3


def test_lora_is_merged(server, trained, policy):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model, _, job = trained(peft.get_peft_model(policy(), config))
    paramd.vllm.pull(server.url, job)
    assert_serves(server, model)


def test_a_job_that_does_not_fit_leaves_the_server_as_it_was(server, trained, policy):
    before = server.checksums()
    with pytest.raises(paramd.Error, match=r"the server has no 'model\.layers\.2\.[^']*'$"):
        paramd.vllm.pull(server.url, trained(policy(num_hidden_layers=3))[2])
    assert server.get("is_paused") == {"is_paused": False}
    assert server.checksums() == before


def test_a_server_without_a_good_token_is_refused(server, trained, authority):
    _, _, job = trained()
    token = authority.reader / "token"
    token.write_text("an-unknown-token-of-enough-length")
    try:
        with pytest.raises(paramd.Error, match=r"worker 0: .*token") as refusal:
            paramd.vllm.pull(server.url, job)
    finally:
        token.write_text(authority.read_only_token)
    assert "an-unknown-token" not in str(refusal.value) + server.log.read_text()


@pytest.mark.parametrize("after", ["init_weight_transfer_engine", "start_weight_update"])
def test_a_pull_starts_again_if_the_cluster_restarts(server, trained, cluster, monkeypatch, after):
    model, _, job = trained()
    plain, calls = Server.post, []

    def post(self, path, **fields):
        plain(self, path, **fields)
        calls.append(path)
        if path == after and calls.count(after) == 1:
            restart_shards(cluster, [0], signal.SIGKILL)

    monkeypatch.setattr(Server, "post", post)
    assert paramd.vllm.pull(server.url, job) == 2
    assert calls.count("init_weight_transfer_engine") == 2
    assert_serves(server, model)


def test_a_failed_update_pauses_the_server_until_one_succeeds(server, trained, monkeypatch):
    model, _, job = trained()
    plain = Server.post

    def post(self, path, **fields):
        """Asks the second worker alone for a step that the job is not at."""
        if path == "update_weights":
            fields = {"update_info": [{"step": 2}, {"step": 1}]}
        plain(self, path, **fields)

    with monkeypatch.context() as patch:
        patch.setattr(Server, "post", post)
        with pytest.raises(paramd.Error, match=r"worker 1: .* at step 2, not 1\. .* stays paused"):
            paramd.vllm.pull(server.url, job)
    assert server.get("is_paused") == {"is_paused": True}
    paramd.vllm.pull(server.url, job)
    assert_serves(server, model)


def test_the_same_job_takes_over_from_a_caller_that_has_died(server, trained, cluster):
    model, _, job = trained()
    info = {"job": job.name, "address": cluster.address, "timeout": 60}
    server.post("init_weight_transfer_engine", init_info=info)
    server.post("pause?mode=keep")
    server.post("start_weight_update")
    with pytest.raises(paramd.Error, match=f"job '{job.name}' is being pulled"):
        paramd.vllm.pull(server.url, trained()[2])
    paramd.vllm.pull(server.url, job)
    assert_serves(server, model)


def test_experts_in_another_dtype_load_as_from_their_checkpoint(serve, attach, models, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=VOCABULARY, **sizes, **heads)
    model = transformers.MixtralForCausalLM(config)
    model.save_pretrained(tmp_path)
    flags = ["--dtype=bfloat16", f"--tokenizer={models / 'policy'}", "--pipeline-parallel-size=2"]
    with serve(tmp_path, "paramd", *flags) as server:
        from_checkpoint = server.checksums()
        paramd.vllm.pull(server.url, attach(transformers.MixtralForCausalLM(config)))
        others = server.checksums()
        assert any(others[x] != from_checkpoint[x] for x in others if "experts" in x)
        paramd.vllm.pull(server.url, attach(model))
        assert server.checksums() == from_checkpoint


def test_a_server_with_another_backend_is_named(nccl_server, trained):
    with pytest.raises(paramd.Error, match="--weight-transfer-config"):
        paramd.vllm.pull(nccl_server.url, trained()[2])


def test_vllm_finds_the_engine_without_importing_paramd():
    script = """
import sys, vllm.plugins
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
vllm.plugins.load_general_plugins()
assert "paramd" in WeightTransferEngineFactory._registry and "paramd" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)

"""What a vLLM worker would be given. tests/vllm has the tests that need vLLM itself."""

import concurrent.futures
import copy
import http.server
import importlib.metadata
import json
import threading
import types

import peft
import pytest
import torch
import transformers as hf
from trl.generation.vllm_generation import save_lora_adapter

import paramd
import paramd.vllm
from exported import word_tokenizer
from language_models import SIZES, gpt2, llama, saved_tensors, train, with_lora
from paramd import _native
from paramd.vllm._architecture import Architecture
from paramd.vllm._reader import CheckpointReader
from paramd.vllm._sources import Source, sources_of
from support import assert_close, assert_equal, sgd, wait_until

CPU = torch.device("cpu")


def mixtral():
    config = hf.MixtralConfig(**SIZES, intermediate_size=8, num_key_value_heads=2)
    return hf.MixtralForCausalLM(config)


def neox():
    return hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**SIZES, intermediate_size=8))


def architecture_of(model):
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    return Architecture.of(config)


@pytest.fixture
def native(cluster, job_name):
    opened = []

    def native(name=job_name):
        opened.append(_native.open_reader(cluster.address, None, name, 60))
        return opened[-1]

    yield native
    for each in opened:
        each.close()


def sources_as_sent(job):
    sent = json.loads(json.dumps(sources_of(job._layout)))
    return {key: Source.from_json(*each) for key, each in sent.items()}


@pytest.mark.parametrize("make", [llama, gpt2, mixtral, neox])
def test_a_step_reads_as_save_pretrained_writes_it(make, attach, native, tmp_path):
    model = make()
    job = attach(model, optimizer := sgd(model))
    train(model, optimizer, 1)
    model.save_pretrained(tmp_path)
    for sources in (None, sources_as_sent(job)):
        reader = CheckpointReader(native(), architecture_of(model), sources)
        assert_equal(dict(reader.read(1, CPU)), saved_tensors(tmp_path))


def test_an_unknown_architecture_gets_the_jobs_names_without_extras(attach, native):
    model, outside = llama(), torch.nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([*model.parameters(), outside])
    job = attach(model, optimizer, tokenizer=word_tokenizer())
    assert Architecture.of(hf.LlamaConfig(architectures=["RemoteForCausalLM"])) is None
    expected = job.state_dict()
    del expected["lm_head.weight"]
    assert_equal(dict(CheckpointReader(native(), None, None).read(0, CPU)), expected)


def test_a_tied_job_fills_both_weights_of_an_untied_server(attach, native):
    job = attach(llama())
    reader = CheckpointReader(native(), architecture_of(llama(tied=False)), None)
    assert_equal(dict(reader.read(0, CPU)), job.state_dict())


def test_only_one_layer_is_read_ahead(attach, native):
    model = llama()
    attach(model, sgd(model))
    weights = CheckpointReader(opened := native(), architecture_of(model), None).read(0, CPU)
    next(weights), next(weights)
    first = [*model.model.embed_tokens.parameters(), *model.model.layers[0].parameters()]
    assert opened.traffic["gathered_bytes"] == sum(each.nbytes for each in first)


def test_a_worker_reads_while_a_step_waits_for_the_callers_hold(attach, native):
    model = llama(tied=False)
    job = attach(model, optimizer := sgd(model))
    expected, caller = job.state_dict(), native()
    reader = CheckpointReader(native(), architecture_of(model), None)
    with concurrent.futures.ThreadPoolExecutor() as pool:

        def read_once_the_step_waits():
            pool.submit(train, model, optimizer, 1)
            wait_until(lambda: job._native.phase is _native.Phase.FINISHING)
            assert_equal(dict(reader.read(0, CPU)), expected)

        caller.while_held(read_once_the_step_waits)
    assert job.step == 1


def test_a_job_that_moves_is_an_error(attach, native):
    model = llama()
    attach(model, optimizer := sgd(model))
    reader = CheckpointReader(native(), architecture_of(model), None)
    next(weights := reader.read(0, CPU))
    train(model, optimizer, 1)
    with pytest.raises(paramd.Error, match="changed while step 0 was being read"):
        list(weights)
    with pytest.raises(paramd.Error, match="is at step 1, not 0"):
        list(reader.read(0, CPU))


def test_a_runs_name_finds_its_job(attach, native, job_name):
    model = llama()
    attach(model, sgd(model), name=f"{job_name}-0123abcd")
    assert native().name == f"{job_name}-0123abcd"


@pytest.mark.parametrize(
    ("served", "reason"),
    [
        (gpt2, "it lacks 'transformer.wte.weight'"),
        (lambda: llama(tied=False, num_key_value_heads=2), r"\(32, 32\) in the job, and \(16, 32"),
        (llama, "the server ties 'lm_head.weight' to 'model.embed_tokens.weight'"),
    ],
)
def test_a_job_that_does_not_fit_is_refused(served, reason, attach, native):
    attach(llama(tied=False))
    with pytest.raises(paramd.Error, match=reason):
        CheckpointReader(native(), architecture_of(served()), None)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (
            llama,
            {"target_modules": "all-linear", "use_rslora": True, "alpha_pattern": {"q_proj": 3}},
        ),
        (gpt2, {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
        (
            lambda: llama(tied=False),
            {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]},
        ),
    ],
)
def test_lora_is_merged_as_peft_does_it(make, options, attach, native):
    architecture = architecture_of(base := make())
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False, **options))
    model.add_adapter("idle", copy.deepcopy(model.peft_config["default"]))
    job = attach(model, optimizer := sgd(model))
    train(model, optimizer, 1)
    with pytest.raises(paramd.Error, match="and not its name"):
        CheckpointReader(native(), architecture, None)
    read = dict(CheckpointReader(native(), architecture, sources_as_sent(job)).read(1, CPU))
    assert_close(read, dict(model.merge_and_unload().named_parameters()))


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (peft.LoraConfig(target_modules=["q_proj"], use_dora=True), "q_proj' has .* DoRA"),
        (peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[]), "ia3.layer.Linear"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "learned prompt"),
    ],
)
def test_other_adapters_are_refused(config, reason, attach):
    with pytest.raises(paramd.Error, match=reason):
        paramd.vllm.pull("http://127.0.0.1:1", attach(peft.get_peft_model(llama(), config)))


def test_a_pull_would_not_be_of_the_pinned_step(attach):
    model = llama()
    attach(model, sgd(model))
    reader = attach(llama(), resume=True)
    with reader.pinned(), pytest.raises(paramd.Error, match="not of the pinned one"):
        paramd.vllm.pull("http://127.0.0.1:1", reader)


def test_trl_saves_the_current_adapter_for_a_server_that_loads_only_that(attach, tmp_path):
    model = with_lora(llama())
    reference = copy.deepcopy(model)
    attach(model, optimizer := sgd(model))
    train(model, optimizer, 1)
    train(reference, sgd(reference), 1)
    accelerator = types.SimpleNamespace(device=CPU, is_main_process=True)
    save_lora_adapter(model, accelerator, "default", str(tmp_path / "adapter"))
    saved = saved_tensors(tmp_path / "adapter", "adapter_model.safetensors")
    assert_close(saved, peft.get_peft_model_state_dict(reference))


def test_a_server_without_the_endpoints_or_an_answer_is_named(cluster):
    class Missing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Missing) as server:
        threading.Thread(target=server.handle_request).start()
        url = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(paramd.Error, match="VLLM_SERVER_DEV_MODE=1"):
            paramd.vllm.pull(url, "run1", address=cluster.address)
        with pytest.raises(paramd.Error, match="did not answer /server_info"):
            paramd.vllm.pull(url, "run1", address=cluster.address, timeout=0.1)


def test_bad_arguments_are_named():
    url = "http://127.0.0.1:1"
    with pytest.raises(ValueError, match="must begin with http"):
        paramd.vllm.pull("localhost:8000", "run1")
    with pytest.raises(ValueError, match="timeout"):
        paramd.vllm.pull(url, "run1", timeout=0)
    with pytest.raises(ValueError, match="no cluster"):
        paramd.vllm.pull(url, "run1")
    with pytest.raises(TypeError, match="not LlamaForCausalLM"):
        paramd.vllm.pull(url, llama())


def test_the_entry_point_is_harmless_without_vllms_interface():
    (entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="paramd")
    assert entry.load()() is None
    assert entry.module.partition(".")[0] != "paramd", "every vLLM process would import paramd"

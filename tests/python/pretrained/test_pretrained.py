"""from_pretrained under paramd._pretrained gives plain Transformers' model, without holding it."""

import copy
import io
import json
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from transformers import core_model_loading

import paramd
from language_models import bert, gpt2, llama, logits, mixtral, t5, tokens, with_lora
from paramd._patches.transformers import patch_loading
from paramd._tensors import mappings, recipes
from paramd._tensors.deferred import DeferredParameter
from support import assert_equal, assert_matches, sgd

CausalLM = hf.AutoModelForCausalLM
Classifier = hf.AutoModelForSequenceClassification


def uninstall():
    if "_apply" in vars(hf.PreTrainedModel):
        loading = hf.modeling_utils.convert_and_load_state_dict_in_model
        hf.modeling_utils.convert_and_load_state_dict_in_model = loading.__wrapped__
        del hf.PreTrainedModel._apply


@pytest.fixture(autouse=True)
def _uninstalled(monkeypatch, tmp_path):
    monkeypatch.setattr(mappings, "_SMALLEST_BYTES", 1)  # Tiny weights get scratch files too.
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    uninstall()
    yield
    uninstall()


@pytest.fixture
def computed(monkeypatch):
    """Grows whenever a conversion runs."""
    calls, compute = [], recipes.Call.compute
    monkeypatch.setattr(recipes.Call, "compute", lambda self: calls.append(1) or compute(self))
    return calls


def both(function):
    """The results with and without paramd, having checked that they drew the same numbers."""
    results, generators = [], []
    for switch in (uninstall, patch_loading):
        switch()
        torch.manual_seed(1)
        results.append(function())
        generators.append(torch.get_rng_state())
    assert torch.equal(*generators)
    return results[::-1]


def load_both(model, folder, kind=CausalLM, **options):
    model.save_pretrained(folder)
    return both(lambda: kind.from_pretrained(folder, **options))


def is_deferred(model):
    return all(type(parameter) is DeferredParameter for parameter in model.parameters())


def assert_same_model(model, plain):
    def outline(net):
        first = {}
        return [
            (name, first.setdefault(id(each), name), each.requires_grad, each.stride())
            for name, each in net.named_parameters(remove_duplicate=False)
        ]

    assert outline(model) == outline(plain)
    assert_equal(model.state_dict(), plain.state_dict())
    assert_equal(dict(model.named_buffers()), dict(plain.named_buffers()))
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("build", "kind", "options"),
    [
        (llama, CausalLM, {}),
        (mixtral, CausalLM, {}),
        (gpt2, hf.AutoModel, {}),
        (t5, hf.AutoModelForSeq2SeqLM, {}),  # Keeps some weights in float32.
        (bert, Classifier, {"num_labels": 3}),
        (llama, CausalLM, {"vocab_size": 104, "ignore_mismatched_sizes": True}),
        (mixtral, CausalLM, {"intermediate_size": 40, "ignore_mismatched_sizes": True}),
    ],
)
def test_values_and_report_are_the_plain_ones(tmp_path, computed, build, kind, options, dtype):
    (model, report), (plain, plain_report) = load_both(
        build(), tmp_path, kind, dtype=dtype, output_loading_info=True, **options
    )
    assert not computed
    assert report == plain_report
    assert_same_model(model, plain)


def test_pickled_checkpoint_with_old_key_names_loads(tmp_path):
    saved = bert()
    saved.config.save_pretrained(tmp_path)
    nn.init.normal_(saved.bert.embeddings.LayerNorm.weight)
    state = {k.replace("Norm.weight", "Norm.gamma"): v for k, v in saved.state_dict().items()}
    torch.save(state, tmp_path / "pytorch_model.bin")
    model, plain = both(lambda: hf.BertForMaskedLM.from_pretrained(tmp_path, dtype=torch.bfloat16))
    assert type(model.bert.embeddings.LayerNorm.weight) is DeferredParameter
    assert_same_model(model, plain)


def test_wrong_shape_is_still_an_error(tmp_path):
    llama().save_pretrained(tmp_path)
    patch_loading()
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        CausalLM.from_pretrained(tmp_path, vocab_size=104, dtype=torch.float16)


@pytest.mark.parametrize("in_place", [False, True])
def test_conversion_that_reads_or_writes_values_is_right(tmp_path, monkeypatch, caplog, in_place):
    convert = core_model_loading.Concatenate.convert

    def scaled(*args, **kwargs):
        return {
            name: values.mul_(2) if in_place else values / values.max().item() + torch.ones(1)
            for name, values in convert(*args, **kwargs).items()
        }

    monkeypatch.setattr(core_model_loading.Concatenate, "convert", scaled)
    assert_same_model(*load_both(mixtral(), tmp_path))
    assert ("converted in this process's memory" in caplog.text) == in_place


def test_device_map_and_state_dict_load_as_usual(tmp_path):
    saved = llama()
    for model in (
        load_both(saved, tmp_path, dtype=torch.float16, device_map="cpu")[0],
        type(saved).from_pretrained(
            None, config=saved.config, state_dict=saved.state_dict(), dtype=torch.float16
        ),
    ):
        assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}


def initialise(model):
    nn.init.normal_(model.lm_head.weight)
    model.model.norm.weight.data.add_(1)
    model.model.layers[0].mlp.gate.weight.data = torch.ones(4, 32, dtype=model.dtype)
    with torch.no_grad():
        model.model.embed_tokens.weight[3] = model.model.layers[1].input_layernorm.weight
    return model.half()


def rewrap(model):
    model.lm_head.weight = nn.Parameter(model.model.embed_tokens.weight)
    norm = model.model.norm
    norm.weight = type(norm.weight)(torch.ones(32, dtype=model.dtype), requires_grad=False)
    model.lm_head.weight.data.mul_(2)  # Shows in the embedding.
    return model


def write_through_an_old_alias(model):
    alias = model.lm_head.weight.data
    model.half()
    alias.zero_()
    return model


def change_the_original_of_a_copy(model):
    twin = copy.deepcopy(model)
    initialise(model)
    return twin


def resize(model, **options):
    model.resize_token_embeddings(104, **options)
    return model


def pickled(model):
    file = io.BytesIO()
    torch.save(list(model.parameters()), file)
    file.seek(0)
    model.lm_head.weight = torch.load(file)[-1]
    return model


def train(model):
    optimizer = torch.optim.Adagrad(model.parameters())
    model(tokens(0), labels=tokens(0)).loss.backward()
    optimizer.step()
    return model


def train_after_evaluating(model):
    with torch.inference_mode(), torch.autocast("cpu", torch.float16):
        model.model.layers[0].mlp.experts.gate_up_proj.sum()
        model.lm_head(torch.ones(32))
    return train(model)


CHANGES = {
    "casts": lambda model: model.half().to("cpu").float().to(torch.bfloat16).double(),
    "resize": resize,
    "plain resize": lambda model: resize(model, mean_resizing=False),
    "merge": lambda model: with_lora(model).merge_and_unload(),
    "initialise": initialise,
    "rewrap": rewrap,
    "alias": write_through_an_old_alias,
    "deepcopy": change_the_original_of_a_copy,
    "pickle": pickled,
    "train": train,
    "inference mode": train_after_evaluating,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", CHANGES)
def test_model_can_be_changed_like_a_plain_one(tmp_path, change, dtype):
    mixtral().save_pretrained(tmp_path)
    before = (tmp_path / "model.safetensors").read_bytes()
    assert_same_model(
        *both(lambda: CHANGES[change](CausalLM.from_pretrained(tmp_path, dtype=dtype)))
    )
    assert (tmp_path / "model.safetensors").read_bytes() == before


def test_teacher_generates_from_files(tmp_path):
    model, plain = load_both(mixtral(), tmp_path, dtype=torch.bfloat16)
    options = {"max_new_tokens": 4, "do_sample": False}
    assert_equal(model.generate(tokens(0), **options), plain.generate(tokens(0), **options))
    assert all(map(mappings.is_mapped, model.parameters()))
    assert not [file for file in tmp_path.iterdir() if file.suffix not in (".json", ".safetensors")]


def test_teacher_can_be_compiled_before_its_first_use(tmp_path):
    model, plain = load_both(llama(), tmp_path, dtype=torch.bfloat16)
    mlps = [net.model.layers[0].mlp for net in (model, plain)]
    x = torch.ones(2, 32, dtype=torch.bfloat16)
    assert_equal(torch.compile(mlps[0], backend="eager")(x), mlps[1](x))


def test_teacher_can_be_fused_before_its_first_use(tmp_path):
    model, plain = load_both(llama(), tmp_path, dtype=torch.bfloat16)
    for net in (model, plain):
        paramd.fuse(net)
        assert is_deferred(net) == (net is model)
        net(tokens(0), labels=tokens(0)).loss.backward()
    assert_equal([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


def test_first_use_inside_an_autograd_function_gets_its_gradient(tmp_path):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda _, weight: weight * 2)
        backward = staticmethod(lambda _, gradient: gradient * 2)

    weight = load_both(llama(), tmp_path, dtype=torch.bfloat16)[0].model.norm.weight
    Double.apply(weight).sum().backward()
    assert_equal(weight.grad, torch.full((32,), 2, dtype=torch.bfloat16))


def test_reading_behind_torchs_back_is_an_error(tmp_path):
    model = load_both(llama(), tmp_path, dtype=torch.bfloat16)[0]
    other = torch.ones(32)
    other.data = model.model.norm.weight
    with pytest.raises(RuntimeError, match=r"'model\.norm\.weight' has not been read"):
        other.sum()


def test_unusable_scratch_folder_is_named(tmp_path, monkeypatch):
    model, plain = load_both(llama(), tmp_path, dtype=torch.bfloat16)
    with monkeypatch.context() as patch:
        patch.setenv("TMPDIR", str(tmp_path / "absent"))
        with pytest.raises(paramd.Error, match=r"embed_tokens\.weight.*absent.*TMPDIR"):
            logits(model)
    assert_equal(logits(model), logits(plain))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_saving_over_the_loaded_folder(tmp_path, dtype):
    saved = mixtral()
    model, _ = load_both(saved, tmp_path, dtype=dtype)
    not_yet_read = CausalLM.from_pretrained(tmp_path, dtype=torch.float16)
    initialise(model).save_pretrained(tmp_path)
    assert_equal(not_yet_read.state_dict(), saved.half().state_dict())
    assert_equal(CausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_the_jobs_creator_converts_and_nobody_writes(
    attach, tmp_path, monkeypatch, computed, dtype
):
    def prepare():
        model = CausalLM.from_pretrained(tmp_path, dtype=dtype).requires_grad_(False)
        return with_lora(model.half()).float()

    mixtral().save_pretrained(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    (creator, plain), joiner = both(prepare), prepare()
    for model in (creator, joiner):
        model.lm_head.requires_grad_(True)
    assert not computed
    attach(creator, torch.optim.Adagrad(creator.parameters()), rank=0, world_size=2)
    assert computed
    computed.clear()
    job = attach(joiner, torch.optim.Adagrad(joiner.parameters()), rank=1, world_size=2)
    assert not computed
    assert_equal(job.state_dict(), plain.state_dict())
    assert_equal(logits(joiner), logits(plain))


def test_failed_attach_leaves_the_model_usable(attach, tmp_path):
    attach(llama())
    model, plain = load_both(mixtral(), tmp_path, dtype=torch.bfloat16)
    with pytest.raises(paramd.Error):
        attach(model)
    assert_same_model(model, plain)


def test_resized_tied_embeddings_train_and_load_without_paramd(attach, tmp_path):
    saved = llama().bfloat16()
    saved.save_pretrained(tmp_path / "base")
    model, plain = both(
        lambda: resize(CausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32))
    )
    other = resize(CausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32))
    optimizers = [sgd(model), sgd(plain)]
    job = attach(model, optimizers[0])
    attach(other)
    assert_equal(other.lm_head.weight.clone(), plain.lm_head.weight)
    assert_equal(plain.lm_head.weight[:101], saved.lm_head.weight.float())
    ids = torch.tensor([[101, 102, 103, 5]])
    for net, optimizer in zip((model, plain), optimizers, strict=True):
        net(ids, labels=ids).loss.backward()
        optimizer.step()
    model.save_pretrained(tmp_path / "trained")
    uninstall()
    loaded = CausalLM.from_pretrained(tmp_path / "trained")
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert loaded.lm_head.weight.shape == (104, 32)
    assert_matches(job, plain)
    assert_matches(job, loaded)


def test_new_head_is_initialised_and_the_same_for_all_trainers(attach, tmp_path):
    backbone = llama(pad_token_id=0).bfloat16()
    backbone.save_pretrained(tmp_path)
    patch_loading()
    models = [Classifier.from_pretrained(tmp_path, dtype=torch.float32) for _ in range(2)]
    assert not torch.equal(models[0].score.weight, models[1].score.weight)
    for rank, model in enumerate(models):
        attach(model, sgd(model), rank=rank, world_size=2)
    assert torch.equal(models[0].score.weight, models[1].score.weight)
    assert models[1].score.weight.std().item() == pytest.approx(0.02, rel=0.4)
    assert_equal(models[1].model.state_dict(), backbone.model.float().state_dict())
    assert not models[1].model.embed_tokens.weight[0].any()


def test_saved_adapter_loads_with_its_base_model(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    with_lora(CausalLM.from_pretrained(tmp_path / "base")).save_pretrained(tmp_path / "adapter")
    for kind in (CausalLM, peft.AutoPeftModelForCausalLM):
        assert_same_model(
            *both(lambda kind=kind: kind.from_pretrained(tmp_path / "adapter", dtype=torch.float16))
        )


@pytest.mark.parametrize("how", ["export", "save_pretrained"])
def test_attached_experts_save_for_plain_transformers(attach, tmp_path, how):
    model, plain = load_both(mixtral(), tmp_path / "base")
    job = attach(model, sgd(model))
    (job.export if how == "export" else model.save_pretrained)(tmp_path / "saved")
    uninstall()
    loaded, report = CausalLM.from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert not any(report.values())
    assert_equal(logits(loaded), logits(plain))


@pytest.mark.slow
def test_casting_resizing_adapting_and_attaching_take_little_private_memory(tmp_path, monkeypatch):
    # Two fixed costs shrink with the model: an upload's batch, and the blocks that malloc keeps.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(512 << 10))
    sizes = {
        "vocab_size": 500,
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_hidden_layers": 20,
        "num_attention_heads": 8,
    }
    script = f"""
import json, bench.loading, paramd._io.origin
paramd._io.origin._BATCH_BYTES //= 8
print(json.dumps(bench.loading.measure({sizes}, {str(tmp_path)!r}, adapt=True)))
"""
    root = Path(__file__).parents[3]
    sample = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=root))
    assert sample["model"] > 160e6
    assert sample["private"] < sample["model"] / 4

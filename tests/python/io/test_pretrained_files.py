"""attach(weights=...) loads what from_pretrained would, and leaves nothing random unannounced."""

import json

import accelerate
import peft
import pytest
import safetensors.torch
import torch
import transformers as hf
from torch import nn

import paramd
from language_models import LFS_POINTER, bert, llama, logits, mixtral, with_lora
from support import assert_equal, mlp, sgd


def on_meta(build):
    with accelerate.init_empty_weights():
        model = build()
    model.tie_weights()
    return model


def edit(folder, change):
    file = folder / "model.safetensors"
    safetensors.torch.save_file(change(safetensors.torch.load_file(file)), file)


def without(text):
    return lambda state: {key: value for key, value in state.items() if text not in key}


def named_in_warnings(caplog):
    messages = [record.getMessage() for record in caplog.records if record.name == "paramd"]
    return {message.split("'")[1] for message in messages if "does not use" not in message}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("original_format", [True, False])
def test_experts_are_packed_and_cast(attach, tmp_path, caplog, dtype, original_format):
    def build():
        config = mixtral().config
        config.num_local_experts = 12  # Expert 10 sorts before expert 2.
        return hf.MixtralForCausalLM(config)

    build().half().save_pretrained(
        tmp_path, max_shard_size="60KB", save_original_format=original_format
    )
    plain = hf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    model = on_meta(build)
    job = attach(model, sgd(model), weights=tmp_path, dtype=dtype)
    assert_equal(job.state_dict(), plain.state_dict())
    assert_equal(logits(model), logits(plain))
    assert not caplog.records


@pytest.mark.parametrize("build", [mixtral, lambda: on_meta(mixtral)])
@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ("1.block_sparse_moe.experts.3.w2", r"down_proj' has shape \(3, 32, 48\)"),
        (
            "1.block_sparse_moe.experts.3.w1",
            r"cannot make 'model\.layers\.1\.mlp\.experts\.gate_up",
        ),
        ("1.block_sparse_moe.experts", r"no tensor 'model\.layers\.1\.mlp\.experts\.gate_up"),
        ("embed_tokens", r"no tensor 'model\.embed_tokens\.weight'"),
    ],
)
def test_missing_part_of_the_backbone_is_an_error(attach, tmp_path, build, missing, message):
    mixtral().save_pretrained(tmp_path)
    edit(tmp_path, without(missing))
    with pytest.raises(paramd.Error, match=message):
        attach(build(), weights=tmp_path)


def test_old_key_names_load_under_a_new_head(attach, tmp_path, caplog):
    saved = bert()
    nn.init.normal_(saved.bert.embeddings.LayerNorm.weight)
    saved.save_pretrained(tmp_path)
    edit(tmp_path, lambda old: {k.replace("Norm.weight", "Norm.gamma"): v for k, v in old.items()})
    model = hf.BertForSequenceClassification(saved.config)
    new = {k: v.clone() for k, v in model.state_dict().items() if k not in saved.state_dict()}
    state = attach(model, weights=tmp_path).state_dict()
    assert_equal(state, {key: (saved.state_dict() | new)[key] for key in state})
    assert named_in_warnings(caplog) == new.keys() != set()


def test_head_with_another_label_count_is_wholly_new(attach, tmp_path, caplog):
    saved = hf.LlamaForSequenceClassification(llama(num_labels=2).config)
    saved.save_pretrained(tmp_path)
    model = on_meta(lambda: hf.LlamaForSequenceClassification(llama(num_labels=3).config))
    with pytest.raises(paramd.Error, match=r"'score\.weight'.*\(2, 32\).*no values"):
        attach(model, weights=tmp_path)
    model.score = nn.Linear(32, 3, bias=False)
    expected = saved.state_dict() | {"score.weight": model.score.weight.detach().clone()}
    assert_equal(attach(model, weights=tmp_path).state_dict(), expected)
    assert named_in_warnings(caplog) == {"score.weight"}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("rows", [99, 104])
def test_resized_embeddings_keep_the_saved_rows(attach, tmp_path, caplog, tied, rows):
    saved, model = llama(tied).bfloat16(), llama(tied)
    saved.save_pretrained(tmp_path)
    model.resize_token_embeddings(rows, mean_resizing=False)
    expected = saved.float().state_dict()
    names = ["model.embed_tokens.weight", "lm_head.weight"]
    for name in names:
        expected[name] = torch.cat([expected[name][:rows], model.state_dict()[name][101:]])
    assert_equal(attach(model, sgd(model), weights=tmp_path).state_dict(), expected)
    assert named_in_warnings(caplog) == set(names[:1] if tied else names)


def test_new_rows_without_values_are_an_error(attach, tmp_path):
    llama().save_pretrained(tmp_path)
    model = on_meta(llama)
    model.resize_token_embeddings(104, mean_resizing=False)
    with pytest.raises(paramd.Error, match=r"embed_tokens.*\(101, 32\).*\(104, 32\).*no values"):
        attach(model, weights=tmp_path)


def test_base_checkpoint_and_own_export_load_under_adapters(attach, tmp_path, caplog):
    def build():
        return with_lora(mixtral(), modules_to_save=["lm_head"])

    mixtral().save_pretrained(tmp_path / "base")
    model = build()
    plain = with_lora(
        hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), modules_to_save=["lm_head"]
    )
    adapters = {key: value for key, value in model.state_dict().items() if "lora_" in key}
    plain.load_state_dict(adapters, strict=False)
    job = attach(model, weights=tmp_path / "base")
    assert_equal(job.state_dict(), plain.state_dict())
    assert named_in_warnings(caplog) == adapters.keys()
    job.export(tmp_path / "export")
    again = attach(build(), weights=tmp_path / "export", name="adapters-again")
    assert_equal(again.state_dict(), plain.state_dict())


@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_adapters_made_from_the_replaced_weights_are_refused(attach, tmp_path, options):
    llama().save_pretrained(tmp_path)
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj"], **options))
    with pytest.raises(paramd.Error, match="adapter 'default' was initialised from"):
        attach(model, weights=tmp_path)


def test_untied_meta_model_is_told_to_tie(attach, tmp_path):
    llama().save_pretrained(tmp_path)
    model = on_meta(llama)
    model.lm_head = nn.Linear(32, 101, bias=False, device="meta")
    with pytest.raises(paramd.Error, match=r"'lm_head\.weight'.*tie_weights"):
        attach(model, weights=tmp_path)


def test_tied_weight_saved_twice_must_agree(attach, tmp_path):
    saved = llama(tied=False)
    saved.save_pretrained(tmp_path)
    with pytest.raises(paramd.Error, match=r"'lm_head\.weight' differ"):
        attach(on_meta(llama), weights=tmp_path)
    edit(tmp_path, lambda s: s | {"lm_head.weight": s["model.embed_tokens.weight"].clone()})
    state = attach(on_meta(llama), weights=tmp_path).state_dict()
    assert_equal(state["lm_head.weight"], saved.model.embed_tokens.weight)


def test_quantized_checkpoint_is_refused(attach, tmp_path):
    llama().save_pretrained(tmp_path)
    edit(tmp_path, lambda state: {k: v.to(torch.float8_e4m3fn) for k, v in state.items()})
    with pytest.raises(paramd.Error, match=r"float8_e4m3fn.*does not dequantize"):
        attach(llama(), weights=tmp_path)


def test_any_module_may_have_a_new_head_but_not_be_mostly_new(attach, tmp_path, caplog):
    def build(outputs):
        return nn.ModuleDict({"body": mlp(), "head": nn.Linear(4, outputs)})

    body = nn.ModuleDict({"body": mlp()}).state_dict()
    safetensors.torch.save_file(body, tmp_path / "model.safetensors")
    with pytest.raises(paramd.Error, match=r"no tensor 'head\.weight'\. Most of the model"):
        attach(build(1000), weights=tmp_path)
    with pytest.raises(paramd.Error, match=r"Most of the model \(4 of 4"):
        attach(mlp(), weights=tmp_path)
    model = build(2)
    expected = {key: value.clone() for key, value in model.state_dict().items()} | body
    assert_equal(attach(model, weights=tmp_path).state_dict(), expected)
    assert named_in_warnings(caplog) == {"head.weight", "head.bias"}


def save_with_index(state, folder, name, save=safetensors.torch.save_file):
    """Puts each tensor in a file of its own."""
    files = {key: f"{number}-{name}" for number, key in enumerate(state)}
    for key, file in files.items():
        save({key: state[key]}, folder / file)
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": files}))


def test_of_several_indexes_the_one_that_transformers_loads_is_taken(attach, tmp_path, job_name):
    usual, other = mlp().state_dict(), mlp().state_dict()
    save_with_index(other, tmp_path, "consolidated.safetensors")
    save_with_index(usual, tmp_path, "model.safetensors")
    assert_equal(attach(mlp(), weights=tmp_path).state_dict(), usual)

    (tmp_path / "model.safetensors.index.json").rename(tmp_path / "z.safetensors.index.json")
    with pytest.raises(paramd.Error, match=r"several indexes \(consolidated.*, z\.safetensors"):
        attach(mlp(), weights=tmp_path, name=f"{job_name}-other")
    index = tmp_path / "consolidated.safetensors.index.json"
    assert_equal(attach(mlp(), weights=index, name=f"{job_name}-other").state_dict(), other)


@pytest.mark.parametrize("form", ["whole", "split"])
def test_pytorch_model_bin_loads(attach, tmp_path, form):
    saved = llama(tied=True)
    if form == "split":
        save_with_index(saved.state_dict(), tmp_path, "pytorch_model.bin", torch.save)
    else:
        torch.save(saved.state_dict(), tmp_path / "pytorch_model.bin")
    torch.save({"learning_rate": 0.1}, tmp_path / "training_args.bin")
    model = on_meta(lambda: llama(tied=True))
    assert_equal(attach(model, sgd(model), weights=tmp_path).state_dict(), saved.state_dict())


@pytest.mark.parametrize(
    ("content", "message"),
    [({"model": {}, "epoch": 3}, "is not a state dict"), (mlp(), "cannot read .* as a state dict")],
)
def test_a_pickle_of_more_than_tensors_is_refused(attach, tmp_path, content, message):
    torch.save(content, tmp_path / "last.pt")
    with pytest.raises(paramd.Error, match=message):
        attach(mlp(), weights=tmp_path / "last.pt")


@pytest.mark.parametrize("name", ["0-model.safetensors", "model.safetensors.index.json"])
def test_a_git_lfs_pointer_is_named_as_one(attach, tmp_path, name):
    save_with_index(mlp().state_dict(), tmp_path, "model.safetensors")
    (tmp_path / name).write_text(LFS_POINTER)
    with pytest.raises(paramd.Error, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        attach(mlp(), weights=tmp_path)

"""Transformers and PEFT models train, generate and save as they do without paramd."""

import copy
import json

import accelerate
import peft
import pytest
import torch
import transformers as hf
from torch import nn

import paramd
from language_models import (
    bert,
    generate,
    gpt2,
    llama,
    logits,
    mixtral,
    saved_tensors,
    t5,
    tokens,
    train,
    train_all,
    with_lora,
)
from support import (
    assert_close,
    assert_equal,
    assert_matches,
    in_threads,
    sgd,
    trainer,
    trainers,
)


@pytest.mark.parametrize("transport", ["grpc", "shm"])
@pytest.mark.parametrize("build", [llama, gpt2, bert, t5, mixtral])
def test_family_trains_exports_and_saves_like_plain(attach, tmp_path, build, transport):
    reference = build()
    team = trainers(attach, reference, transport=transport, cache_bytes=20_000)
    train_all(team, reference)
    assert_matches(team[0].job, reference)

    team[0].job.export(tmp_path / "export")
    team[1].model.save_pretrained(tmp_path / "saved")
    reference.save_pretrained(tmp_path / "plain")
    assert_close(saved_tensors(tmp_path / "saved"), saved_tensors(tmp_path / "plain"))
    if build is not mixtral:  # save_pretrained unpacks the experts; loading takes both forms.
        assert_close(saved_tensors(tmp_path / "export"), saved_tensors(tmp_path / "plain"))
    configs = [(tmp_path / folder / "config.json").read_text() for folder in ("export", "plain")]
    assert json.loads(configs[0]) == json.loads(configs[1])

    loaded, report = type(reference).from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(logits(loaded), logits(reference))


def test_export_config_has_the_exported_dtype(attach, tmp_path):
    job = trainer(attach, llama(), dtype=torch.bfloat16).job
    for asked, expected in ((None, torch.bfloat16), (torch.float16, torch.float16)):
        job.export(tmp_path / str(asked), dtype=asked)
        loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / str(asked))
        assert loaded.dtype == expected
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


@pytest.mark.parametrize("lengths", [(2, 20), (2, 0)])
def test_ranks_generate_different_lengths_between_steps(attach, lengths):
    reference = llama()
    team = trainers(attach, reference)

    def run(model, optimizer, length, rank=0, world_size=1):
        train(model, optimizer, 1, rank, world_size)
        generated = generate(model, length) if length else None
        train(model, optimizer, 1, rank, world_size)
        return generated

    generated = in_threads(lambda each: run(*each[:2], lengths[each.rank], each.rank, 2), team)
    expected = run(reference, sgd(reference), 20)
    for actual, length in zip(generated, lengths, strict=True):
        if length:
            assert_equal(actual, expected[:, : 7 + length])
    assert_matches(team[0].job, reference)


def test_generate_fetches_the_model_once_for_each_version(attach):
    reference = llama()
    model, optimizer, job, _ = trainer(attach, reference, transport="grpc")
    model_bytes = sum(parameter.nbytes for parameter in model.parameters())
    for _ in range(2):
        before = job.traffic["gathered_bytes"]
        with torch.inference_mode():
            assert_equal(generate(model, 64), generate(reference, 64))
        assert job.traffic["gathered_bytes"] - before <= 1.1 * model_bytes
        train(model, optimizer, 1)
        train(reference, sgd(reference), 1)
    torch.testing.assert_close(logits(model), logits(reference))


@pytest.mark.parametrize("tied", [True, False])
def test_loss_reads_the_head_weight_outside_any_module(attach, tied):
    def head_loss(model, ids):
        hidden = model.model(ids).last_hidden_state.flatten(0, 1)
        scores = nn.functional.linear(hidden, model.lm_head.weight, model.lm_head.bias)
        return nn.functional.cross_entropy(scores, ids.flatten())

    reference = llama(tied)
    reference.lm_head.bias = nn.Parameter(torch.randn(101))
    team = trainers(attach, reference)
    train_all(team, reference, loss=head_loss)
    assert_matches(team[0].job, reference)
    with torch.no_grad():
        assert_close(head_loss(team[1].model, tokens(9)), head_loss(reference, tokens(9)))


def test_resizing_works_before_attach_and_is_refused_after(attach, tmp_path):
    reference = llama()
    reference.resize_token_embeddings(104, mean_resizing=False)
    team = trainers(attach, reference)
    with pytest.raises(paramd.Error, match=r"embed_tokens\.weight.*resize the model before"):
        team[0].model.resize_token_embeddings(110, mean_resizing=False)
    train_all(team, reference, vocabulary=104)
    team[0].model.save_pretrained(tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert loaded.lm_head.weight.shape == (104, 32)
    assert_close(loaded.state_dict(), reference.state_dict())


def test_rotary_tables_stay_float32_under_bfloat16(attach, tmp_path):
    model = llama(max_position_embeddings=1024)
    model.save_pretrained(tmp_path)
    reference = hf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    attach(model, sgd(model), dtype=torch.bfloat16)
    assert_equal(dict(model.named_buffers()), dict(reference.named_buffers()))
    ids = torch.randint(101, (1, 1024))
    with torch.no_grad():
        assert_equal(model(ids).logits, reference(ids).logits)


def test_sharded_checkpoint_fills_a_model_built_without_weights(attach, tmp_path):
    reference = llama()
    reference.save_pretrained(tmp_path, max_shard_size="30KB")
    with accelerate.init_empty_weights():
        model = llama()
    model.tie_weights()
    attach(model, sgd(model), weights=tmp_path)
    assert_equal(logits(model), logits(reference))


def test_checkpoint_without_the_base_models_prefix_loads(attach, tmp_path):
    reference = gpt2()
    reference.transformer.save_pretrained(tmp_path)
    assert_equal(attach(gpt2(), weights=tmp_path).state_dict(), reference.state_dict())


def test_new_head_on_a_loaded_backbone_is_the_same_for_all_trainers(attach, tmp_path):
    backbone = llama(pad_token_id=0)
    backbone.save_pretrained(tmp_path)
    models = [hf.AutoModelForSequenceClassification.from_pretrained(tmp_path) for _ in range(2)]
    for rank, model in enumerate(models):
        attach(model, sgd(model), rank=rank, world_size=2)
    assert torch.equal(models[0].score.weight, models[1].score.weight)
    assert models[1].score.weight.std().item() == pytest.approx(0.02, rel=0.4)
    assert torch.equal(models[1].model.embed_tokens.weight, backbone.model.embed_tokens.weight)
    assert not models[1].model.embed_tokens.weight[0].any()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_adapters_equal_a_run_without_checkpointing(attach, use_reentrant):
    reference = with_lora(llama())
    base = {
        key: value.clone() for key, value in reference.state_dict().items() if "lora" not in key
    }
    team = trainers(attach, reference, transport="grpc", cache_bytes=0)
    for each in team:
        each.model.activation_checkpointing_enable({"use_reentrant": use_reentrant})
        each.model.enable_input_require_grads()
    train_all(team, reference)
    state = team[0].job.state_dict()
    assert_close(state, reference.state_dict())
    assert_equal({key: state[key] for key in base}, base)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_adapters_that_reentrant_checkpointing_cuts_off_are_not_waited_for(attach):
    reference = with_lora(llama(tied=False), modules_to_save=["lm_head"])
    team = trainers(attach, reference)
    for model in (reference, *(each.model for each in team)):
        model.activation_checkpointing_enable({"use_reentrant": True})
        model.disable_input_require_grads()
    train_all(team, reference)
    assert_matches(team[0].job, reference)


@pytest.mark.parametrize("modules_to_save", [None, ["embed_tokens", "lm_head"]])
def test_adapter_saved_by_one_rank_loads_in_plain_peft(attach, tmp_path, modules_to_save):
    base = llama(tied=False)
    reference = with_lora(copy.deepcopy(base), modules_to_save=modules_to_save)
    team = trainers(attach, reference)
    train_all(team, reference)
    team[0].model.save_pretrained(tmp_path / "saved")
    reference.save_pretrained(tmp_path / "plain")
    file = "adapter_model.safetensors"
    assert_close(saved_tensors(tmp_path / "saved", file), saved_tensors(tmp_path / "plain", file))
    merged = peft.PeftModel.from_pretrained(base, tmp_path / "saved").merge_and_unload()
    torch.testing.assert_close(logits(merged), logits(reference))


def test_adapter_weights_can_be_set_and_switched_off(attach):
    reference = with_lora(llama())
    model = trainer(attach, reference).model
    other = peft.get_peft_model_state_dict(with_lora(llama()))
    for net in (model, reference):
        peft.set_peft_model_state_dict(net, other)
    assert_equal(logits(model), logits(reference))
    with model.disable_adapter(), reference.disable_adapter():
        assert_equal(logits(model), logits(reference))

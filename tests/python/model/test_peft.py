"""PEFT's adapters train, save and load as they do without paramd, on a base that costs little."""

import copy

import peft
import pytest
import torch
from torch import nn

import paramd
from adapted_models import KINDS, MERGED_INEXACTLY, adapted, lora
from language_models import llama, lm_loss, logits, saved_tensors, tokens, train, train_all
from support import (
    adamw,
    assert_close,
    assert_equal,
    assert_matches,
    in_threads,
    sgd,
    trainer,
    trainers,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
ADAPTER_FILE = "adapter_model.safetensors"


def bytes_of(parameters):
    return sum(parameter.nbytes for parameter in parameters)


def trained_parameters(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def backward_in_turn(team, reference, steps=2):
    """torch caches parametrizations for the whole process, so threads must not overlap there."""
    for step in range(steps):
        for each in team:
            lm_loss(each.model, tokens(step, each.rank, len(team))).backward()
        in_threads(lambda each: (each.optimizer.step(), each.optimizer.zero_grad()), team)
    train(reference, sgd(reference), steps)


@pytest.mark.parametrize("kind", KINDS)
def test_adapter_trains_saves_exports_and_merges_like_plain(attach, tmp_path, kind):
    base, reference = adapted(kind)
    untrained = logits(reference)
    team = trainers(attach, reference.train())
    backward_in_turn(team, reference)
    model, _, job, _ = team[0]
    assert_matches(job, reference)
    expected = logits(model)
    torch.testing.assert_close(expected, logits(reference))
    assert not torch.allclose(expected, untrained, atol=1e-5)
    with model.disable_adapter(), reference.disable_adapter():
        torch.testing.assert_close(logits(model), logits(reference))

    model.save_pretrained(tmp_path / "saved")
    reference.save_pretrained(tmp_path / "plain")
    assert_close(*(saved_tensors(tmp_path / name, ADAPTER_FILE) for name in ("saved", "plain")))
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "saved")
    torch.testing.assert_close(logits(loaded), expected)

    job.export(tmp_path / "export", merge=True)
    loaded, report = type(base).from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(logits(loaded), expected)
    torch.testing.assert_close(logits(model), expected)

    merged, plainly_merged = model.merge_and_unload(), reference.merge_and_unload()
    assert_close(merged.state_dict(), plainly_merged.state_dict())
    assert merged.config.tie_word_embeddings == plainly_merged.config.tie_word_embeddings
    if kind not in MERGED_INEXACTLY:
        torch.testing.assert_close(logits(merged), expected)
    torch.testing.assert_close(logits(team[1].model), expected)


@pytest.mark.parametrize("use_dora", [False, True])
def test_convolutions_in_any_module(attach, tmp_path, use_dora):
    def network():
        return nn.Sequential(
            nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Flatten(2), nn.Conv1d(4, 3, 2)
        )

    def images(step):
        return torch.randn(4, 2, 5, 5, generator=torch.Generator().manual_seed(step))

    config = lora(target_modules=["0", "3"], modules_to_save=["1"], use_dora=use_dora)
    reference = peft.get_peft_model(network(), config)
    model, optimizer, job, _ = trainer(attach, reference)
    for net, own in ((model, optimizer), (reference, sgd(reference))):
        for step in range(2):
            net(images(step)).square().mean().backward()
            own.step()
            own.zero_grad()
    assert_matches(job, reference)
    job.export(tmp_path, merge=True)
    loaded = network()
    loaded.load_state_dict(saved_tensors(tmp_path))
    torch.testing.assert_close(loaded.eval()(images(9)), reference.eval()(images(9)))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_expert_adapters_under_checkpointing(attach, use_reentrant):
    _, reference = adapted("experts")
    team = trainers(attach, reference, cache_bytes=0)
    for each in team:
        each.model.activation_checkpointing_enable({"use_reentrant": use_reentrant})
        each.model.enable_input_require_grads()
    backward_in_turn(team, reference)
    assert_matches(team[0].job, reference)


def test_prompt_tuning_trains_and_saves_but_cannot_be_merged(attach, tmp_path):
    base = llama()
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    reference = peft.get_peft_model(copy.deepcopy(base), config)
    team = trainers(attach, reference)
    train_all(team, reference)
    team[0].model.save_pretrained(tmp_path / "saved")
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "saved")
    torch.testing.assert_close(logits(loaded), logits(reference))
    with pytest.raises(paramd.Error, match="adapters that can be merged"):
        team[0].job.export(tmp_path / "export", merge=True)


def test_several_adapters_take_turns(attach, tmp_path):
    base, reference = adapted("saved modules")
    reference.add_adapter("other", lora(target_modules=["q_proj", "up_proj"]))
    reference.set_requires_grad(["default", "other"])
    team = trainers(attach, reference)
    for name in ("other", "default", "other"):
        for model in (reference, *(each.model for each in team)):
            model.set_adapter(name)
        train_all(team, reference, steps=1)
    model, _, job, _ = team[0]
    assert_matches(job, reference)

    model.save_pretrained(tmp_path / "saved")
    job.export(tmp_path / "export", merge=True)
    expected = logits(reference)
    torch.testing.assert_close(logits(type(base).from_pretrained(tmp_path / "export")), expected)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "saved" / "other")
    torch.testing.assert_close(logits(loaded), expected)
    merged = [each.merge_and_unload(adapter_names=["default"]) for each in (model, reference)]
    assert_close(merged[0].state_dict(), merged[1].state_dict())


def test_adapters_that_were_inactive_or_absent_at_attach_train(attach):
    _, reference = adapted("linear")
    reference.add_adapter("other", lora(target_modules=["q_proj"]))
    own = trainer(attach, reference)
    for model, optimizer in [(own.model, own.optimizer), (reference, sgd(reference))]:
        model.set_adapter("other")
        train(model, optimizer, 2)
        torch.manual_seed(1)
        model.add_adapter("late", lora(target_modules=["q_proj"]))
        model.set_adapter("late")
        optimizer.add_param_group({"params": trained_parameters(model)})
        train(model, optimizer, 2)
    assert_matches(own.job, reference)


def test_a_temporary_adapter_comes_and_goes(attach, tmp_path):
    _, reference = adapted("linear")
    reference.save_pretrained(tmp_path)
    own, seen = trainer(attach, reference), []
    for model, optimizer in [(own.model, own.optimizer), (reference, sgd(reference))]:
        train(model, optimizer, 1)
        model.load_adapter(tmp_path, "start")
        model.set_adapter("start")
        seen.append(logits(model))
        model.set_adapter("default")
        model.delete_adapter("start")
        train(model, optimizer, 1)
    assert_close(*seen)
    assert_matches(own.job, reference)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("trains", [True, False])
def test_adapter_is_saved_and_loaded_without_fetching_the_base(
    attach, tmp_path, monkeypatch, trains, dtype
):
    _, model = adapted("linear")
    _, other = adapted("linear")
    other.to(dtype).save_pretrained(tmp_path / "other")
    job = attach(model, sgd(model) if trains else None, transport="grpc", dtype=dtype)
    adapter_bytes = bytes_of(trained_parameters(model))
    # Traffic counts what is fetched to compute with, but not what is read to be saved.
    read, read_bytes = type(job._native).read, []
    monkeypatch.setattr(
        type(job._native),
        "read",
        lambda native, into: (read_bytes.extend(x.nbytes for *_, x in into), read(native, into)),
    )

    model.load_adapter(tmp_path / "other", "default", is_trainable=True)
    model.save_pretrained(tmp_path / "saved")
    assert job.traffic["gathered_bytes"] == adapter_bytes
    assert sum(read_bytes) == (0 if trains else adapter_bytes)
    assert_equal(*(saved_tensors(tmp_path / name, ADAPTER_FILE) for name in ("saved", "other")))


def test_adapter_loaded_by_one_rank_is_what_all_train_on(attach, tmp_path):
    _, reference = adapted("saved modules")
    team = trainers(attach, reference)
    adapted("saved modules")[1].save_pretrained(tmp_path)
    for model in (team[0].model, reference):
        model.load_adapter(tmp_path, "default", is_trainable=True)
    train_all(team, reference)
    assert_matches(team[1].job, reference)


def test_frozen_base_has_no_optimizer_state_and_is_fetched_once(attach, ctl):
    _, reference = adapted("linear")
    team = trainers(attach, reference, adamw, transport="grpc")
    in_threads(lambda each: train(*each[:2], 4, each.rank, 2), team)
    model, optimizer, job, _ = team[0]
    adapters = bytes_of(trained_parameters(model))
    base = bytes_of(model.parameters()) - adapters
    assert job.traffic["gathered_bytes"] == base + 4 * adapters
    # The first step's two micro-batches go apart; later ones are summed first.
    assert job.traffic["scattered_bytes"] == (2 + 3) * adapters
    assert len(optimizer.state_dict()["state"]) == len(trained_parameters(model))
    status = ctl.job(job.name)
    assert status["trainable_elements"] == adapters // 4
    # Each trained element has a master, two moments and a gradient sum.
    assert status["reserved_bytes"] == base + 4 * adapters

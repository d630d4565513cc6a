"""Getting a merged model out of a job: merge_and_unload(), unload() and export(merge=True)."""

import copy
import functools
import json
import pickle
import shutil

import peft
import pytest
import torch
import transformers as hf
from torch import nn

import paramd
from adapted_models import ENDS, adapted, lora
from language_models import llama, logits, saved_tensors, t5, train, train_all
from paramd import _native
from paramd._job import job_of
from support import assert_equal, assert_matches, in_threads, sgd, trainer, trainers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.parametrize("ranks", [(0,), (0, 1)])
@pytest.mark.parametrize("method", ["merge_and_unload", "unload"])
def test_unloaded_model_is_plain_and_the_job_is_untouched(attach, tmp_path, method, ranks):
    _, reference = adapted("saved modules")
    team = trainers(attach, reference)
    train_all(team, reference)
    before = copy.deepcopy(reference)
    expected = getattr(reference, method)()
    results = in_threads(lambda rank: getattr(team[rank].model, method)(), ranks)

    for rank, result in zip(ranks, results, strict=True):
        assert result is team[rank].model.get_base_model()
        assert job_of(result) is None
        assert {type(each) for each in result.parameters()} == {nn.Parameter}
        for ours, plain in zip(result.modules(), expected.modules(), strict=True):
            assert vars(ours).keys() == vars(plain).keys()
        torch.testing.assert_close(logits(team[rank].model), logits(reference))  # The old handle.
    for each in team:
        assert_matches(each.job, before)
        each.job.export(tmp_path / "export", merge=True)
        loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
        torch.testing.assert_close(logits(loaded), logits(before))
        each.job.close()

    results[0].half().save_pretrained(tmp_path / "saved")
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert loaded.dtype is torch.float16
    torch.testing.assert_close(loaded.state_dict(), expected.half().state_dict())
    assert_equal(logits(pickle.loads(pickle.dumps(team[0].model))), logits(results[0]))


def test_old_optimizer_is_refused_and_the_merged_model_can_train_in_a_new_job(attach, job_name):
    _, reference = adapted("linear")
    model, optimizer, job, _ = trainer(attach, reference)
    merged, expected = model.merge_and_unload(), reference.merge_and_unload()
    with pytest.raises(paramd.Error, match=f"left job '{job_name}' at merge_and_unload"):
        optimizer.step()
    assert job.step == 0

    optimizer = sgd(merged.requires_grad_())
    second = attach(merged, optimizer, name=f"{job_name}-merged")
    train(merged, optimizer, 2)
    train(expected, sgd(expected.requires_grad_()), 2)
    assert_matches(second, expected)


def test_later_changes_of_the_job_do_not_reach_the_merged_model(attach):
    base = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    model, _, job, _ = trainer(attach, peft.get_peft_model(base, lora(target_modules=["0"])))
    merged = model.merge_and_unload()
    expected = copy.deepcopy(merged.state_dict())
    written = {key: value + 1 for key, value in job.state_dict().items()}
    job.load_state_dict(written)
    assert_equal(job.state_dict(), written)
    assert_equal(merged.state_dict(), expected)


def test_merging_a_fused_part_of_a_larger_model(attach):
    _, reference = adapted("linear")
    whole = nn.ModuleDict({"policy": copy.deepcopy(reference), "value": nn.Linear(32, 1)})
    paramd.fuse(whole["policy"])
    attach(whole, sgd(whole))
    torch.testing.assert_close(logits(whole["policy"].merge_and_unload()), logits(reference))
    assert {type(each) for each in whole.parameters()} == {nn.Parameter}


def test_merging_in_place_gives_the_plain_weights(attach):
    _, reference = adapted("linear")
    model, _, job, _ = trainer(attach, reference)
    for method in ("merge_adapter", "unmerge_adapter"):
        for each in (model, reference):
            getattr(each, method)()
        assert_equal(logits(model), logits(reference))
        assert_equal(job.state_dict(), reference.state_dict())
    job.close()
    with pytest.raises(paramd.Error, match="is closed"):
        model.merge_and_unload()


@pytest.mark.parametrize(
    ("kind", "stays_tied"),
    [("linear", True), ("tokens", True), ("resized and tied", True), ("tied head", False)],
)
def test_export_keeps_a_tie_unless_the_adapters_break_it(attach, tmp_path, kind, stays_tied):
    model, optimizer, job, _ = trainer(attach, adapted(kind)[1])
    train(model, optimizer, 1)
    job.export(tmp_path, merge=True)
    assert ("lm_head.weight" not in saved_tensors(tmp_path)) == stays_tied
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] == stays_tied
    assert model.config.tie_word_embeddings


def test_export_rounds_once_from_the_masters(attach, tmp_path):
    _, reference = adapted("linear")
    model, optimizer, job, _ = trainer(attach, reference, dtype=torch.bfloat16)
    train(model, optimizer, 1)
    reference.load_state_dict(job.state_dict(masters=True))
    exact = reference.merge_and_unload().state_dict()
    for asked, dtype in ((None, torch.bfloat16), (torch.float16,) * 2, (torch.float32,) * 2):
        job.export(tmp_path, asked, merge=True)
        loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
        assert_equal(loaded.state_dict(), {key: each.to(dtype) for key, each in exact.items()})


def test_export_of_adapters_that_transformers_added(attach, tmp_path):
    model = llama()
    model.add_adapter(lora(target_modules=["q_proj"]))
    attach(model, sgd(model)).export(tmp_path, merge=True)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(logits(loaded), logits(model))


def test_all_ranks_may_export_several_files_over_an_earlier_export(attach, tmp_path, monkeypatch):
    _, reference = adapted("linear")
    team = trainers(attach, reference)
    team[0].job.export(tmp_path, merge=True)
    in_small_files = functools.partial(_native.write_model_folder, max_file_bytes=40_000)
    monkeypatch.setattr(_native, "write_model_folder", in_small_files)
    for _ in range(2):
        train_all(team, reference.train(), steps=1)
        in_threads(lambda each: each.job.export(tmp_path, merge=True), team)
        loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
        torch.testing.assert_close(logits(loaded), logits(reference))
    assert {path.name for path in tmp_path.iterdir()} == {
        *("config.json", "generation_config.json", "model.safetensors.index.json"),
        *(f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)),
    }
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    count = loaded.num_parameters()
    assert index["metadata"] == {"total_parameters": count, "total_size": 4 * count}


def test_a_tensor_of_another_size_than_was_announced_is_not_written(tmp_path):
    with pytest.raises(paramd.Error, match="'x' has 8 bytes, not 4"):
        _native.write_model_folder(
            tmp_path, {}, [("x", "float32", [1], True)], lambda _: torch.ones(2)
        )
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("merge", [True, False])
def test_next_export_removes_what_a_killed_merge_left_but_spares_a_live_one(
    attach, tmp_path, merge
):
    job, folder = trainer(attach, adapted("linear")[1]).job, tmp_path / "export"

    def export_meanwhile(_):
        (live,) = folder.glob(".*")
        shutil.copytree(live, f"{live}0")  # As a kill leaves it: nobody holds the lock.
        job.export(folder, merge=merge)
        assert list(folder.glob(".*")) == [live]
        return torch.ones(1)

    _native.write_model_folder(folder, {}, [("x", "float32", [1], True)], export_meanwhile)
    assert not list(folder.glob(".*"))


def test_export_holds_one_layer_at_a_time(attach, tmp_path):
    layers = nn.Sequential(*(nn.Linear(256, 256) for _ in range(16)))
    layer_bytes = layers[0].weight.nbytes
    model = peft.get_peft_model(layers, lora(target_modules=r"\d+"))
    job = attach(model, sgd(model))
    with torch.profiler.profile(profile_memory=True) as profile:
        job.export(tmp_path, merge=True)
    events = [
        each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"
    ]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    assert layer_bytes < torch.tensor(changes).cumsum(0).max() < 4 * layer_bytes


def test_failed_export_names_the_cause_and_keeps_the_earlier_one(attach, tmp_path):
    model, _, job, _ = trainer(attach, adapted("linear")[1])
    job.export(tmp_path / "export", merge=True)
    earlier = {path: path.read_bytes() for path in (tmp_path / "export").iterdir()}
    job.load_state_dict({"base_model.model.model.norm.weight": torch.full((32,), 1e6)}, False)
    with pytest.raises(paramd.Error, match=r"'model\.norm\.weight' has values that overflow"):
        job.export(tmp_path / "export", torch.float16, merge=True)
    with model.disable_adapter(), pytest.raises(paramd.Error, match="are disabled"):
        job.export(tmp_path / "export", merge=True)
    assert {path: path.read_bytes() for path in (tmp_path / "export").iterdir()} == earlier

    with pytest.raises(paramd.Error, match=r"config\.json is not a directory"):
        job.export(tmp_path / "export" / "config.json", merge=True)
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(paramd.Error, match=r"holds an adapter.*a second time"):
        job.export(tmp_path / "adapter", merge=True)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (llama, "needs a model with PEFT adapters"),
        (
            lambda: nn.ModuleDict({"policy": adapted("linear")[1], "value": nn.Linear(32, 1)}),
            "'value.weight' is not part of the adapted model",
        ),
        (
            lambda: peft.get_peft_model(t5(), lora(target_modules=ENDS)),
            "T5ForConditionalGeneration would tie them on loading",
        ),
    ],
)
def test_what_would_not_load_as_the_same_model_is_not_exported(attach, tmp_path, build, message):
    with pytest.raises(paramd.Error, match=message):
        attach(build()).export(tmp_path, merge=True)
    assert not any(tmp_path.iterdir())

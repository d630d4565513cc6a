"""The failures that users report of Transformers' Trainer, with a script on two ranks."""

import json

import peft
import pytest
import torch
import transformers as hf

import scenario_script
from language_models import logits, saved_tensors
from launching import paramd_run

pytestmark = pytest.mark.slow

# These need DeepSpeed or Liger without paramd, and must not change the result.
NOT_PLAIN = ("deepspeed", "use_liger_kernel")


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenarios")
    paramd_run(folder, "--nproc-per-node=2", "--shards=2", scenario_script.__file__)
    return folder


@pytest.fixture
def run_plainly(tmp_path, monkeypatch):
    def run(name):
        options = scenario_script.RUNS[name]
        scenario_script.run(name, **{key: options[key] for key in options.keys() - NOT_PLAIN})
        return tmp_path / name

    monkeypatch.chdir(tmp_path)
    return run


def assert_same_run(actual, expected, file="model.safetensors"):
    def figures(folder):
        keys = {"step", "loss", "grad_norm", "learning_rate", "eval_loss", "eval_spread"}
        entries = json.loads((folder / "log.json").read_text())
        return [{key: entry[key] for key in keys & entry.keys()} for entry in entries]

    limits = {"rtol": 1e-4, "atol": 2e-5}
    torch.testing.assert_close(figures(actual), figures(expected), **limits)
    torch.testing.assert_close(saved_tensors(actual, file), saved_tensors(expected, file), **limits)


def test_logged_loss_and_norm_do_not_depend_on_the_accumulation(ours, run_plainly):
    plain = run_plainly("whole")
    for name in ("whole", "halves", "quarters"):
        assert_same_run(ours / name, plain)


def test_short_last_step_of_each_epoch_is_the_plain_trainers(ours, run_plainly):
    assert_same_run(ours / "epochs", run_plainly("epochs"))


def test_trainers_schedule_goes_on_after_a_resume(ours, run_plainly):
    assert_same_run(ours / "resumed", run_plainly("scheduled"))


def test_fused_model_gives_logits_to_a_custom_loss_and_to_metrics(ours, run_plainly):
    assert_same_run(ours / "custom loss", run_plainly("custom loss"))


def test_best_model_is_evaluated_and_saved(ours, run_plainly):
    assert_same_run(ours / "best", run_plainly("best"))
    best = saved_tensors(ours / "best" / "checkpoint-1")
    torch.testing.assert_close(saved_tensors(ours / "best"), best, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["adapter", "best adapter"])
def test_adapter_is_saved_whole_and_merged_on_one_rank_or_on_both(ours, run_plainly, name):
    plain = run_plainly(name)
    assert_same_run(ours / name, plain, "adapter_model.safetensors")
    adapted, expected = (
        logits(peft.PeftModel.from_pretrained(scenario_script.base_model(), folder))
        for folder in (ours / name, plain)
    )
    torch.testing.assert_close(adapted, expected)
    merged = hf.AutoModelForCausalLM.from_pretrained(ours / name / "merged")
    assert merged.dtype is torch.float16
    torch.testing.assert_close(logits(merged.float()), expected, rtol=0, atol=1e-3)

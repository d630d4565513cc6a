"""Exports of Transformers models that lie in a wrapper, or have a PEFT adapter."""

import peft
import pytest
import torch

from adapted_models import ATTENTION, ENDS, lora
from exported import assert_pipeline_is, contents, pretrained, word_tokenizer
from language_models import llama, saved_tensors, train, with_lora
from support import assert_equal, sgd

ADAPTER = "adapter_model.safetensors"


class Wrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.net = model
        self.tokenizer = word_tokenizer()
        self.tokenizer.chat_template = "the wrapper's"


def test_a_wrapped_model_is_exported_without_its_wrapper(attach, ctl, tmp_path):
    wrapper = Wrapper(llama())
    job = attach(wrapper)
    ctl.text("export", job.name, tmp_path / "out")
    assert assert_pipeline_is(tmp_path / "out", wrapper.net).chat_template == "the wrapper's"
    assert "lm_head.weight" not in saved_tensors(tmp_path / "out")
    job.export(tmp_path / "raw", raw=True)
    assert_equal(saved_tensors(tmp_path / "raw"), job.state_dict())


def test_a_wrapper_with_weights_of_its_own_is_exported_whole(attach, ctl, tmp_path):
    wrapper = Wrapper(llama())
    wrapper.head = torch.nn.Linear(2, 2)
    job = attach(wrapper)
    assert "'head.weight' lies outside" in ctl.text("export", job.name, tmp_path)
    assert_equal(saved_tensors(tmp_path), job.state_dict())
    assert not (tmp_path / "config.json").exists()


@pytest.mark.parametrize("kind", ["plain", "saved modules", "wrapped", "added"])
def test_an_adapter_is_exported_as_peft_saves_it(attach, ctl, tmp_path, kind):
    options = {"saved modules": {"modules_to_save": ENDS}}
    config = lora(**ATTENTION, **options.get(kind, {}))
    model = pretrained(tmp_path / "base", llama(tied=False))
    if kind == "added":
        model.add_adapter(config)
    else:
        model = peft.get_peft_model(model, config)
    optimizer = sgd(model)
    job = attach(Wrapper(model) if kind == "wrapped" else model, optimizer)
    train(model, optimizer, 1)
    job.snapshot("one")
    ctl.text("export", job.name, tmp_path / "out", "--snapshot=one")
    assert_pipeline_is(tmp_path / "out", model)
    model.save_pretrained(tmp_path / "saved")
    assert_equal(
        saved_tensors(tmp_path / "out", ADAPTER), saved_tensors(tmp_path / "saved", ADAPTER)
    )
    job.export(tmp_path / "own")
    assert contents(tmp_path / "own") == contents(tmp_path / "out")
    if kind == "plain":
        job.export(tmp_path / "merged", merge=True)
        assert_pipeline_is(tmp_path / "merged", model)
        assert "holds a model" in ctl.error("export", job.name, tmp_path / "merged")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("no base", "not loaded with from_pretrained"),
        ("two adapters", "several adapters"),
        ("resized", "the vocabulary was resized"),
        ("trained base", "norm.weight' is trained too"),
    ],
)
def test_an_adapter_that_is_not_the_whole_result_is_refused(
    attach, ctl, tmp_path, caplog, fault, reason
):
    model = with_lora(llama() if fault == "no base" else pretrained(tmp_path / "base"))
    if fault == "resized":
        model.resize_token_embeddings(104, mean_resizing=False)
    if fault == "two adapters":
        model.add_adapter("other", lora(**ATTENTION))
    model.get_base_model().model.norm.requires_grad_(fault == "trained base")
    job = attach(model, sgd(model))
    error = ctl.error("export", job.name, tmp_path / "out")
    assert reason in error and "merge=True" in error
    ctl.text("export", job.name, tmp_path / "out", "--raw")
    assert_equal(saved_tensors(tmp_path / "out"), job.state_dict())
    job.export(tmp_path / "own")
    assert reason in caplog.text
    assert contents(tmp_path / "own") == contents(tmp_path / "out")

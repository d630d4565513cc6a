"""Trainer's torch_compile and Accelerate's regional compilation, beside their plain runs."""

import copy

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import TorchDynamoPlugin

import paramd.accelerate
import paramd.transformers
import tiny_training
from compiling import Backend
from language_models import llama, lm_loss, tokens
from runs import assert_same_run, trained
from support import assert_matches, sgd

ATTENTION = "scaled_dot_product_attention"


def forget_state():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture
def backend(start_anew, monkeypatch):
    """Counts the graphs of whatever the frameworks compile."""
    backend, compile = Backend(), torch.compile
    monkeypatch.setattr(torch, "compile", lambda *x, **y: compile(*x, **y | {"backend": backend}))
    # TrainingArguments sets this, and it must not outlast the test.
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")
    forget_state()
    yield backend
    forget_state()


def test_trainer(backend, traffic, tmp_path):
    def run(library, **options):
        options |= {"output_dir": str(tmp_path / library.__name__), "max_steps": 3}
        arguments = library.TrainingArguments(**tiny_training.DEFAULTS | options)
        model, rows = tiny_training.language_model(), tiny_training.rows(8)
        return trained(library.Trainer(model, arguments, train_dataset=rows))

    plain = run(transformers)
    forget_state()
    ours = run(paramd.transformers, torch_compile=True)
    with ours.job:
        assert traffic.most_alive < len(list(ours.model.parameters())) / 2
        assert_same_run(ours, plain)
    assert backend.count(ATTENTION) == 1


@pytest.mark.parametrize(
    "fused", [False, pytest.param(True, marks=[pytest.mark.slow, pytest.mark.example])]
)
def test_regional_compilation(backend, traffic, fused):
    reference = llama(use_cache=False)
    model = copy.deepcopy(reference)
    if fused:
        paramd.fuse(model)
    plugin = TorchDynamoPlugin(backend="inductor", use_regional_compilation=True)
    accelerator = paramd.accelerate.Accelerator(cpu=True, dynamo_plugin=plugin)
    prepared, optimizer = accelerator.prepare(model, sgd(model))
    plain_optimizer = sgd(reference)
    with accelerator.job_of(prepared) as job:
        for step in range(2):
            loss = lm_loss(prepared, tokens(step))
            assert traffic.alive() == 0
            accelerator.backward(loss)
            lm_loss(reference, tokens(step)).backward()
            for each in (optimizer, plain_optimizer):
                each.step()
                each.zero_grad()
        assert_matches(job, reference)
    assert backend.count(ATTENTION) == 1
    assert backend.count("paramd.glu.") == fused

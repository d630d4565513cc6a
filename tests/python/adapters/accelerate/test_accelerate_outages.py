"""After an outage that loses no step, a loop goes on, and ends exactly as the unbroken run."""

import copy
import itertools
import pickle
import weakref

import pytest
import torch
from accelerate.utils import TorchDynamoPlugin
from torch import nn

import paramd
from loops import Loop, assert_close, seeded
from outages import cause_outage
from support import adamw, batch, loss_of, mlp

pytestmark = pytest.mark.usefixtures("unreliable")


def noisy_mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 4))


def break_in_backward(loop, passes):
    """The outage comes when the last layer's gradients have been sent, and the first's have not."""
    count = itertools.count()
    loop.model[0].weight.register_hook(lambda _: cause_outage() if next(count) in passes else None)


def test_an_aborted_step_is_computed_again(make, repeats):
    def train(passes):
        loop = Loop.of(make(gradient_accumulation_steps=3), seeded(noisy_mlp))
        break_in_backward(loop, passes)
        loop.train()
        return loop.result(), list(map(float, loop.norms)), torch.rand(3)

    # The fifth pass is in the first step's repeat.
    assert_close(train(passes={0, 4, 14}), train(passes={}), tolerance=0)
    assert repeats() == 3


def test_the_loops_own_code_runs_once(make, repeats):
    def train(passes):
        loop = Loop.of(make())
        break_in_backward(loop, passes)
        weight, factors = torch.ones((), requires_grad=True), itertools.count(1)
        for step in range(3):
            loop.model(batch(9)[:, :8])  # No loss comes from this call.
            with torch.autocast("cpu", torch.bfloat16):
                output = loop.model(batch(step)[:, :8])
            output *= next(factors)
            output.register_hook(lambda gradient: gradient * next(factors))
            loop.optimizer.zero_grad()
            loop.accelerator.backward(weight * output.square().mean() + output.sum())
            loop.optimizer.step()
        return loop.accelerator.job_of(loop.model).state_dict(), weight.grad, next(factors)

    assert_close(train(passes={1}), train(passes={}), tolerance=0)
    assert repeats() == 1


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

    def forward(self, rows):
        return self.blocks[1](self.blocks[0](rows))[:, :4]


@pytest.mark.slow
@pytest.mark.parametrize("regional", [False, True])
def test_a_compiled_model_is_repeated_compiled(make, repeats, monkeypatch, regional):
    def backend(graph, inputs):  # Its results differ from eager's, as Inductor's do.
        return lambda *args: [each * 1.01 for each in graph(*args)]

    def train(is_broken):
        plugin = TorchDynamoPlugin(backend="inductor", use_regional_compilation=regional)
        loop = Loop.of(make(dynamo_plugin=plugin), seeded(Stack))
        loop.backward()
        if is_broken:
            cause_outage()
        loop.optimizer.step()
        return loop.accelerator.job_of(loop.model).state_dict()

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *x, **y: compile(*x, **y | {"backend": backend}))
    assert_close(train(is_broken=True), train(is_broken=False), tolerance=0)
    assert repeats() == 1


def with_a_penalty(loop, rows):
    return loss_of(loop.model, rows) + loop.model[0].weight.square().sum()


def with_an_inner_activation(loop, rows):
    inner = []
    with loop.model[1].register_forward_hook(lambda *call: inner.append(call[-1])):
        return loss_of(loop.model, rows) + inner[0].sum()


def with_two_calls(loop, rows):
    return loss_of(loop.model, rows) * loss_of(loop.model, rows + 1)


def with_an_input_that_needs_a_gradient(loop, rows):
    return loss_of(loop.model, rows.requires_grad_())


def with_a_batch_that_is_overwritten(loop, rows):
    def overwrite(_):
        rows.zero_()

    loop.model[0].weight.register_post_accumulate_grad_hook(overwrite)
    return loss_of(loop.model, rows)


def with_a_hook_that_is_removed(loop, rows):
    weight = loop.model[0].weight
    handle = weight.register_hook(lambda gradient: 2 * gradient)
    weight.register_post_accumulate_grad_hook(lambda _: handle.remove())
    return loss_of(loop.model, rows)


def with_a_plain_backward_too(loop, rows):
    loss_of(loop.model, rows).backward()
    return loss_of(loop.model, rows)


def with_a_large_batch(loop, rows):
    return loss_of(loop.model, rows.repeat(4096, 1))


def with_a_second_optimizer(loop, rows):
    other = mlp()
    loop.accelerator.prepare(other, adamw(other))
    return loss_of(loop.model, rows)


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (with_a_penalty, "does not come from one output of one call"),
        (with_an_inner_activation, "does not come from one output of one call"),
        (with_two_calls, "does not come from one output of one call"),
        (with_an_input_that_needs_a_gradient, "an input of the model needs a gradient"),
        (with_a_batch_that_is_overwritten, "its losses come out differently"),
        (with_a_hook_that_is_removed, "its losses come out differently"),
        (with_a_plain_backward_too, "the script changes gradients outside"),
        (with_a_large_batch, "its inputs and its outputs' gradients exceed"),
        (with_a_second_optimizer, "the loop has several optimizers"),
    ],
)
def test_a_step_that_would_come_out_differently_is_aborted(make, monkeypatch, loss, reason):
    monkeypatch.setattr("paramd._frameworks.model_calls._MOST_KEPT_BYTES", 1 << 18)
    loop = Loop.of(make()).train(stop=1)
    loop.accelerator.backward(loss(loop, batch(0)))
    cause_outage()
    with pytest.raises(paramd.StepAborted, match=reason):
        loop.optimizer.step()
    assert loop.accelerator.job_of(loop.model).step == 1


def test_the_record_ends_with_its_step_and_is_in_no_copy(make):
    loop, rows = Loop.of(make()), batch(0)[:, :8].clone()
    kept = weakref.ref(rows)
    loss = loop.model(rows).sum()
    del rows
    loop.accelerator.backward(loss)
    assert kept() is not None
    assert b"paramd" not in pickle.dumps(copy.deepcopy(loop.model))
    loop.optimizer.step()
    assert kept() is None

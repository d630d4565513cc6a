"""An attached optimizer behaves like torch's, or is refused by name."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, lr_scheduler

import paramd
from support import (
    adamw,
    assert_close,
    assert_equal,
    assert_matches,
    batch,
    loss_of,
    mlp,
    sgd,
    train,
    train_together,
    trainer,
    trainers,
)


class RenamedAdamW(AdamW):
    pass


def assert_same_state(optimizer, reference):
    actual, expected = optimizer.state_dict(), reference.state_dict()
    assert actual["param_groups"] == expected["param_groups"]
    assert_close(actual["state"], expected["state"])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (SGD, {}),
        (SGD, {"weight_decay": 0.1, "foreach": True}),
        (SGD, {"momentum": 0.9, "weight_decay": 0.01}),
        (SGD, {"momentum": 0.8, "nesterov": True}),
        (Adam, {"betas": (0.8, 0.9)}),
        (Adam, {"weight_decay": 0.1}),
        (Adam, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
        (AdamW, {"weight_decay": 0.1, "eps": 1e-3}),
        (AdamW, {"fused": True}),
        (AdamW, {"lr": torch.tensor(0.02)}),
        (RenamedAdamW, {}),
        (Adagrad, {"eps": 1e-4}),
        (Adagrad, {"lr_decay": 0.5, "weight_decay": 0.1, "initial_accumulator_value": 0.25}),
        (paramd.optim.Lion, {"betas": (0.8, 0.9), "weight_decay": 0.1}),
    ],
)
def test_weights_and_moments_equal_torch(attach, kind, options):
    def make(model):
        return kind(model.parameters(), **{"lr": 0.01} | options)

    reference = mlp()
    team = trainers(attach, reference, make)
    train_together(team, 4)
    optimizer = make(reference)
    train(reference, optimizer, 4)
    assert_matches(team[0].job, reference)
    assert_same_state(team[1].optimizer, optimizer)


def test_each_group_has_its_own_settings(attach):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()
            self.scale = nn.Parameter(torch.tensor(1.0))

        def forward(self, x):
            return self.scale * self.body(x)

    def make(model):
        def of_rank(ndim):
            return [parameter for parameter in model.parameters() if parameter.ndim == ndim]

        return AdamW(
            [
                {"params": of_rank(2), "weight_decay": 0.1},
                {"params": of_rank(1), "weight_decay": 0},
                {"params": of_rank(0), "lr": 0.05},
                {"params": []},
            ],
            lr=0.001,
        )

    reference = Scaled()
    team = trainers(attach, reference, make)
    train_together(team, 3)
    train(reference, make(reference), 3)
    assert_matches(team[0].job, reference)


@pytest.mark.parametrize(("option", "value"), [("maximize", True), ("momentum", 0.9)])
def test_option_switched_on_later_is_refused_and_the_step_can_be_retried(attach, option, value):
    reference = mlp()
    model, optimizer, job, _ = trainer(attach, reference)
    optimizer.param_groups[0][option] = value
    with pytest.raises(paramd.Error, match=option):
        train(model, optimizer, 1)
    optimizer.param_groups[0][option] = 0
    optimizer.step()
    train(reference, sgd(reference), 1)
    assert_matches(job, reference)


def test_a_trained_parameter_cannot_leave_its_group(attach):
    model, optimizer, _, _ = trainer(attach, mlp())
    optimizer.param_groups[0]["params"].pop()
    with pytest.raises(paramd.Error, match=r"'2\.bias' has left its parameter group"):
        train(model, optimizer, 1)


@pytest.mark.parametrize("built", ["before", "after"])
def test_scheduler_sets_the_rates(attach, built):
    def schedule(optimizer):
        return lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=6)

    reference = mlp()
    model = copy.deepcopy(reference)
    optimizer = adamw(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        scheduler = schedule(optimizer) if built == "before" else None
        job = attach(model, optimizer)
        train(model, optimizer, 5, scheduler=scheduler or schedule(optimizer))
    plain = adamw(reference)
    train(reference, plain, 5, scheduler=schedule(plain))
    assert_matches(job, reference)


def test_closure_and_step_hooks_run(attach):
    reference = mlp()
    model, optimizer, job, _ = trainer(attach, reference)
    seen = []
    optimizer.register_step_pre_hook(lambda *_: seen.append(job.step))
    optimizer.register_step_post_hook(lambda *_: seen.append(job.step))

    def closure():
        loss = loss_of(model, batch(0))
        loss.backward()
        return loss

    with torch.no_grad():
        assert_equal(optimizer.step(closure), loss_of(reference, batch(0)))
    assert seen == [0, 1]
    train(reference, sgd(reference), 1)
    assert_matches(job, reference)


@pytest.mark.parametrize("make", [adamw, lambda model: sgd(model, momentum=0.9)])
def test_state_from_before_attach_goes_to_the_shards(attach, make):
    reference = mlp()
    model = copy.deepcopy(reference)
    optimizer, plain = make(model), make(reference)
    train(model, optimizer, 2)
    job = attach(model, optimizer)
    assert not optimizer.state
    train(model, optimizer, range(2, 4))
    train(reference, plain, 4)
    assert_matches(job, reference)
    assert_same_state(optimizer, plain)


def test_plain_checkpoint_loads_into_an_attached_pair_and_back(attach):
    reference = mlp()
    plain = adamw(reference, lr=0.02)
    train(reference, plain, 2)
    model, optimizer, job, _ = trainer(attach, mlp(), adamw)
    model.load_state_dict(reference.state_dict())
    optimizer.load_state_dict(plain.state_dict())
    train(model, optimizer, range(2, 4))

    file = io.BytesIO()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    back = mlp()
    back_optimizer = adamw(back)
    back.load_state_dict(saved["model"])
    back_optimizer.load_state_dict(saved["optimizer"])
    train(back, back_optimizer, range(4, 5))
    train(model, optimizer, range(4, 5))
    train(reference, plain, range(2, 5))
    assert_matches(job, reference)
    assert_close(back.state_dict(), reference.state_dict())


def test_loading_an_empty_state_resets_the_moments(attach):
    reference = mlp()
    model, optimizer, job, _ = trainer(attach, reference, adamw)
    empty = optimizer.state_dict()
    train(model, optimizer, 2)
    optimizer.load_state_dict(empty)
    train(model, optimizer, 2)
    train(reference, adamw(reference), 2)
    train(reference, adamw(reference), 2)
    assert_matches(job, reference)


def test_bad_optimizer_state_changes_nothing(attach):
    model, optimizer, _, _ = trainer(attach, mlp(), adamw)
    train(model, optimizer, 1)
    good, bad = optimizer.state_dict(), optimizer.state_dict()
    bad["param_groups"][0]["lr"] = 5
    bad["state"][2]["exp_avg"] = torch.zeros(3)
    with pytest.raises(paramd.Error, match=r"'2\.weight'.*exp_avg"):
        optimizer.load_state_dict(bad)
    assert optimizer.state_dict()["param_groups"] == good["param_groups"]
    assert_equal(optimizer.state_dict()["state"], good["state"])


def test_touching_the_state_directly_names_the_remedy(attach):
    model, optimizer, _, _ = trainer(attach, mlp(), adamw)
    train(model, optimizer, 1)
    with pytest.raises(paramd.Error, match="state_dict"):
        optimizer.state[model[0].weight]
    with pytest.raises(paramd.Error, match="load_state_dict"):
        optimizer.state.clear()
    optimizer.state = {}
    with pytest.raises(paramd.Error, match="load_state_dict"):
        train(model, optimizer, 1)


def test_deep_copy_of_model_and_optimizer_trains_on_by_itself(attach):
    reference = mlp()
    model, optimizer, job, _ = trainer(attach, reference, adamw)
    train(model, optimizer, 2)
    model_copy, optimizer_copy = copy.deepcopy((model, optimizer))
    train(model_copy, optimizer_copy, range(2, 4))
    train(reference, adamw(reference), 4)
    assert job.step == 2
    assert_close(model_copy.state_dict(), reference.state_dict())

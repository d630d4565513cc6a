"""A job comes to train more than it was created with."""

import copy

import pytest
import torch
from torch import nn

import paramd
from habits import (
    OPTIMIZERS,
    Step,
    assert_near,
    attach_team,
    check_against_plain,
    net,
    run,
    states_of,
    take_step,
    thaw,
)
from support import (
    ADAM_EPS,
    adamw,
    assert_close,
    assert_equal,
    assert_matches,
    batch,
    in_threads,
    loss_of,
    mlp,
    train,
    trainer,
    trainers,
)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_thawing_what_was_frozen_at_attach(attach, kind):
    check_against_plain(attach, [Step(), Step(thaw), Step()], OPTIMIZERS[kind], ranks=2)


def test_the_shards_never_start_adagrads_sum_at_a_wrong_value(attach, job_name):
    def make(model, **options):
        return [torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.5, **options)]

    steps = [Step(), Step(thaw), Step()]
    check_against_plain(attach, steps, lambda model: make(model, maximize=True))
    with pytest.raises(paramd.Error, match=r"'4\.weight'.*initial_accumulator_value"):
        check_against_plain(attach, steps, make, name=f"{job_name}-on-shards")


def test_a_thawed_16_bit_weight_gets_a_master(attach):
    own = trainer(attach, net(), dtype=torch.bfloat16)
    before = own.job.state_dict()["4.weight"].float()
    thaw(own.model)
    own.optimizer.step()
    assert_equal(own.job.state_dict(masters=True)["4.weight"], before)


@pytest.mark.parametrize("way", ["resume", "checkpoint", "state dict", "restore"])
def test_a_run_that_has_thawed_goes_on(attach, job_name, tmp_path, way):
    reference, make, steps = net(), OPTIMIZERS["adamw"], [Step(), Step(thaw), Step(thaw)]
    [(model, optimizers, job, _)] = attach_team(attach, reference, make)
    take_step(model, optimizers, steps[0], 0)
    job.snapshot("before")
    take_step(model, optimizers, steps[1], 1)
    if way == "restore":
        job.restore("before")
        take_step(model, optimizers, steps[1], 1)
    else:
        job._native.download("after", tmp_path / "after", None)
        weights, state = job.state_dict(), optimizers[0].state_dict()
        job.close()
        options = {"name": f"{job_name}-new"} if way != "resume" else {"resume": True}
        options |= {"weights": tmp_path / "after"} if way == "checkpoint" else {}
        [(model, optimizers, job, _)] = attach_team(attach, net(), make, **options)
        if way == "state dict":
            job.load_state_dict(weights)
            optimizers[0].load_state_dict(state)
    take_step(model, optimizers, steps[2], 2)
    plain = make(reference)
    run(reference, plain, steps)
    assert_near(job.state_dict(), reference.state_dict())
    assert_near(states_of(optimizers), states_of(plain))


def head_only(model):
    model[0].requires_grad_(False)
    return adamw(model[2])


def add_groups(model, optimizer):
    """One has parameters that the job holds frozen, and one has new ones, in mid-model."""
    optimizer.add_param_group({"params": model[0].requires_grad_(True).parameters(), "lr": 0.1})
    if isinstance(model[1], nn.Tanh):
        model[1] = nn.PReLU()
    optimizer.add_param_group({"params": model[1].parameters()})


def test_adding_groups_of_old_and_new_parameters(attach):
    def loop(model, optimizer, rank=0, ranks=1):
        train(model, optimizer, 1, rank, ranks)
        add_groups(model, optimizer)
        train(model, optimizer, range(1, 3), rank, ranks)

    reference = mlp()
    team = trainers(attach, reference, head_only)
    in_threads(lambda each: loop(each.model, each.optimizer, each.rank, 2), team)
    loop(reference, head_only(reference))
    assert_matches(team[0].job, reference)
    assert team[0].model.state_dict()["1.weight"].data_ptr()


@pytest.mark.parametrize("has_new_layer", [False, True])
def test_a_resumed_script_must_add_its_groups_again(attach, has_new_layer):
    reference = mlp()
    first = trainer(attach, reference, head_only)
    for model, optimizer in [
        (first.model, first.optimizer),
        (reference, plain := head_only(reference)),
    ]:
        add_groups(model, optimizer)
        train(model, optimizer, 1)
    first.job.close()

    start = mlp()
    start[1] = nn.PReLU() if has_new_layer else nn.Tanh()
    own = trainer(attach, start, head_only, resume=True)
    with pytest.raises(paramd.Error, match=r"3 parameter groups by now.*add_param_group"):
        own.optimizer.step()
    add_groups(own.model, own.optimizer)
    train(own.model, own.optimizer, range(1, 2))
    train(reference, plain, range(1, 2))
    assert_matches(own.job, reference)


def test_parameters_outside_the_model_are_trained_and_resumed_but_not_exported(attach, tmp_path):
    def build():
        torch.manual_seed(0)
        model, head = mlp(), nn.Linear(4, 3)
        return (
            model,
            head,
            torch.optim.AdamW([*model.parameters(), *head.parameters()], eps=ADAM_EPS),
        )

    def step(model, head, optimizer):
        head(model(batch(0)[:, :8])).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    plain = build()
    for _ in range(2):
        model, head, optimizer = build()
        job = attach(model, optimizer, resume=True)
        step(model, head, optimizer)
        step(*plain)
    assert_matches(job, plain[0])
    assert_close(copy.deepcopy(head).state_dict(), plain[1].state_dict())
    job.export(tmp_path)
    exported = attach(mlp(), name=f"{job.name}-exported", weights=tmp_path)
    assert_equal(exported.state_dict(), job.state_dict())
    assert_equal(attach(mlp(), resume=True).state_dict(), job.state_dict())


def test_a_parameter_that_is_added_but_not_trained_stays_in_the_process(attach, tmp_path):
    reference = mlp()
    own = trainer(attach, reference, adamw)
    for model, optimizer in [(own.model, own.optimizer), (reference, adamw(reference))]:
        model[1] = nn.PReLU()
        train(model, optimizer, 2)
    assert_matches(own.job, reference)
    with pytest.raises(paramd.Error, match=r"'1\.weight' was added"):
        own.job.export(tmp_path)


def test_thawing_in_mid_step_is_refused(attach):
    own = trainer(attach, net())
    loss_of(own.model, batch(0)).backward()
    thaw(own.model)
    with pytest.raises(paramd.Error, match=r"'4\.weight' was thawed after"):
        train(own.model, own.optimizer, 1)
    assert own.job.step == 0


def test_thawing_on_one_rank_alone_is_an_error_on_all(attach):
    team = trainers(attach, net())
    thaw(team[1].model)

    def step(each):
        with pytest.raises(paramd.Error, match="rank 1 begins to train more parameters"):
            train(each.model, each.optimizer, 1, each.rank, 2)

    in_threads(step, team)


def test_growth_that_does_not_fit_is_refused_and_training_goes_on(attach):
    reference = mlp(width=100_000)
    with paramd.LocalCluster(1, daemon_args=["--memory-limit=14MiB"]) as cluster:
        own = trainer(attach, reference, head_only, address=cluster.address)
        with pytest.raises(paramd.Error, match="would not fit"):
            add_groups(own.model, own.optimizer)
        own.model[0].requires_grad_(False)
        train(own.model, own.optimizer, 1)
        assert own.job.step == 1
        own.job.close()

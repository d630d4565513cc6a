"""Optimizers that the shards have no kernel for run in the trainers, alone or beside others."""

import copy
import functools
import threading

import pytest
import torch
from torch import nn, optim
from transformers.optimization import Adafactor

import paramd
from habits import (
    OPTIMIZERS,
    Coupled,
    Step,
    assert_near,
    attach_team,
    check_against_plain,
    clamp,
    clip_norm,
    mask_rows,
    net,
    run,
    states_of,
    take_step,
)
from support import (
    ADAM_EPS,
    DEADLINE,
    adamw,
    assert_close,
    assert_equal,
    assert_matches,
    batch,
    in_threads,
    loss_of,
    mlp,
    sgd,
    train,
    trainer,
)


class Subclass(optim.SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.grad.tanh_()
        return super().step(closure)


class Pair(optim.Optimizer):
    """Steps two optimizers, and keeps no state of its own."""

    def __init__(self, parameters):
        parameters = list(parameters)
        self.parts = [optim.Adam(parameters[:2], eps=ADAM_EPS), Coupled(parameters[2:])]
        super().__init__([part.param_groups[0] for part in self.parts], {})

    def step(self):
        for part in self.parts:
            part.step()


KINDS = {
    **{name: getattr(optim, name) for name in ("ASGD", "Adadelta", "Adafactor")},
    **{
        name: functools.partial(getattr(optim, name), eps=ADAM_EPS)
        for name in ("Adamax", "NAdam", "RAdam")
    },
    "RMSprop": functools.partial(optim.RMSprop, eps=ADAM_EPS, centered=True, momentum=0.5),
    "amsgrad": functools.partial(optim.AdamW, eps=ADAM_EPS, amsgrad=True),
    "dampening": functools.partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    "maximize": functools.partial(optim.Adam, eps=ADAM_EPS, maximize=True),
    "Transformers' Adafactor": functools.partial(Adafactor, eps=(1e-4, 1e-3)),
    "subclass": functools.partial(Subclass, lr=0.1, momentum=0.9),
    "coupled": Coupled,
    "pair": Pair,
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_gives_the_plain_weights_and_state(attach, kind):
    steps = [Step(), Step(clamp, [[clip_norm, mask_rows]]), Step()]
    check_against_plain(attach, steps, lambda model: [KINDS[kind](model.parameters())], ranks=2)


def muon_and_adamw(model):
    matrices, others = ([x for x in model.parameters() if x.dim() == n] for n in (2, 1))
    return [optim.Muon(matrices), optim.AdamW(others, eps=ADAM_EPS)]


@pytest.mark.parametrize("make", [muon_and_adamw, lambda model: [optim.Rprop(model.parameters())]])
def test_those_that_magnify_rounding_give_the_plain_result_on_one_rank(attach, make):
    reference = mlp()
    [(model, optimizers, job, _)] = attach_team(attach, reference, make)
    run(model, optimizers, [Step()] * 3)
    run(reference, make(reference), [Step()] * 3)
    assert_matches(job, reference)


def test_sparse_adam(attach):
    def make(model):
        return optim.SparseAdam(model.parameters())

    reference = nn.Embedding(5, 4, sparse=True)
    own = trainer(attach, reference, make)
    for model, optimizer in [(own.model, own.optimizer), (reference, make(reference))]:
        for rows in ([1, 3, 1], [0, 3]):
            model(torch.tensor(rows)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_matches(own.job, reference)


def test_lbfgs_evaluates_its_closure_on_the_weights_that_it_tries(attach):
    def make(model):
        return optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def loop(model, optimizer):
        def closure():
            optimizer.zero_grad()
            losses.append(loss_of(model, batch(0)))
            losses[-1].backward()
            return losses[-1]

        losses = []
        for _ in range(2):
            optimizer.step(closure)
        return [each.item() for each in losses]

    reference = mlp()
    own = trainer(attach, reference, make)
    assert_near(loop(own.model, own.optimizer), loop(reference, make(reference)))
    assert_near(own.job.state_dict(), reference.state_dict())


def test_a_16_bit_model_keeps_exact_masters_and_clips_as_the_shards_do(attach, job_name):
    reference, results = mlp(), []
    for make in (sgd, lambda model: sgd(model, dampening=0.5)):
        options = {"dtype": torch.bfloat16, "max_grad_norm": 0.01}
        own = trainer(attach, reference, make, name=f"{job_name}-{len(results)}", **options)
        train(own.model, own.optimizer, 3)
        results.append(own.job.state_dict(masters=True))
    assert_close(*results)


@pytest.mark.parametrize("kind", ["rmsprop", "coupled", "two kinds"])
def test_state_resumes_on_other_counts_of_shards_and_ranks(attach, tmp_path, kind):
    reference, make = net(), OPTIMIZERS[kind]
    for step, (shards, ranks) in enumerate([(1, 2), (3, 1), (2, 3)]):
        with paramd.LocalCluster(shards, data_dir=tmp_path) as cluster:
            team = attach_team(attach, reference, make, ranks, address=cluster.address, resume=True)
            in_threads(lambda x, n=step, of=ranks: take_step(x[0], x[1], Step(), n, x[3], of), team)
            weights, states = team[0][2].state_dict(), states_of(team[0][1])
            for _, _, job, _ in team:
                job.close()
    optimizers = make(reference)
    run(reference, optimizers, [Step()] * 3)
    assert_near((weights, states), (reference.state_dict(), states_of(optimizers)))


@pytest.mark.parametrize("kind", ["rmsprop", "coupled", "two kinds"])
@pytest.mark.parametrize("way", ["before attach", "load_state_dict", "restore", "checkpoint"])
def test_state_goes_in_and_out(attach, cluster, job_name, tmp_path, kind, way):
    reference, make = net(), OPTIMIZERS[kind]
    model = copy.deepcopy(reference)
    optimizers, plain = make(model), make(reference)
    job = None if way == "before attach" else attach(model, optimizers)
    run(model, optimizers, [Step()])
    if job is None:
        job = attach(model, optimizers)
    elif way == "load_state_dict":
        saved = copy.deepcopy([each.state_dict() for each in optimizers]), job.state_dict()
        run(model, optimizers, [Step()])
        job.load_state_dict(saved[1])
        for optimizer, state in zip(optimizers, saved[0], strict=True):
            optimizer.load_state_dict(state)
            vars(optimizer).update({"calls": 1} if kind == "coupled" else {})
    elif way == "restore":
        job.snapshot("one")
        run(model, optimizers, [Step()])
        job.restore("one")
    else:
        job._native.download("one", tmp_path / "one", None)
        model = net()
        optimizers = make(model)
        job = attach(model, optimizers, name=f"{job_name}-copy", weights=tmp_path / "one")
    take_step(model, optimizers, Step(), 1)
    run(reference, plain, [Step()] * 2)
    assert_near(job.state_dict(), reference.state_dict())
    assert_near(states_of(optimizers), states_of(plain))


def test_state_can_be_read_and_changed_between_steps(attach):
    def make(model):
        return optim.RMSprop(model.parameters(), eps=ADAM_EPS)

    reference = mlp()
    own = trainer(attach, reference, make)
    for model, optimizer in [(own.model, own.optimizer), (reference, make(reference))]:
        assert model[0].weight not in optimizer.state
        train(model, optimizer, 1)
        optimizer.state[model[0].weight]["square_avg"].add_(1)
        train(model, optimizer, 2)
    assert_matches(own.job, reference)


def test_a_step_that_raises_changes_nothing_and_can_be_computed_again(attach):
    class Fragile(Coupled):
        breaks = False

        def step(self):
            super().step()
            if self.breaks:
                raise ZeroDivisionError

    def make(model):
        return Fragile(model.parameters())

    reference = mlp()
    own = trainer(attach, reference, make)
    Fragile.breaks = True
    with pytest.raises(ZeroDivisionError):
        train(own.model, own.optimizer, 1)
    assert_equal(own.job.state_dict(), reference.state_dict())
    Fragile.breaks = False
    own.optimizer.zero_grad()
    train(own.model, own.optimizer, 2)
    train(reference, make(reference), 2)
    assert_matches(own.job, reference)


def test_state_that_needs_code_to_load_is_refused_at_its_first_step(attach):
    class Keeper(optim.SGD):
        def step(self):
            self.state[self.param_groups[0]["params"][0]]["helper"] = lambda: None

    own = trainer(attach, mlp(), lambda model: Keeper(model.parameters()))
    with pytest.raises(paramd.Error, match=r"'0\.weight'.*add_safe_globals"):
        train(own.model, own.optimizer, 1)


def test_each_optimizer_may_clear_and_schedule_before_the_next_steps(attach):
    def loop(model, optimizers):
        schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
        for step in range(3):
            loss_of(model, batch(step)).backward()
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()

    reference, make = mlp(), OPTIMIZERS["two kinds"]
    [(model, optimizers, job, _)] = attach_team(attach, reference, make)
    loop(model, optimizers)
    loop(reference, make(reference))
    assert job.step == 3
    assert_matches(job, reference)


def turns(model, optimizers, step, rank, ranks):
    """As in PyTorch's tutorial of a GAN, whose second backward pass reaches both halves."""
    hidden = model[:2](batch(step, rank, ranks)[:, :8])
    optimizers[1].zero_grad()
    model[2](hidden.detach()).square().mean().backward()
    optimizers[1].step()
    optimizers[0].zero_grad()
    model[2](hidden).mean().backward()
    optimizers[0].step()


def turns_on_the_whole_model(model, optimizers, step, rank, ranks):
    for optimizer in optimizers:
        model.zero_grad()
        loss_of(model, batch(step, rank, ranks)).backward()
        optimizer.step()


def a_write_between_the_steps(model, optimizers, step, rank, ranks):
    loss_of(model, batch(step, rank, ranks)).backward()
    optimizers[0].step()
    model[0].weight.data.clamp_(-0.2, 0.2)
    optimizers[1].step()
    model.zero_grad()


def one_steps_half_as_often(model, optimizers, step, rank, ranks):
    loss_of(model, batch(step, rank, ranks)).backward()
    for optimizer in optimizers[: 1 + step % 2]:
        optimizer.step()
        optimizer.zero_grad()


def halves(model):
    return [adamw(model[0]), adamw(model[2])]


@pytest.mark.parametrize(
    "habit", [turns, turns_on_the_whole_model, a_write_between_the_steps, one_steps_half_as_often]
)
def test_optimizers_that_step_apart_give_the_plain_result(attach, habit):
    def loop(model, optimizers, job=None, rank=0):
        for step in range(4):
            habit(model, optimizers, step, rank, 2 if job else 1)
            if job and habit is not one_steps_half_as_often:  # Rank 0 samples while rank 1 waits.
                assert rank == 1 or loss_of(model, batch(0)).isfinite()
                barrier.wait()

    reference, barrier = mlp(), threading.Barrier(2, timeout=DEADLINE)
    team = attach_team(attach, reference, halves, ranks=2)
    in_threads(lambda each: loop(*each), team)
    loop(reference, halves(reference))
    assert_matches(team[0][2], reference)


def test_scalers_of_optimizers_that_take_turns_back_off(attach):
    def loop(model, optimizers):
        scalers = [torch.amp.GradScaler("cpu", 2.0**20) for _ in optimizers]
        for step in range(6):
            for optimizer, scaler in zip(optimizers, scalers, strict=True):
                model.zero_grad()
                with torch.autocast("cpu", torch.float16):
                    loss = loss_of(model, batch(step))
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
        return [each.get_scale() for each in scalers]

    reference = mlp()
    [(model, optimizers, *_)] = attach_team(attach, reference, halves)
    scales = loop(model, optimizers)
    assert scales == loop(reference, halves(reference))
    assert max(scales) < 2.0**20


@pytest.mark.parametrize("take_turns", [False, True])
def test_each_optimizers_scheduler_resumes_in_its_place(attach, take_turns):
    def build(model):
        optimizers = halves(model)
        return optimizers, [optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]

    def loop(model, optimizers, schedulers, steps):
        for step in steps:
            for place, (optimizer, scheduler) in enumerate(
                zip(optimizers, schedulers, strict=True)
            ):
                if take_turns or place == 0:
                    model.zero_grad()
                    loss_of(model, batch(step)).backward()
                optimizer.step()
                scheduler.step()

    reference = mlp()
    for steps in (range(2), range(2, 4)):
        model = copy.deepcopy(reference)
        optimizers, schedulers = build(model)
        stateful = dict(zip("ab", schedulers, strict=True))
        with attach(model, optimizers, resume=True, stateful=stateful) as job:
            loop(model, optimizers, schedulers, steps)
            result = job.state_dict()
    loop(reference, *build(reference), range(4))
    assert_close(result, reference.state_dict())


def test_slots_need_an_optimizer_that_the_shards_run(attach):
    own = trainer(attach, mlp(), lambda model: optim.RMSprop(model.parameters()))
    with pytest.raises(paramd.Error, match="fixed ranks"):
        own.job.slots(2, 1)

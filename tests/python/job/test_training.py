"""Training through the shards equals one plain process on the same global batch."""

import copy
import logging
import math

import pytest
import torch
from torch import nn

import paramd
from support import (
    adamw,
    assert_close,
    assert_equal,
    assert_matches,
    batch,
    batch_norm_net,
    in_processes,
    in_threads,
    loss_of,
    mlp,
    sgd,
    train,
    train_together,
    trainer,
    trainers,
    wide_mlp,
)


def run_rank(address, name, rank, world_size, transport):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = wide_mlp()
    optimizer = sgd(model, lr=0.05, momentum=0.9)
    with paramd.attach(
        model,
        optimizer,
        name=name,
        address=address,
        rank=rank,
        world_size=world_size,
        transport=transport,
        cache_bytes=2 << 20,
    ) as job:
        train(model, optimizer, 3, rank, world_size)
        assert {route.transport for route in job.routes} == {transport}


@pytest.mark.parametrize("transport", ["grpc", "shm"])
@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("shards", [1, 2, 3])
def test_trainer_processes_equal_one_plain_process(
    cluster_of, attach, job_name, shards, world_size, transport
):
    address = cluster_of(shards).address
    ranks = range(world_size)
    in_processes(run_rank, [(address, job_name, rank, world_size, transport) for rank in ranks])

    reference = wide_mlp()
    train(reference, sgd(reference, lr=0.05, momentum=0.9), 3)
    job = attach(wide_mlp(), address=address, resume=True)
    assert job.step == 3
    assert len(job.routes) == shards
    assert_matches(job, reference)


@pytest.mark.parametrize("transport", ["grpc", "shm"])
def test_accumulation_sums_over_backward_passes(attach, transport):
    reference = wide_mlp()
    team = trainers(attach, reference, transport=transport, cache_bytes=0)

    def run(each):
        for step in range(2):
            for row in batch(step, each.rank, 2).split(1):
                (loss_of(each.model, row) / 3).backward()
            each.optimizer.step()
            each.model.zero_grad()

    in_threads(run, team)
    train(reference, sgd(reference), 2)
    assert_matches(team[0].job, reference)


def test_uneven_item_counts_equal_one_batch(attach):
    reference = mlp()
    rows = torch.randn(24, 12)
    micro_batches = rows.split([1, 7, 3, 13])
    team = trainers(attach, reference)

    def run(each):
        for part in micro_batches[2 * each.rank : 2 * each.rank + 2]:
            (loss_of(each.model, part) * len(part)).backward()
            each.job.add_items(torch.tensor(len(part)))
        each.optimizer.step()

    in_threads(run, team)
    loss_of(reference, rows).backward()
    sgd(reference).step()
    assert team[1].job.last.items == 24
    assert_matches(team[0].job, reference)


@pytest.mark.parametrize("rows_per_pass", [1, 4, 8])
def test_gradient_norm_does_not_depend_on_accumulation(attach, rows_per_pass):
    reference = mlp()
    rows = torch.randn(8, 12)
    model, optimizer, job, _ = trainer(attach, reference)
    for part in rows.split(rows_per_pass):
        (loss_of(model, part) * len(part)).backward()
        job.add_items(len(part))
    optimizer.step()

    loss_of(reference, rows).backward()
    norm = nn.utils.clip_grad_norm_(reference.parameters(), math.inf)
    assert job.last.grad_norm == pytest.approx(norm.item(), rel=1e-5)


def test_rank_without_items_adds_nothing(attach):
    reference = mlp()
    team = trainers(attach, reference)

    def run(each):
        if each.rank == 0:
            (loss_of(each.model, batch(0)) * 6).backward()
        each.job.add_items(6 if each.rank == 0 else 0)
        each.optimizer.step()

    in_threads(run, team)
    train(reference, sgd(reference), 1)
    assert_matches(team[0].job, reference)


def test_step_in_which_every_label_is_ignored_changes_nothing(attach):
    reference = mlp()
    model, optimizer, job, _ = trainer(attach, reference)
    labels = torch.full((6,), -100)
    nn.functional.cross_entropy(model(batch(0)[:, :8]), labels, reduction="sum").backward()
    job.add_items(0)
    optimizer.step()
    assert job.step == 1
    assert_matches(job, reference)


def test_bad_item_counts_are_refused(attach):
    job = trainer(attach, mlp()).job
    with pytest.raises(ValueError, match="negative"):
        job.add_items(-1)
    with pytest.raises(TypeError):
        job.add_items(1.5)


def test_clipping_uses_the_norm_over_all_shards(attach):
    model = nn.ParameterDict({"w": torch.zeros(1 << 20)})
    optimizer = sgd(model, lr=1)
    job = attach(model, optimizer, max_grad_norm=1)
    (3 * model["w"][0] + 4 * model["w"][-1]).backward()
    optimizer.step()
    assert job.last.grad_norm == pytest.approx(5)
    assert_close(job.state_dict()["w"][[0, -1]], torch.tensor([-0.6, -0.8]))


def test_clipped_training_equals_clip_grad_norm(attach):
    reference = mlp()
    team = trainers(attach, reference, max_grad_norm=0.1)
    train_together(team, 3)
    train(reference, sgd(reference), 3, clip=0.1)
    assert_matches(team[0].job, reference)


def test_expert_that_gets_no_token_is_left_alone(attach):
    reference = nn.ModuleList(nn.Linear(8, 4) for _ in range(4))
    unused = copy.deepcopy(reference[3].state_dict())
    team = trainers(attach, reference, lambda model: adamw(model, weight_decay=0.1))

    def routed_loss(experts, step, rank):
        rows = batch(step, rank, 2)
        return loss_of(experts[rank], rows[:1]) + loss_of(experts[rank + 1], rows[1:])

    def run(each):
        for step in range(3):
            routed_loss(each.model, step, each.rank).backward()
            each.optimizer.step()
            each.optimizer.zero_grad()

    in_threads(run, team)
    optimizer = adamw(reference, weight_decay=0.1)
    for step in range(3):
        ((routed_loss(reference, step, 0) + routed_loss(reference, step, 1)) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_matches(team[0].job, reference)
    assert_equal(copy.deepcopy(team[1].model[3].state_dict()), unused)
    assert_close(team[0].optimizer.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("transport", ["grpc", "shm"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_trains_float32_masters(attach, dtype, transport):
    masters = mlp()
    model, optimizer, job, _ = trainer(
        attach, masters, lambda model: sgd(model, lr=1e-3), dtype=dtype, transport=transport
    )
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert_equal(job.state_dict(masters=True), masters.state_dict())
    train(model, optimizer, 4)

    for step in range(4):
        rounded = copy.deepcopy(masters).to(dtype)
        loss_of(rounded, batch(step)).backward()
        for master, weight in zip(masters.parameters(), rounded.parameters(), strict=True):
            master.data.sub_(weight.grad.float(), alpha=1e-3)
    exact = job.state_dict(masters=True)
    assert_close(exact, masters.state_dict())
    assert_equal(job.state_dict(), {key: value.to(dtype) for key, value in exact.items()})


def test_batch_norm_statistics_keep_their_dtype_and_are_rank_zeros(attach):
    team = trainers(attach, batch_norm_net(), dtype=torch.bfloat16)
    train_together(team, 3)
    first, second = (each.model[1] for each in team)
    assert not torch.equal(first.running_mean, second.running_mean)
    expected = team[0].model.eval()(batch(9)[:, :8].bfloat16())
    for each in team:
        each.job.close()

    model = trainer(attach, batch_norm_net(), dtype=torch.bfloat16, resume=True).model
    assert model[1].running_var.dtype == torch.float32
    assert_equal(model[1].num_batches_tracked, torch.tensor(3))
    assert_equal(model[1].running_mean, first.running_mean)
    assert_equal(model.eval()(batch(9)[:, :8].bfloat16()), expected)


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_one_bad_gradient_element_skips_the_step_everywhere(attach, poison, max_grad_norm):
    team = trainers(attach, wide_mlp(), adamw, dtype=torch.bfloat16, max_grad_norm=max_grad_norm)
    _, optimizer, job, _ = team[0]
    train_together(team, 1)
    before = job.state_dict(masters=True), optimizer.state_dict()["state"]

    def spoil(gradient):
        gradient = gradient.clone()
        gradient[-1, -1] = poison
        return gradient

    with team[1].model[2].weight.register_hook(spoil):
        train_together(team, range(1, 2))
    assert [(each.job.step, each.job.last.skipped) for each in team] == [(2, True)] * 2
    assert_equal((job.state_dict(masters=True), optimizer.state_dict()["state"]), before)

    train_together(team, range(2, 3))
    assert not job.last.skipped
    assert all(value.isfinite().all() for value in job.state_dict().values())
    assert optimizer.state_dict()["state"][0]["step"] == 2


def test_skips_are_logged_and_a_long_run_of_them_is_an_error(attach, caplog):
    model, optimizer, job, _ = trainer(attach, mlp(), max_consecutive_skips=6)

    def bad_step():
        optimizer.zero_grad()
        (loss_of(model, batch(0)) * math.nan).backward()
        optimizer.step()

    bad_step()
    optimizer.zero_grad()
    train(model, optimizer, 1)
    with caplog.at_level(logging.WARNING, "paramd"):
        caplog.clear()
        for _ in range(5):
            bad_step()
            assert job.last.skipped
    assert sum("skipped step" in message for message in caplog.messages) == 5
    with pytest.raises(paramd.Error, match=r"6 steps in a row.*max_consecutive_skips"):
        bad_step()


def scaled_step(model, optimizer, scaler, step, unscale=False, factor=1):
    scaler.scale(loss_of(model, batch(step)) * factor).backward()
    if unscale:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


@pytest.mark.parametrize("unscale", [False, True])
def test_grad_scaler_equals_plain(attach, unscale):
    reference = mlp()
    model, optimizer, job, _ = trainer(attach, reference)
    scales = []
    for net, net_optimizer in ((model, optimizer), (reference, sgd(reference))):
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for step in range(6):
            scaled_step(net, net_optimizer, scaler, step, unscale, math.inf if step == 1 else 1)
        scales.append(scaler.get_scale())
    assert scales[0] == scales[1]
    assert_matches(job, reference)


def test_float16_recovers_from_overflow_and_keeps_its_scale_on_resume(attach):
    def start():
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17)
        model = nn.ParameterDict({"w": torch.ones(1)})
        options = {"dtype": torch.float16, "stateful": {"scaler": scaler}, "resume": True}
        return *trainer(attach, model, **options)[:3], scaler

    def step(model, optimizer, job, scaler):
        scaler.scale(model["w"].float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return job.last.skipped

    first = start()
    assert [step(*first), step(*first)] == [True, True]
    first[2].close()
    second = start()
    assert second[3].get_scale() == 2.0**15
    assert not step(*second)
    assert second[2].state_dict(masters=True)["w"].item() == pytest.approx(0.9)


def test_float16_that_always_overflows_stops(attach):
    model, optimizer, _, _ = trainer(attach, mlp(), dtype=torch.float16)
    scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(paramd.Error, match="50 steps in a row"):
        for step in range(51):
            scaled_step(model, optimizer, scaler, step, factor=math.inf)


def test_two_models_with_the_same_names_train_apart(attach, job_name):
    references = [mlp(), mlp()]
    first = trainer(attach, references[0])
    second = trainer(attach, references[1], adamw, name=f"{job_name}-second")
    train(first.model, first.optimizer, 2)
    train(second.model, second.optimizer, 3)
    train(references[0], sgd(references[0]), 2)
    train(references[1], adamw(references[1]), 3)
    assert_matches(first.job, references[0])
    assert_matches(second.job, references[1])


@pytest.mark.parametrize("made_by", ["loading", "deepcopy"])
def test_frozen_reference_model_never_moves(attach, job_name, made_by):
    policy, optimizer, job, _ = trainer(attach, mlp())
    if made_by == "deepcopy":
        frozen = copy.deepcopy(policy)
    else:
        frozen = mlp()
        frozen.load_state_dict(policy.state_dict())
    attach(frozen, name=f"{job_name}-reference")
    before = loss_of(frozen, batch(0))
    assert_equal(loss_of(policy, batch(0)), before)
    train(policy, optimizer, 2)
    assert job.step == 2
    assert loss_of(policy, batch(0)) != before
    assert_equal(loss_of(frozen, batch(0)), before)

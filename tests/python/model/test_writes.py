"""A parameter can be changed in place, and the change commits with the next step."""

import copy
import threading

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import paramd
from habits import ON_WEIGHTS, Step, check_against_plain, clamp, evaluate_other_weights
from support import (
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
    train_together,
    trainer,
    trainers,
)


def halve(model):
    model[0].weight.data.mul_(0.5)


def committed(attach, model=None):
    """What another process finds in the job."""
    with attach(mlp() if model is None else model, resume=True) as reader:
        return reader.state_dict()


@pytest.mark.parametrize("name", ON_WEIGHTS)
def test_each_habit_gives_the_plain_result_and_counts_once(attach, name):
    habit = ON_WEIGHTS[name]
    check_against_plain(attach, [Step(habit), Step(passes=[[habit]]), Step()], ranks=2)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.t()[2].fill_(3),
        lambda weight: weight.__setitem__(weight < 0, 0),
        lambda weight: weight.view(torch.int32).bitwise_and_(-256),
        lambda weight: weight.copy_(weight.flip(0)),
        lambda weight: torch.add(weight, 1, out=weight),
        lambda weight: torch._foreach_lerp_([weight], [torch.ones(16, 8)], 0.5),
        lambda weight: weight.apply_(abs),
        lambda weight: nn.functional.embedding(torch.tensor([1, 2]), weight, max_norm=0.1),
        lambda weight: setattr(weight, "data", torch.ones(8, 16).t()),
    ],
)
def test_every_kind_of_write_is_seen_at_once_and_by_others_after_the_step(attach, write):
    reference = mlp()
    start = copy.deepcopy(reference.state_dict())
    own = trainer(attach, reference)
    for model in (own.model, reference):
        write(model[0].weight.data if write.__code__.co_names[0] != "setattr" else model[0].weight)
    assert_equal(own.model[0].weight.detach().clone(), reference[0].weight.detach())
    assert_equal(own.job.state_dict(), reference.state_dict())
    assert_equal(committed(attach), start)
    train(own.model, own.optimizer, 1)
    train(reference, sgd(reference), 1)
    assert_close(committed(attach), reference.state_dict())


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.half(),
        lambda model: model[0].weight.data.t_(),
        lambda model: model[0].weight.data.resize_(3),
        lambda model: setattr(model[0].weight, "data", torch.zeros(3)),
    ],
)
def test_a_change_of_shape_or_dtype_is_refused(attach, change):
    reference = mlp()
    own = trainer(attach, reference)
    with pytest.raises(paramd.Error, match=r"shape, dtype.*'0\.weight'.*before paramd\.attach"):
        change(own.model)
    assert_equal(own.job.state_dict(), reference.state_dict())


def test_elements_that_a_write_leaves_alone_keep_their_exact_masters(attach):
    own = trainer(attach, mlp(), dtype=torch.bfloat16)
    expected = own.job.state_dict(masters=True)
    evaluate_other_weights(own.model)
    own.model[2].weight.data.clamp_(-9, 9)
    own.optimizer.step()
    assert own.job.traffic["scattered_bytes"] == 0
    own.model[0].weight.data[3] = expected["0.weight"][3] = 0.5
    own.optimizer.step()
    assert_equal(own.job.state_dict(masters=True), expected)


def test_ranks_may_write_different_elements_and_one_may_write_alone(attach):
    reference = mlp()
    team = trainers(attach, reference)
    for rank, model in [(0, team[0].model), (1, team[1].model), (0, reference), (1, reference)]:
        model[0].weight.data[rank] = rank + 1
    for model in (team[1].model, reference):
        model[2].bias.data.zero_()
    in_threads(lambda each: each.optimizer.step(), team)
    assert_equal(team[0].job.state_dict(), reference.state_dict())


def test_ranks_that_write_different_values_get_an_error_and_change_nothing(attach):
    reference = mlp()
    team = trainers(attach, reference)

    def run(each):
        each.model[2].weight.data.fill_(each.rank)
        with pytest.raises(paramd.Error) as raised:
            train(each.model, each.optimizer, 1, each.rank, 2)
        return str(raised.value)

    assert any("different values into '2.weight'" in x for x in in_threads(run, team))
    assert_equal(committed(attach), reference.state_dict())


def test_a_write_commits_with_a_skipped_step(attach):
    reference = mlp()
    own = trainer(attach, reference)
    halve(own.model)
    (loss_of(own.model, batch(0)) * torch.inf).backward()
    own.optimizer.step()
    halve(reference)
    assert own.job.last.skipped
    assert_equal(committed(attach), reference.state_dict())


class Shrinking(nn.Sequential):
    def forward(self, rows):
        halve(self)
        return super().forward(rows)


def test_an_abort_undoes_the_writes_of_its_pass_but_not_earlier_ones(attach):
    reference = Shrinking(*mlp())
    own = trainer(attach, reference)
    clamp(own.model)
    loss_of(own.model, batch(0)).backward()
    own.job.load_state_dict({"2.bias": torch.zeros(4)}, strict=False)
    with pytest.raises(paramd.StepAborted):
        own.optimizer.step()
    train(own.model, own.optimizer, 2)
    clamp(reference)
    reference[2].bias.data.zero_()
    train(reference, sgd(reference), 2)
    assert_matches(own.job, reference)


def test_a_slots_writes_commit_with_its_step(attach):
    reference = Shrinking(*mlp())
    own = trainer(attach, reference)
    for slot in own.job.slots(2, 2):
        loss_of(own.model, batch(slot.step, slot.index, 2)).backward()
    train(reference, sgd(reference), 2)
    assert_matches(own.job, reference)


@pytest.mark.parametrize("save", [lambda job: job.snapshot("s"), paramd.Job.close])
def test_a_snapshot_or_close_commits_what_is_pending(attach, save):
    reference = mlp()
    own = trainer(attach, reference)
    halve(own.model)
    halve(reference)
    save(own.job)
    assert_equal(committed(attach), reference.state_dict())


@pytest.mark.parametrize("save", ["export", "snapshot"])
def test_saving_an_average_on_one_rank_leaves_the_masters_and_the_others_alone(
    attach, job_name, tmp_path, save
):
    def run(team, saves):
        def loop(each):
            train(each.model, each.optimizer, 1, each.rank, 2)
            if each.rank == 0 and saves:
                kept = each.model[0].weight.detach().clone()
                halve(each.model)
                averages.append(each.job.state_dict())
                each.job.export(tmp_path) if save == "export" else each.job.snapshot("average")
                each.model[0].weight.data.copy_(kept)
            barrier.wait()
            train(each.model, each.optimizer, range(1, 2), each.rank, 2)

        in_threads(loop, team)
        return team[0].job.state_dict(masters=True)

    reference, barrier, averages = mlp(), threading.Barrier(2, timeout=DEADLINE), []
    team = trainers(attach, reference, dtype=torch.bfloat16)
    unsaved = trainers(attach, reference, dtype=torch.bfloat16, name=f"{job_name}-unsaved")
    assert_equal(run(team, saves=True), run(unsaved, saves=False))
    if save == "snapshot":
        team[0].job.restore("average")
        team[0].job.export(tmp_path)
    assert_equal(load_file(tmp_path / "model.safetensors"), averages[0])


def test_a_loop_that_fails_commits_nothing_as_it_closes(attach):
    reference = mlp()
    own = trainer(attach, reference)
    with pytest.raises(ZeroDivisionError), own.job:
        halve(own.model)
        raise ZeroDivisionError
    assert_equal(committed(attach), reference.state_dict())


@pytest.mark.parametrize("other_rank", ["is slow", "is ahead", "writes afterwards", "saves too"])
def test_one_ranks_snapshot_neither_doubles_anothers_write_nor_aborts_it(attach, other_rank):
    reference = mlp()
    team = trainers(attach, reference, adamw)
    train_together(team, 1)
    saving, saved = threading.Event(), threading.Event()

    def run(each):
        if each.rank == 1 and other_rank == "is slow":
            assert saving.wait(DEADLINE)
        if each.rank == 1 and other_rank == "writes afterwards":
            assert saved.wait(DEADLINE)
        halve(each.model)
        if each.rank == 0:
            threading.Timer(0.2, saving.set).start()
            each.job.snapshot("halved")
            saved.set()
        elif other_rank == "saves too":
            assert saved.wait(DEADLINE)
            each.job.snapshot("halved")
        train(each.model, each.optimizer, range(1, 2), each.rank, 2)

    in_threads(run, team)
    optimizer = adamw(reference)
    train(reference, optimizer, 1)
    halve(reference)
    halved = copy.deepcopy(reference.state_dict())
    train(reference, optimizer, range(1, 2))
    assert_matches(team[0].job, reference)
    team[0].job.restore("halved")
    assert_close(team[0].job.state_dict(), halved)


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_a_changed_frozen_weight_reaches_readers_and_snapshots(attach, transport):
    reference = mlp()
    reference[0].requires_grad_(False)
    own, reader = trainer(attach, reference, transport=transport), mlp()
    attach(reader, resume=True, transport=transport)
    for model, optimizer in [(own.model, own.optimizer), (reference, sgd(reference))]:
        loss_of(reader, batch(0))
        halve(model)
        train(model, optimizer, 2)
    own.job.snapshot("halved")
    assert_close(loss_of(reader, batch(0)), loss_of(reference, batch(0)))
    halve(own.model)
    own.job.restore("halved")
    assert_matches(own.job, reference)


def test_a_readers_writes_stay_its_own_and_hide_nothing_once_written_back(attach):
    reference = mlp()
    own, reader = trainer(attach, reference), mlp()
    job = attach(reader, resume=True)
    halve(reader)
    with pytest.raises(paramd.Error, match=r"changes to parameter '0\.weight'"):
        job.snapshot("s")
    reader[0].weight.data.mul_(2)
    train(own.model, own.optimizer, 1)
    train(reference, sgd(reference), 1)
    assert_close(loss_of(reader, batch(0)), loss_of(reference, batch(0)))


def test_a_write_that_does_not_fit_is_refused_and_harms_nothing(attach):
    reference = nn.Linear(1024, 1024)
    with paramd.LocalCluster(1, daemon_args=["--memory-limit=10MiB"]) as cluster:
        own = trainer(attach, reference, address=cluster.address)
        kept = own.model.weight.detach().clone()
        own.model.weight.data.zero_()
        with pytest.raises(paramd.Error, match=r"no room for 4.* MiB.*--memory-limit"):
            own.optimizer.step()
        own.model.weight.data = kept
        own.optimizer.step()
        assert_equal(own.job.state_dict(), reference.state_dict())
        own.job.close()


@pytest.mark.parametrize("is_frozen_in_job", [False, True])
def test_an_optimizer_that_is_not_attached_cannot_step_attached_weights(attach, is_frozen_in_job):
    model = mlp()
    attach(model, sgd(model[2] if is_frozen_in_job else model))
    with pytest.raises(paramd.Error, match=r"'0\.weight' is attached, but its optimizer is not"):
        train(model, sgd(model[0]), 1)

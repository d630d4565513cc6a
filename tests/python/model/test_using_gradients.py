"""Between backward and the step, .grad is the averaged gradient, to read or to change."""

import copy
import math
import threading
import time

import pytest
import torch
from torch import nn

import paramd
from habits import (
    NEED_NO_TRAFFIC,
    ON_GRADIENTS,
    Step,
    assert_near,
    check_against_plain,
    clip_norm,
    clip_value,
    log_norms,
    mask_rows,
    read_values,
)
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
    trainer,
    trainers,
)


def backward(each, step=0, ranks=1):
    loss_of(each.model, batch(step, each.rank, ranks)).backward()


@pytest.mark.parametrize("name", ON_GRADIENTS)
def test_each_habit_gives_the_plain_result(attach, name):
    check_against_plain(attach, [Step(passes=[[ON_GRADIENTS[name], log_norms]])] * 2, ranks=2)


def test_norms_and_clipping_move_no_tensor(attach, job_name):
    idle = check_against_plain(attach, [Step()], name=f"{job_name}-idle")
    busy = check_against_plain(attach, [Step(passes=[NEED_NO_TRAFFIC.values()])])
    assert busy.traffic["scattered_bytes"] == idle.traffic["scattered_bytes"]
    assert busy.traffic["gathered_bytes"] <= idle.traffic["gathered_bytes"]


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_backward_adds_to_what_the_loop_has_made_of_the_gradient(attach, transport):
    step = Step(passes=[[clip_norm, mask_rows], [clip_value], [read_values], []])
    check_against_plain(attach, [step] * 2, ranks=3, transport=transport)


def test_the_reported_norm_is_from_before_the_loops_clipping(attach):
    own = trainer(attach, mlp())
    backward(own)
    norm = clip_norm(own.model)
    own.optimizer.step()
    assert own.job.last.grad_norm == pytest.approx(float(norm), rel=1e-6)


def test_the_average_is_over_all_ranks_items(attach):
    reference = mlp()
    team = trainers(attach, reference)

    def run(each):
        rows = batch(0).split([1, 5])[each.rank]
        (loss_of(each.model, rows) * len(rows)).backward()
        each.job.add_items(len(rows))
        norm = clip_norm(each.model)
        mask_rows(each.model)
        each.optimizer.step()
        return norm

    norms = in_threads(run, team)
    loss_of(reference, batch(0)).backward()
    assert_near(norms, [clip_norm(reference)] * 2)
    mask_rows(reference)
    sgd(reference).step()
    assert_matches(team[0].job, reference)


def test_a_rank_sees_the_gradient_of_a_parameter_that_only_another_used(attach):
    reference = nn.ModuleList([mlp(), mlp(), mlp()])
    team = trainers(attach, reference, adamw)

    def run(each):
        loss_of(each.model[each.rank], batch(0)).backward()
        norm = clip_norm(each.model)
        assert each.model[2][0].weight.grad is None
        each.optimizer.step()
        return norm

    norms = in_threads(run, team)
    ((loss_of(reference[0], batch(0)) + loss_of(reference[1], batch(0))) / 2).backward()
    assert_near(norms, [clip_norm(reference)] * 2)
    adamw(reference).step()
    assert_matches(team[0].job, reference)


@pytest.mark.parametrize("others_wait_for_it", [False, True])
def test_one_rank_alone_may_read(attach, others_wait_for_it):
    reference = mlp()
    team = trainers(attach, reference)
    collective = threading.Barrier(2 if others_wait_for_it else 1, timeout=DEADLINE)

    def run(each):
        seen = []
        for step in range(3):
            backward(each, step, 2)
            seen += log_norms(each.model) if each.rank == 0 else []
            collective.wait()
            each.optimizer.step()
            each.optimizer.zero_grad()
        return seen

    seen, expected, optimizer = in_threads(run, team)[0], [], sgd(reference)
    for step in range(3):
        loss_of(reference, batch(step)).backward()
        expected += log_norms(reference)
        optimizer.step()
        optimizer.zero_grad()
    assert_near(seen, expected)
    assert_matches(team[0].job, reference)


def read_in_mid_accumulation(each):
    log_norms(each.model)
    backward(each, 1, 2)


@pytest.mark.parametrize(
    ("deed", "message"),
    [
        (read_in_mid_accumulation, "One rank alone may only read .grad, after"),
        (lambda each: clip_norm(each.model), r"not done the same to the gradient of '0\.weight'"),
    ],
)
def test_what_one_rank_cannot_do_alone_is_an_error_on_all(attach, deed, message):
    team = trainers(attach, mlp())

    def run(each):
        with pytest.raises(paramd.Error, match=message):
            backward(each, 0, 2)
            deed(each) if each.rank == 0 else backward(each, 1, 2)
            each.optimizer.step()

    in_threads(run, team)
    assert team[0].job.step == 0


def test_a_loop_can_skip_a_batch_by_its_norm(attach):
    reference = mlp()
    team = trainers(attach, reference)

    def run(each):
        (loss_of(each.model, batch(7)) * (math.inf if each.rank else 1)).backward()
        assert not clip_norm(each.model).isfinite()
        each.optimizer.zero_grad()
        train(each.model, each.optimizer, 1, each.rank, 2)

    in_threads(run, team)
    train(reference, sgd(reference), 1)
    assert_matches(team[0].job, reference)


@pytest.mark.parametrize("make_optimizer", [sgd, lambda model: sgd(model, maximize=True)])
@pytest.mark.parametrize("habit", [clip_norm, clip_value, mask_rows])
def test_a_scaler_unscales_and_skips_as_it_does_plainly(attach, habit, make_optimizer):
    def loop(model, optimizer):
        scaler, seen = torch.amp.GradScaler("cpu"), []
        for step, factor in enumerate([1, 1e38, 1]):
            scaler.scale(loss_of(model, batch(step)) * factor).backward()
            scaler.unscale_(optimizer)
            habit(model)
            seen += log_norms(model) if factor == 1 else []
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return seen, scaler.get_scale()

    reference = mlp()
    own = trainer(attach, reference, make_optimizer)
    assert_near(loop(own.model, own.optimizer), loop(reference, make_optimizer(reference)))
    assert_matches(own.job, reference)


@pytest.mark.parametrize("habit", ["skips by the norm", "hides the overflow"])
def test_a_scaler_learns_of_an_overflow_as_it_unscales(attach, habit):
    def loop(model, optimizer):
        scaler = torch.amp.GradScaler("cpu")
        for step, factor in enumerate([1, 1e38, 1]):
            scaler.scale(loss_of(model, batch(step)) * factor).backward()
            scaler.unscale_(optimizer)
            for parameter in model.parameters() if habit == "hides the overflow" else ():
                parameter.grad.nan_to_num_(0, 0, 0)
            if clip_norm(model).isfinite():
                scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return scaler.get_scale()

    reference = mlp()
    own = trainer(attach, reference)
    assert loop(own.model, own.optimizer) == loop(reference, sgd(reference)) == 2.0**15
    assert_matches(own.job, reference)


def test_clipping_waits_for_a_rank_that_pauses_before_one_more_micro_batch(attach):
    team = trainers(attach, mlp())

    def run(each):
        backward(each, 0, 2)
        if each.rank == 1:
            time.sleep(2.5)  # Past the time after which its client would answer a mere reader.
            backward(each, 1, 2)
        clip_norm(each.model)
        each.optimizer.step()

    in_threads(run, team)
    assert team[0].job.step == 1


def test_rescaling_by_assignment_leaves_a_parameter_that_no_rank_used_alone(attach):
    reference = nn.ModuleList([mlp(), mlp()])
    team = trainers(attach, reference, adamw)

    def run(each):
        loss_of(each.model[1], batch(0)).backward()
        for parameter in each.model.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad / 2
        each.optimizer.step()

    in_threads(run, team)
    assert_equal(team[0].job.state_dict()["0.0.weight"], reference[0][0].weight.detach())


def test_a_gradient_can_be_copied_and_printed(attach):
    reference = mlp()
    own = trainer(attach, reference, dtype=torch.bfloat16)
    backward(own)
    loss_of(reference.bfloat16(), batch(0)).backward()
    gradient, expected = own.model[2].bias.grad, reference[2].bias.grad
    assert_equal(copy.deepcopy(gradient), expected)
    assert repr(gradient) == repr(expected)


def test_a_gradient_is_gone_after_its_step_but_a_clone_is_not(attach):
    own = trainer(attach, mlp())
    backward(own)
    held = own.model[0].weight.grad
    clone, values = held.clone(), held.tolist()
    own.optimizer.step()
    with pytest.raises(paramd.Error, match=r"'0\.weight' has gone with its step"):
        held.norm()
    own.optimizer.zero_grad()
    backward(own, 1)
    with pytest.raises(paramd.Error, match=r"'0\.weight\.grad' was in an earlier step"):
        held.norm()
    assert_close(clone, torch.tensor(values))


def test_a_slot_has_no_whole_gradient(attach):
    own = trainer(attach, mlp())
    with pytest.raises(paramd.Error, match=r"'0\.weight' is not whole.*max_grad_norm="):
        for _ in own.job.slots(2, 1):
            backward(own)
            clip_norm(own.model)

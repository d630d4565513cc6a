"""Elastic training. Whoever runs the slots, the result is plain PyTorch's with accumulation."""

import collections
import concurrent.futures
import copy
import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from torch import nn

import paramd
from support import (
    DEADLINE,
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
    wait_until,
    wide_mlp,
)

PER_STEP = 3


def backward(model, slot):
    loss_of(model, batch(slot.step, slot.index, slot.per_step)).backward()


def join(attach, reference, make_optimizer=sgd, **options):
    model = copy.deepcopy(reference)
    return model, attach(model, make_optimizer(model), resume=True, **options)


def run_slots(model, job, until_step, per_step=PER_STEP):
    taken = []
    for slot in job.slots(per_step, until_step):
        backward(model, slot)
        taken.append((slot.step, slot.index))
    return taken


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_one_trainer_takes_every_slot(attach, transport):
    reference = wide_mlp()
    model, job = join(attach, reference, adamw, transport=transport, max_grad_norm=0.5)
    assert run_slots(model, job, 4) == [(step, index) for step in range(4) for index in range(3)]
    train(reference, adamw(reference), 4, clip=0.5)
    assert job.step == 4
    assert_matches(job, reference)
    assert run_slots(model, job, 4) == run_slots(model, job, 2) == []


def test_a_fast_trainer_takes_the_slots_that_a_slow_one_cannot(attach):
    reference = mlp()
    slow, fast = join(attach, reference), join(attach, reference)
    done_by_fast = collections.Counter()
    slow_has_begun = threading.Event()

    def run(member):
        model, job = member
        if member is fast:
            slow_has_begun.wait(DEADLINE)
        for slot in job.slots(6, 4):
            backward(model, slot)
            if member is fast:
                done_by_fast[slot.step] += 1
            else:
                slow_has_begun.set()
                wait_until(lambda step=slot.step: done_by_fast[step] == 5)

    in_threads(run, [slow, fast])
    train(reference, sgd(reference), 4)
    assert done_by_fast == dict.fromkeys(range(4), 5)
    assert_matches(slow[1], reference)


def test_slots_weigh_by_their_items(attach):
    reference = mlp()
    model, job = join(attach, reference)
    for slot in job.slots(3, 3):
        rows = batch(slot.step).split([1, 3, 2])[slot.index]
        (loss_of(model, rows) * len(rows)).backward()
        job.add_items(len(rows))
    train(reference, sgd(reference), 3)
    assert job.last.items == 6
    assert_matches(job, reference)


@pytest.mark.parametrize("how", ["break", "break-after-backward", "raise", "close"])
@pytest.mark.parametrize("has_company", [False, True])
def test_a_trainer_may_leave_anywhere(attach, how, has_company):
    reference = mlp()
    (model, job), stayer = join(attach, reference), join(attach, reference)

    def leave(pool):
        for slot in job.slots(PER_STEP, 5):
            if (slot.step, slot.index) != (2, 1):
                backward(model, slot)
                continue
            if has_company:
                pool.submit(run_slots, *stayer, 5)
            if how != "break":
                (100 * loss_of(model, batch(99))).backward()
            if how == "close":
                job.close()
            if how == "raise":
                raise KeyError
            break

    with concurrent.futures.ThreadPoolExecutor() as pool:
        if how == "raise":
            with pytest.raises(KeyError):
                leave(pool)
        else:
            leave(pool)
    assert stayer[1].step == (5 if has_company else 2)
    run_slots(*stayer, 5)
    train(reference, sgd(reference), 5)
    assert_matches(stayer[1], reference)


def test_a_hung_trainer_loses_its_slot_and_its_late_gradients_count_for_nothing(attach, ctl):
    reference = mlp()
    hung, other = (join(attach, reference, slot_timeout=2, name="hung") for _ in range(2))
    slots = hung[1].slots(PER_STEP, 4)
    backward(hung[0], next(slots))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        finished = pool.submit(run_slots, *other, 2)
        wait_until(lambda: "for slot 0 (" in ctl.job("hung")["detail"])
        finished.result(DEADLINE)

    (100 * loss_of(hung[0], batch(99))).backward()
    for slot in slots:
        backward(hung[0], slot)
    train(reference, sgd(reference), 4)
    assert_matches(hung[1], reference)


def test_a_long_pause_outside_a_slot_is_safe(attach, caplog):
    model, job = join(attach, mlp(), slot_timeout=1)
    run_slots(model, job, 1)
    time.sleep(2)
    assert run_slots(model, job, 2) == [(1, 0), (1, 1), (1, 2)]
    assert "rejoining" not in caplog.text


def test_randomness_follows_the_slot_and_not_the_trainer(attach):
    reference = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.5), nn.Linear(16, 4))

    def run(name, ends, seed=0):
        draws = []
        for until_step in ends:
            torch.manual_seed(until_step)
            model, job = join(attach, reference, name=name)
            for slot in job.slots(2, until_step, seed=seed):
                backward(model, slot)
                draws.append((random.random(), np.random.rand(), torch.rand(1).item()))
        return draws, job.state_dict()

    draws, weights = run("one-trainer", [4])
    assert len({draw for slot in draws for draw in slot}) == 4 * 2 * 3
    assert_equal(run("three-trainers", [1, 3, 4]), (draws, weights))
    assert not set(run("another-seed", [4], seed=1)[0]) & set(draws)


def test_the_scheduler_stands_at_the_slots_step_whenever_a_trainer_joins(attach):
    reference = mlp()

    def schedule(optimizer):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)

    def member():
        model = copy.deepcopy(reference)
        optimizer = sgd(model)
        scheduler = schedule(optimizer)
        return model, attach(model, optimizer, resume=True, stateful={"lr": scheduler}), scheduler

    def run(member, until_step):
        model, job, scheduler = member
        for slot in job.slots(PER_STEP, until_step):
            assert scheduler.last_epoch == slot.step
            backward(model, slot)

    first, idle = member(), member()
    run(first, 3)
    in_threads(lambda each: run(each, 7), [first, idle, member()])
    optimizer = sgd(reference)
    train(reference, optimizer, 7, scheduler=schedule(optimizer))
    assert_matches(first[1], reference)


def test_slot_zeros_buffers_commit(attach):
    reference = batch_norm_net()
    team = [join(attach, reference) for _ in range(2)]
    in_threads(lambda each: run_slots(*each, 4), team)

    optimizer = sgd(reference)
    for step in range(4):
        before = copy.deepcopy(dict(reference.named_buffers()))
        for index in reversed(range(PER_STEP)):
            reference.load_state_dict(before, strict=False)
            (loss_of(reference, batch(step, index, PER_STEP)) / PER_STEP).backward()
        optimizer.step()
        optimizer.zero_grad()
    for model, job in team:
        torch.testing.assert_close(job.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-4)
        assert_close(
            dict(model.named_buffers())["1.running_var"], job.state_dict()["1.running_var"]
        )


def test_a_scaler_backs_off_after_an_overflow(attach):
    reference = mlp()
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    model, job = join(attach, reference, stateful={"scaler": scaler})
    scales = []
    for slot in job.slots(1, 3):
        loss = loss_of(model, batch(slot.step))
        scaler.scale(loss * (float("inf") if slot.step == 1 else 1)).backward()
        scales.append(scaler.get_scale())
    assert scales == [1024, 1024, 512]
    train(reference, sgd(reference), [0, 2])
    assert_matches(job, reference)


def test_slots_and_fixed_ranks_may_take_turns(attach):
    reference = mlp()
    model = copy.deepcopy(reference)
    optimizer = adamw(model)
    job = attach(model, optimizer)
    train(model, optimizer, 2)
    run_slots(model, job, 4)
    train(model, optimizer, range(4, 6))
    run_slots(model, job, 7, per_step=2)
    train(reference, adamw(reference), 7)
    assert_matches(job, reference)


def test_a_restore_makes_the_loop_repeat_steps(attach):
    reference = mlp()
    model, job = join(attach, reference)
    _, operator = join(attach, reference)
    steps = []
    for slot in job.slots(PER_STEP, 4):
        backward(model, slot)
        steps.append(slot.step)
        if len(steps) == 4:
            operator.snapshot("one")
        if len(steps) == 8:
            operator.restore("one")
    assert steps == [0, 0, 0, 1, 1, 1, 2, 2, 1, 1, 1, 2, 2, 2, 3, 3, 3]
    train(reference, sgd(reference), 4)
    assert_matches(job, reference)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda optimizer, scheduler: optimizer.step(), "takes the steps itself"),
        (lambda optimizer, scheduler: optimizer.zero_grad(), "cannot be dropped"),
        (lambda optimizer, scheduler: scheduler.step(), "do not step them"),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_loop_that_does_the_iterators_work_is_told(attach, mistake, message):
    model = mlp()
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    job = attach(model, optimizer, stateful={"scheduler": scheduler})
    with pytest.raises(paramd.Error, match=message):
        for slot in job.slots(2, 1):
            backward(model, slot)
            mistake(optimizer, scheduler)
    assert job.step == 0


def test_bad_terms_are_refused(attach):
    reference = mlp()
    (_, first), (_, second) = join(attach, reference), join(attach, reference)
    with pytest.raises(ValueError, match="per_step"):
        first.slots(0, 1)
    with pytest.raises(ValueError, match="until_step"):
        first.slots(1, -1)
    with pytest.raises(paramd.Error, match="must be 1 to 4096"):
        next(first.slots(4097, 1))
    with pytest.raises(paramd.Error, match="without an optimizer"):
        attach(mlp()).slots(1, 1)
    held = first.slots(2, 1)
    next(held)
    with pytest.raises(paramd.Error, match="per_step is 3 here, but 2 for"):
        next(second.slots(3, 1))
    with pytest.raises(paramd.Error, match="seed is 7 here, but 0 for"):
        next(second.slots(2, 1, seed=7))
    assert list(second.slots(3, 0, seed=7)) == []  # A phase that is over has no terms to break.


def test_a_slot_that_fails_for_everyone_ends_in_an_error(attach):
    model, job = join(attach, mlp())
    with pytest.raises(paramd.Error, match="giving up after 32 void attempts in a row"):
        for _ in range(40):
            for slot in job.slots(2, 1):
                backward(model, slot)
                break


@pytest.mark.parametrize("wrong", ["weight_decay", "SlotSampler"])
@pytest.mark.parametrize("finishes_first", [False, True])
def test_only_the_newcomer_with_other_settings_is_refused(attach, wrong, finishes_first):
    reference = mlp()
    healthy = join(attach, reference)
    odd = join(attach, reference, lambda model: sgd(model, weight_decay=wrong == "weight_decay"))
    both_hold_slots, one_has_finished = threading.Barrier(2), threading.Event()

    def run(member):
        model, job = member
        sampler = paramd.SlotSampler(9, 1, seed=int(member is odd and wrong == "SlotSampler"))
        for count, slot in enumerate(job.slots(PER_STEP, 2)):
            assert len(sampler[slot]) == 1
            backward(model, slot)
            if count > 0:
                one_has_finished.set()
                continue
            both_hold_slots.wait(DEADLINE)
            if (member is odd) != finishes_first:
                one_has_finished.wait(DEADLINE)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        refused = pool.submit(run, odd)
        run(healthy)
        with pytest.raises(paramd.Error, match=f"disagree: '?{wrong}"):
            refused.result(DEADLINE)
    train(reference, sgd(reference), 2)
    assert_matches(healthy[1], reference)


def test_a_trainer_that_keeps_failing_in_its_slot_cannot_stop_a_healthy_one(attach, ctl, job_name):
    reference = mlp()
    (model, job), (faulty_model, faulty) = join(attach, reference), join(attach, reference)
    failures = []

    def keep_failing():
        while faulty.step < 1:
            for slot in faulty.slots(PER_STEP, 1):
                backward(faulty_model, slot)
                failures.append(slot)
                break

    def is_back():
        return failures and all(each["elastic"] for each in ctl.job(job_name)["trainers"])

    with concurrent.futures.ThreadPoolExecutor() as pool:
        for count, slot in enumerate(job.slots(PER_STEP, 1)):
            if count == 0:
                pool.submit(keep_failing)
            wait_until(is_back)
            backward(model, slot)
    assert len(failures) == 1
    train(reference, sgd(reference), 1)
    assert_matches(job, reference)


def die_in_a_slot(address, name, sends):
    model = wide_mlp()
    for _ in paramd.attach(model, sgd(model), name=name, address=address).slots(PER_STEP, 1):
        if sends:
            (100 * loss_of(model, batch(99))).backward()
            time.sleep(0.1)  # They leave in the background.
        os._exit(0)


@pytest.mark.parametrize("sends", [False, True])
def test_a_trainer_that_dies_voids_only_if_it_had_sent_gradients(attach, ctl, job_name, sends):
    reference = wide_mlp()
    model, job = join(attach, reference)
    taken = 0
    for slot in job.slots(PER_STEP, 1):
        if (taken := taken + 1) == 1:
            in_processes(die_in_a_slot, [(ctl.address, job_name, sends)])
        backward(model, slot)
    assert sends or taken == PER_STEP
    train(reference, sgd(reference), 1)
    assert_matches(job, reference)


def slots_of(steps, per_step):
    return [paramd.Slot(*divmod(each, per_step), per_step, 0) for each in range(steps * per_step)]


@pytest.mark.parametrize(("rows", "batch_size", "per_step"), [(10, 3, 2), (64, 8, 4), (2, 5, 3)])
def test_the_sampler_gives_each_row_once_an_epoch(rows, batch_size, per_step):
    sampler = paramd.SlotSampler(range(rows), batch_size)
    steps = sampler.steps_for(3, per_step)
    slots = slots_of(steps, per_step)
    stream = [row for slot in slots for row in sampler[slot]]
    assert 3 * rows <= len(stream) < 3 * rows + per_step * batch_size
    for start in range(0, 3 * rows, rows):
        assert sorted(stream[start : start + rows]) == list(range(rows))
    latecomer = paramd.SlotSampler(rows, batch_size)
    assert [latecomer[slot] for slot in slots[::-1]] == [sampler[slot] for slot in slots][::-1]


def test_the_samplers_order_depends_on_the_epoch_and_the_seed():
    first, second = slots_of(2, 1)
    assert paramd.SlotSampler(5, 3, shuffle=False)[second] == [3, 4, 0]
    orders = [
        paramd.SlotSampler(50, 50, seed=seed)[slot] for seed in (0, 1) for slot in (first, second)
    ]
    assert len(set(map(tuple, orders))) == 4
    with pytest.raises(ValueError, match="from 0 rows"):
        paramd.SlotSampler([], 1)


@pytest.mark.slow
def test_the_example_ends_on_an_undisturbed_runs_weights():
    example = Path(__file__).parents[3] / "examples" / "elastic.py"
    output = subprocess.check_output([sys.executable, example], text=True, timeout=DEADLINE)
    assert "killed a trainer" in output
    assert "after 60 steps" in output
    assert float(output.split()[-1]) < 1e-4


def test_between_calls_a_trainer_follows_the_job_and_saves_one_step(attach):
    reference = batch_norm_net()
    (model, job), other = join(attach, reference), join(attach, reference)
    run_slots(model, job, 2)
    at_two, entries = job.state_dict(), model.state_dict()
    entries["0.weight"].data_ptr()  # A save has begun.
    run_slots(*other, 4)
    wait_until(lambda: job.step == 4)
    weights = {name: entries[name] for name, _ in model.named_parameters()}
    assert_equal(load(save(weights)), {name: at_two[name] for name in weights})

    reference.load_state_dict(job.state_dict())
    with torch.no_grad():
        assert_close(loss_of(model.eval(), batch(0)), loss_of(reference.eval(), batch(0)))


def test_a_rate_that_the_loop_sets_between_calls_holds(attach):
    model = mlp()
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    job = attach(model, optimizer, stateful={"scheduler": scheduler})
    train(model, optimizer, 2)  # These teach it that the scheduler stands still.
    rates = []
    for until_step in (4, 6):
        optimizer.param_groups[0]["lr"] = 1 / until_step
        for slot in job.slots(1, until_step):
            backward(model, slot)
            rates.append(optimizer.param_groups[0]["lr"])
    assert rates == [1 / 4, 1 / 8, 1 / 6, 1 / 12]

"""A fork is a new job that goes on from another's snapshot."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler

import paramd
from paramctl import Paramctl
from support import (
    DEADLINE,
    adamw,
    assert_close,
    assert_equal,
    assert_matches,
    batch_norm_net,
    in_threads,
    mlp,
    train,
    train_together,
    trainer,
    trainers,
)


def pool_of(cluster, job):
    return {file.stat().st_ino for file in (cluster.snapshot_dir / "jobs" / job).glob("files/*")}


@pytest.mark.parametrize("snapshot", [None, "third"])
def test_a_fork_and_its_source_both_go_on_as_plain_runs(attach, job_name, snapshot):
    plain = batch_norm_net()
    source, optimizer = trainer(attach, plain, adamw), adamw(plain)
    train(source.model, source.optimizer, 3)
    if snapshot:
        source.job.snapshot(snapshot)
        train(source.model, source.optimizer, range(3, 5))
    assert source.job.fork(f"{job_name}-fork", snapshot).step == 3
    train(source.model, source.optimizer, range(source.job.step, 6))
    fork = trainer(attach, batch_norm_net(), adamw, name=f"{job_name}-fork", resume=True)
    assert fork.job.step == 3
    train(fork.model, fork.optimizer, range(3, 6))

    train(plain, optimizer, 6)
    assert_matches(source.job, plain)
    assert_equal(fork.job.state_dict(), source.job.state_dict())


SCHEDULES = {
    "none": None,
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 10),
    "chained": lambda optimizer: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    ),
}


@pytest.mark.parametrize(
    ("theirs", "own", "period"),
    [
        ("none", "none", 1),
        ("cosine", "cosine", 1),
        ("cosine", "cosine", 2),
        ("chained", "cosine", 2),
        ("cosine", "chained", 1),
        ("none", "cosine", 1),
        ("cosine", "none", 1),
    ],
)
def test_a_fork_has_the_rates_of_its_own_trainer(attach, job_name, theirs, own, period):
    def begin(model, kind, rate, name=None):
        optimizer = adamw(model, lr=rate)
        stateful = {"lr": SCHEDULES[kind](optimizer)} if SCHEDULES[kind] else {}
        job = name and attach(model, optimizer, name=name, resume=True, stateful=stateful)
        return optimizer, stateful.get("lr"), job

    def run(model, optimizer, scheduler, steps):
        for step in steps:
            train(model, optimizer, [step], scheduler=None if (step + 1) % period else scheduler)

    plain = mlp()
    model = copy.deepcopy(plain)
    *parts, source = begin(model, theirs, 0.01, job_name)
    run(model, *parts, range(4))
    source.fork(f"{job_name}-fork")
    # The second trainer's rate does not count, since the fork has stepped by then.
    for steps, rate in ((range(4, 7), 0.05), (range(7, 9), 0.05 if SCHEDULES[own] else 9)):
        *parts, fork = begin(model := mlp(), own, rate, f"{job_name}-fork")
        run(model, *parts, steps)
        weights = fork.state_dict()
        fork.close()

    before, *scheduler, _ = begin(plain, theirs, 0.01)
    run(plain, before, *scheduler, range(4))
    after, scheduler, _ = begin(plain, own, 0.05)
    after.step()  # Torch wants this before a scheduler's step. There are no gradients.
    for _ in range(4 // period if scheduler else 0):
        scheduler.step()
    after.state = before.state
    run(plain, after, scheduler, range(4, 9))
    assert_close(weights, plain.state_dict())


def test_schedulers_of_different_periods_go_on_as_in_the_source(attach, job_name):
    def begin(name):
        optimizer = adamw(model := mlp(), lr=1)
        stateful = {
            "step": lr_scheduler.ExponentialLR(optimizer, 0.5),
            "epoch": lr_scheduler.ExponentialLR(optimizer, 0.1),
        }
        job = attach(model, optimizer, name=name, resume=True, stateful=stateful)
        return model, optimizer, job, stateful

    model, optimizer, source, stateful = begin(job_name)
    for epoch in range(2):
        train(model, optimizer, range(2 * epoch, 2 * epoch + 2), scheduler=stateful["step"])
        stateful["epoch"].step()
    source.fork(f"{job_name}-fork")
    assert begin(f"{job_name}-fork")[1].param_groups[0]["lr"] == pytest.approx(0.5**4 * 0.1**2)


def test_a_fork_may_bring_other_schedulers(attach, job_name):
    optimizer = adamw(model := mlp(), lr=1)
    stateful = {
        "warmup": lr_scheduler.LinearLR(optimizer),
        "plateau": lr_scheduler.ReduceLROnPlateau(optimizer, patience=1),
    }
    source = attach(model, optimizer, stateful=stateful)
    for step in range(3):
        train(model, optimizer, [step], scheduler=stateful["warmup"])
        stateful["plateau"].step(5 - step)
    source.fork(f"{job_name}-fork")

    optimizer = adamw(model := mlp(), lr=1)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=7)
    stateful = {"decay": lr_scheduler.ExponentialLR(optimizer, 0.5), "plateau": plateau}
    attach(model, optimizer, name=f"{job_name}-fork", resume=True, stateful=stateful)
    assert (optimizer.param_groups[0]["lr"], plateau.patience, plateau.best) == (0.125, 7, 3)


@pytest.mark.parametrize("suffix", ["", "-20270102"])
def test_a_fork_cannot_take_over_the_name_of_its_run(attach, job_name, ctl, suffix):
    trainer(attach, mlp(), name=f"{job_name}-0123abcd")
    assert "would be taken for" in ctl.error("job", "fork", job_name, job_name + suffix)


def test_a_fork_takes_no_room_and_outlives_its_source_and_its_cluster(attach, tmp_path):
    model = mlp()
    model[0].requires_grad_(False)
    with paramd.LocalCluster(2, tmp_path) as cluster:
        ctl = Paramctl(cluster)
        source = trainer(attach, model, adamw, name="source", address=cluster.address)
        train(source.model, source.optimizer, 2)
        expected = source.job.state_dict()
        source.job.close()

        assert ctl.text("job", "fork", "source", "fork") == (
            "Forked job 'source' at step 2 as 'fork'.\n"
        )
        status = ctl.job("fork")
        assert (status["phase"], status["step"], status["reserved_bytes"]) == ("unloaded", 2, 0)
        assert status["last"]["step"] == 2
        assert set() < pool_of(cluster, "fork") <= pool_of(cluster, "source")
        ctl.text("job", "fork", "fork", "second")
        ctl.text("job", "delete", "source")
    with paramd.LocalCluster(1, tmp_path) as cluster:
        for name in ("fork", "second"):
            with attach(mlp(), name=name, address=cluster.address, resume=True) as job:
                assert_equal(job.state_dict(), expected)


def test_all_ranks_may_make_the_same_fork(attach, job_name, ctl):
    team = trainers(attach, mlp())
    train_together(team, 2)
    first, second = in_threads(lambda each: each.job.fork(f"{job_name}-fork"), team)
    assert first == second == team[0].job.fork(f"{job_name}-fork")
    train_together(team, [2])
    with pytest.raises(paramd.Error, match="exists already"):
        team[0].job.fork(f"{job_name}-fork")
    assert ctl.job(f"{job_name}-fork")["step"] == 2


def test_a_fork_has_the_writes_since_the_last_step(attach, job_name):
    model, optimizer, job, _ = trainer(attach, mlp())
    train(model, optimizer, 1)
    with torch.no_grad():
        model[0].bias.fill_(7)
    job.fork(f"{job_name}-fork")
    fork = attach(mlp(), name=f"{job_name}-fork", resume=True)
    assert_equal(fork.state_dict()["0.bias"], torch.full((16,), 7.0))


def test_a_refused_fork_leaves_nothing(attach, job_name, ctl, cluster):
    model, optimizer, job, _ = trainer(attach, mlp())
    train(model, optimizer, 1)
    job.snapshot("light", weights_only=True)
    job.snapshot("whole")
    new = f"{job_name}-fork"

    assert "there is no job 'absent'" in ctl.error("job", "fork", "absent", new)
    assert "has no snapshot 'absent'" in ctl.error(
        "job", "fork", job_name, new, "--snapshot=absent"
    )
    assert "no optimizer state" in ctl.error("job", "fork", job_name, new, "--snapshot=light")
    assert "exists already" in ctl.error("job", "fork", job_name, job_name)
    assert "name" in ctl.error("job", "fork", job_name, "")
    for file in (cluster.snapshot_dir / "jobs" / job_name).glob("files/*"):
        os.truncate(file, 10)
    with pytest.raises(paramd.Error, match="10 bytes"):
        job.fork(new, "whole")

    assert ctl.job(new) is None
    assert not (cluster.snapshot_dir / "jobs" / new).exists()


@pytest.mark.slow
def test_the_example_plots_a_run_and_its_fork(tmp_path):
    example = Path(__file__).parents[3] / "examples" / "watch_and_fork.py"
    command = [sys.executable, example, "--steps=200"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=DEADLINE)
    run, fork = map(float, re.findall(r"loss (\S+) at step 200", output))
    assert fork != run and max(fork, run) < 0.1
    assert "forked, rate 0.002" in (tmp_path / "curves.svg").read_text()

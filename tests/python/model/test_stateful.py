"""What a loop keeps beside its model, such as schedulers, follows resumes and restores."""

import copy

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import paramd
from support import (
    assert_matches,
    in_threads,
    mlp,
    sgd,
    train,
    trainer,
)


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


SCHEDULES = {
    "warm-up": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda i: min(1, (i + 1) / 6)),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 10),
    "milestones": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 4, 7], 0.5),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=11),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.ExponentialLR(optimizer, 0.8)],
        [4],
    ),
    "chained": lambda optimizer: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.ExponentialLR(optimizer, 0.8)]
    ),
}


def scheduled(model, schedule="cosine"):
    model = copy.deepcopy(model)
    optimizer = sgd(model, momentum=0.9)
    return model, optimizer, SCHEDULES[schedule](optimizer)


@pytest.mark.parametrize("was_stateful", [True, False])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedule_goes_on_after_a_resume(attach, schedule, was_stateful):
    reference, plain, plain_scheduler = scheduled(mlp(), schedule)
    model, optimizer, scheduler = scheduled(reference, schedule)
    with attach(model, optimizer, stateful={"scheduler": scheduler} if was_stateful else None):
        train(model, optimizer, 4, scheduler=scheduler)

    model, optimizer, scheduler = scheduled(mlp(), schedule)
    job = attach(model, optimizer, stateful={"scheduler": scheduler}, resume=True)
    counting = scheduler._schedulers[0] if schedule == "chained" else scheduler
    assert counting.last_epoch == job.step == 4
    train(model, optimizer, range(4, 10), scheduler=scheduler)
    train(reference, plain, 10, scheduler=plain_scheduler)
    assert_matches(job, reference)


def test_scheduler_that_steps_by_the_epoch_is_not_advanced_on_resume(attach):
    model, optimizer, scheduler = scheduled(mlp())
    with attach(model, optimizer, stateful={"scheduler": scheduler}):
        train(model, optimizer, 3)
        scheduler.step()
        train(model, optimizer, 1)
    model, resumed_optimizer, resumed = scheduled(mlp())
    attach(model, resumed_optimizer, stateful={"scheduler": resumed}, resume=True)
    assert resumed.last_epoch == 1
    assert resumed_optimizer.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize("snapshot_step", [0, 2])
@pytest.mark.parametrize("restorers", [1, 2])
def test_restore_takes_every_ranks_scheduler_back(attach, restorers, snapshot_step):
    reference, plain, plain_scheduler = scheduled(mlp())
    team = [scheduled(reference) for _ in range(2)]
    jobs = [
        attach(model, optimizer, rank=rank, world_size=2, stateful={"scheduler": scheduler})
        for rank, (model, optimizer, scheduler) in enumerate(team)
    ]

    def run(steps):
        in_threads(
            lambda rank: train(*team[rank][:2], steps, rank, 2, scheduler=team[rank][2]), [0, 1]
        )

    run(snapshot_step)
    jobs[0].snapshot("early")
    run(range(20, 23))
    for job in jobs[:restorers]:
        job.restore("early")
    run(range(snapshot_step, 6))
    train(reference, plain, 6, scheduler=plain_scheduler)
    assert_matches(jobs[1], reference)


def test_each_rank_gets_its_own_state_back_and_new_ranks_get_rank_zeros(attach):
    def start(values):
        holders = [Holder(value) for value in values]
        team = []
        for rank, holder in enumerate(holders):
            model = mlp()
            optimizer = sgd(model)
            options = {"rank": rank, "world_size": len(values), "stateful": {"loader": holder}}
            team.append((optimizer, attach(model, optimizer, resume=True, **options)))
        in_threads(lambda each: (each[0].step(), each[1].close()), team)
        return [holder.value for holder in holders]

    start(["first", "second"])
    assert start([None] * 3) == ["first", "second", "first"]


def test_a_modules_extra_state_survives_a_resume_and_a_restore(attach):
    class Counting(torch.nn.Linear):
        calls = 0

        def forward(self, rows):
            self.calls += 1
            return super().forward(rows)

        def get_extra_state(self):
            return {"calls": self.calls}

        def set_extra_state(self, state):
            self.calls = state["calls"]

    model, optimizer, job, _ = trainer(attach, Counting(8, 4))
    train(model, optimizer, 2)
    job.snapshot("two")
    train(model, optimizer, 1)
    job.close()
    model, _, job, _ = trainer(attach, Counting(8, 4), resume=True)
    assert model.calls == 3
    job.restore("two")
    assert model.calls == 2


@pytest.mark.parametrize("changes", [False, True])
@pytest.mark.parametrize("make", [lambda: torch.zeros(200_000), lambda: np.zeros(1)])
def test_extra_state_that_cannot_commit_is_demanded_if_it_has_changed(attach, make, changes):
    class Remembering(torch.nn.Linear):
        def __init__(self):
            super().__init__(8, 4)
            self.memory = make()

        def forward(self, rows):
            self.memory = self.memory + changes
            return super().forward(rows)

        def get_extra_state(self):
            return self.memory

        def set_extra_state(self, state):
            self.memory = state

    first = trainer(attach, Remembering())
    train(first.model, first.optimizer, 2)
    first.job.close()
    model, optimizer, job, _ = trainer(attach, Remembering(), resume=True)
    if changes:
        with pytest.raises(paramd.Error, match="'_extra_state' changed in training"):
            optimizer.step()
        job.load_state_dict({"_extra_state": first.model.memory}, strict=False)
    train(model, optimizer, 1)
    assert (job.step, model.memory[0]) == (3, 3 * changes)


def test_state_that_needs_code_to_load_is_refused(attach):
    holder = Holder(np.zeros(3))
    with pytest.raises(paramd.Error, match=r"stateful\['loader'\].*without running code"):
        trainer(attach, mlp(), stateful={"loader": holder})
    holder.value = 0
    optimizer = trainer(attach, mlp(), stateful={"loader": holder}).optimizer
    holder.value = lambda: 0
    with pytest.raises(paramd.Error, match=r"stateful\['loader'\]"):
        optimizer.step()


@pytest.mark.parametrize("chooses_by", ["job.step", "loader"])
def test_batch_chosen_before_anothers_restore_is_not_trained_on(attach, caplog, chooses_by):
    reference, loader = mlp(), Holder(0)
    stateful = {"loader": loader} if chooses_by == "loader" else None
    model, optimizer, job, _ = trainer(attach, reference, stateful=stateful)

    def next_batch():
        loader.value += 1
        return range(loader.value - 1, loader.value) if stateful else range(job.step, job.step + 1)

    train(model, optimizer, next_batch())
    job.snapshot("early")
    train(model, optimizer, next_batch())
    chosen = next_batch()
    attach(mlp(), resume=True).restore("early")
    with pytest.raises(paramd.StepAborted, match="restored to step 1"):
        train(model, optimizer, chosen)
    assert "was restored to step 1" in caplog.text

    train(model, optimizer, next_batch())
    train(reference, sgd(reference), 2)
    assert_matches(job, reference)


def test_loop_that_reads_the_step_after_anothers_restore_goes_on(attach):
    reference = mlp()
    model, optimizer, job, _ = trainer(attach, reference)
    job.snapshot("start")
    train(model, optimizer, range(job.step, 3))
    attach(mlp(), resume=True).restore("start")
    train(model, optimizer, range(job.step, 2))
    train(reference, sgd(reference), 2)
    assert_matches(job, reference)

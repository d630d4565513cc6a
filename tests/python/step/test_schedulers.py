"""After a resume or a restore, a loop has the unbroken run's rates, or gets an error."""

import pytest
import torch
from torch.optim import lr_scheduler

import paramd
from support import batch, loss_of, mlp, sgd

EPOCH = 3
MAKE = {
    "epochs": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0),
}


class Loop:
    """Steps its scheduler at the end of each epoch."""

    def __init__(self, kind="epochs"):
        self.model = mlp()
        self.optimizer = sgd(self.model)
        self.scheduler = MAKE[kind](self.optimizer)
        self.stateful = {"scheduler": self.scheduler}
        self._metric = [1.0] if kind == "plateau" else []

    def attach(self, attach, **options):
        options = {"stateful": self.stateful, "resume": True} | options
        return attach(self.model, self.optimizer, **options)

    def end_epoch(self):
        self.scheduler.step(*self._metric)

    def run(self, steps, ends_last_epoch=True):
        rates = []
        for step in steps:
            loss_of(self.model, batch(step)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            rates.append(self.optimizer.param_groups[0]["lr"])
            if (step + 1) % EPOCH == 0 and (ends_last_epoch or step != steps[-1]):
                self.end_epoch()
        return rates


@pytest.mark.parametrize("kind", MAKE)
@pytest.mark.parametrize(("stop", "repeats_call"), [(1, 0), (3, 0), (4, 0), (6, 0), (6, 1)])
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_an_epochs_scheduler_neither_loses_nor_gains_a_step(attach, kind, stop, repeats_call):
    first, second = Loop(kind), Loop(kind)
    with first.attach(attach):
        rates = first.run(range(stop))
    second.attach(attach)
    if repeats_call:
        second.end_epoch()
    assert rates + second.run(range(stop, 10)) == Loop(kind).run(range(10))


@pytest.mark.parametrize("kind", MAKE)
def test_a_call_that_the_loop_never_reached_is_made_up_for_or_demanded(attach, kind):
    first, second = Loop(kind), Loop(kind)
    with first.attach(attach):
        rates = first.run(range(6), ends_last_epoch=False)
    second.attach(attach)
    if kind == "plateau":
        with pytest.raises(paramd.Error, match="stepped with a metric"):
            second.optimizer.step()
        second.end_epoch()
    assert rates + second.run(range(6, 10)) == Loop(kind).run(range(10))


def test_a_restore_to_the_first_epochs_end_keeps_its_call(attach):
    loop = Loop()
    job = loop.attach(attach)
    rates = loop.run(range(3), ends_last_epoch=False)
    job.snapshot("early")
    loop.end_epoch()
    loop.run(range(3, 8))
    job.restore("early")
    assert rates + loop.run(range(3, 10)) == Loop().run(range(10))


def test_a_scheduler_outside_stateful_is_refused_where_it_would_be_wrong(attach):
    first = Loop()
    with first.attach(attach, stateful=None) as job:
        first.run(range(4))
        job.snapshot("early")
        first.run(range(4, 7))
        job.restore("early")
        with pytest.raises(paramd.Error, match=r"ExponentialLR has not followed.*stateful="):
            first.run(range(4, 5))

    second = Loop()
    with second.attach(attach, stateful=None), pytest.raises(paramd.Error, match="stateful="):
        second.run(range(4, 5))
    with pytest.raises(paramd.Error, match="step it to its place before"):
        Loop().attach(attach)

    third = Loop()
    with pytest.warns(UserWarning, match="before `optimizer.step"):
        third.end_epoch()
    third.attach(attach)
    assert third.run(range(4, 10)) == Loop().run(range(10))[4:]


def test_a_renamed_object_does_not_lose_its_state(attach):
    first, second = Loop(), Loop()
    with first.attach(attach):
        first.run(range(1))
    with pytest.raises(paramd.Error, match=r"for stateful\['scheduler'\], and none for"):
        second.attach(attach, stateful={"lr": second.scheduler})


def test_slots_refuse_a_scheduler_or_scaler_that_they_cannot_follow(attach):
    class Schedule(torch.nn.Module):
        def step(self): ...

    loop = Loop()
    with loop.attach(attach, stateful=None) as job, pytest.raises(paramd.Error, match="stateful="):
        job.slots(1, 1)
    with loop.attach(attach, stateful={"own": Schedule()}) as job:  # noqa: SIM117
        with pytest.raises(paramd.Error, match=r"cannot step stateful\['own'\]"):
            job.slots(1, 1)

    job, scaler = loop.attach(attach), torch.amp.GradScaler("cpu")
    with pytest.raises(paramd.Error, match=r"GradScaler.*stateful="):
        for slot in job.slots(1, 1):
            scaler.scale(loss_of(loop.model, batch(slot.step))).backward()
    assert job.step == 0
    for slot in job.slots(1, 1):  # A scaler that the body does not use is no mistake.
        loss_of(loop.model, batch(slot.step)).backward()
    assert job.step == 1

"""What a job shows of its steps: their times, throughput and loss, and where the time goes."""

import copy
import sys
import time

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState

import paramd.accelerate
import paramd.lightning
import paramd.transformers
import tiny_lightning
import tiny_training
from paramd._engine import loop
from support import batch, in_threads, loss_of, mlp, sgd, train, trainer, trainers, wait_until


@pytest.fixture(autouse=True)
def _own_accelerator_state():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def history(ctl, job, field):
    return [step[field] for step in ctl.json("job", "history", job.name)["steps"]]


def test_a_step_has_the_loss_of_all_its_items(attach, ctl, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "/scripts/\udcff.py", raising=False)
    plain = mlp()
    team = trainers(attach, plain)

    def step(each):
        for rows in batch(0).split([1, 5])[each.rank].split(2):
            loss = loss_of(each.model, rows) * len(rows)
            loss.backward()
            each.job.add_items(len(rows))
            each.job.add_loss(loss)
        with torch.no_grad():
            loss_of(each.model, batch(1))
        each.optimizer.step()
        each.optimizer.zero_grad()
        train(each.model, each.optimizer, [1], each.rank, 2)

    in_threads(step, team)
    job = team[0].job
    assert history(ctl, job, "loss") == [pytest.approx(loss_of(plain, batch(0)).item()), None]
    assert history(ctl, job, "samples") == [6, 6]
    assert history(ctl, job, "lr") == [0.1, 0.1]
    assert ctl.job(job.name)["script"] == "/scripts/\N{REPLACEMENT CHARACTER}.py"


def test_a_dropped_pass_and_a_loss_that_is_no_number_are_left_out(attach):
    model, optimizer, job, _ = trainer(attach, mlp())
    loss_of(model, batch(0)).backward()
    job.add_loss(100)
    optimizer.zero_grad()
    for loss in (1, torch.tensor(2j), torch.ones((), device="meta")):
        job.add_loss(loss)
    train(model, optimizer, 1)
    assert job.last.loss == 1


def test_a_steps_time_leaves_out_the_time_without_trainers(attach, ctl):
    first = trainer(attach, mlp())
    train(first.model, first.optimizer, 1)
    first.job.close()
    assert ctl.job(first.job.name)["step_seconds"] is None
    time.sleep(0.1)
    start = time.monotonic()
    model, optimizer, job, _ = trainer(attach, mlp(), resume=True)
    train(model, optimizer, [1])
    time.sleep(0.1)
    train(model, optimizer, [2])
    seconds = history(ctl, job, "seconds")
    assert job.last.seconds == seconds[2] > 0.09
    assert sum(seconds[1:]) < time.monotonic() - start
    status = ctl.job(job.name)
    assert status["step_seconds"] == pytest.approx(sum(seconds[1:]) / 2)
    assert status["samples_per_second"] == pytest.approx(6 / status["step_seconds"])
    assert status["seconds_left"] is None


def test_a_slow_rank_computes_and_the_other_waits(attach, ctl):
    team = trainers(attach, mlp(), transport="grpc")
    name = team[0].job.name
    assert team[0].job.timing is None

    def run(each):
        for step in range(3):
            if each.rank == 1:
                wait_until(lambda: "has waited" in ctl.job(name)["detail"])
                time.sleep(0.2)
            train(each.model, each.optimizer, [step], each.rank, 2)

    in_threads(run, team)
    quick, slow = (each.job.timing for each in team)
    assert min(slow.computing, quick.waiting_for_others) > 0.2
    assert min(slow.sending_gradients, slow.updating) > 0
    shown = {each["rank"]: each for each in ctl.job(name)["trainers"]}
    assert shown[1]["time"]["computing"] > 0.2
    assert "job.slots()" in shown[0]["advice"]


def test_elastic_trainers_know_the_time_left(attach, ctl):
    model, _, job, _ = trainer(attach, mlp())
    for slot in job.slots(per_step=2, until_step=10):
        if slot.step == 4:
            status = ctl.job(job.name)
            break
        loss_of(model, batch(slot.step, slot.index, 2)).backward()
    assert status["seconds_left"] == pytest.approx(6 * status["step_seconds"])
    assert status["last"]["samples"] == 6
    assert status["trainers"][0]["time"]["computing"] > 0


def test_the_profiler_has_named_ranges(attach):
    model, optimizer, job, _ = trainer(attach, mlp())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(model, optimizer, 1, clip=1)
        for _ in job.slots(per_step=1, until_step=2):
            loss_of(model, batch(1)).backward()
    assert {event.name for event in profile.events() if event.name.startswith("paramd::")} == {
        "paramd::wait_for_slot",
        "paramd::fetch_weight",
        "paramd::send_gradient",
        "paramd::wait_for_gradients",
        "paramd::finish_step",
    }


def test_a_copy_of_the_model_keeps_no_trace_of_the_counting(attach):
    model = trainer(attach, mlp()).model
    assert not copy.deepcopy(model)._forward_pre_hooks_with_kwargs


def test_a_trainer_shows_the_loss_that_it_logs(start_anew, ctl, tmp_path):
    settings = tiny_training.DEFAULTS | {"max_steps": 3, "gradient_accumulation_steps": 2}
    arguments = transformers.TrainingArguments(tmp_path, **settings)
    hf = paramd.transformers.Trainer(
        tiny_training.language_model(), arguments, train_dataset=tiny_training.rows(24)
    )
    hf.train()
    with hf.job as job:
        logged = [entry["loss"] for entry in hf.state.log_history[:3]]
        assert history(ctl, job, "loss") == pytest.approx(logged)
        assert history(ctl, job, "tokens") == [4 * tiny_training.LENGTH] * 3
        assert history(ctl, job, "final_step") == [3] * 3
        assert ctl.job(job.name)["output_dir"] == str(tmp_path)


def test_lightning_shows_its_loss_and_its_end(start_anew, ctl, tmp_path):
    first = next(iter(tiny_lightning.batches(8)))
    expected = torch.nn.functional.mse_loss(tiny_lightning.network()(first[0]), first[1])
    options = {"accumulate_grad_batches": 2, "default_root_dir": tmp_path}
    fitted = tiny_lightning.fit(paramd.lightning.Strategy(), **options)
    with fitted.strategy.job as job:
        assert history(ctl, job, "loss")[0] == pytest.approx(expected.item())
        assert history(ctl, job, "samples") == [8] * 6
        assert history(ctl, job, "final_step") == [6] * 6
        assert ctl.job(job.name)["output_dir"] == str(tmp_path)


def test_accelerate_shows_its_loss(start_anew, ctl):
    model = mlp()
    expected = loss_of(model, batch(0)).item()
    accelerator = paramd.accelerate.Accelerator(gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(model, sgd(model))
    for part in range(2):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch(0, part, 2)))
            optimizer.step()
    with accelerator.job_of(model) as job:
        assert job.last.loss == pytest.approx(expected)


def test_wall_clock_breakdown_logs_each_step(start_anew, monkeypatch, caplog):
    monkeypatch.setattr(loop, "_trained", type(loop._trained)())
    model = mlp()
    expected = loss_of(model, batch(0)).item()
    config = {"train_batch_size": 6, "gradient_accumulation_steps": 2, "wall_clock_breakdown": True}
    engine, *_ = loop.initialize(
        model=model, optimizer=sgd(model), config=config, dist_init_required=False
    )
    for part in range(2):
        engine.backward(loss_of(engine, batch(0, part, 2)))
        engine.step()
    with engine._managed.job as job:
        assert job.last.loss == pytest.approx(expected)
        assert f"step 1, rank 0: {job.timing}" in caplog.messages
        assert ", waiting for weights " in str(job.timing)

"""State dicts, writes, snapshots and resuming."""

import copy

import pytest
import safetensors.torch
import torch

import paramd
from paramd._io import origin
from paramd._io.origins import origin_of
from support import (
    adamw,
    assert_close,
    assert_equal,
    assert_matches,
    batch,
    batch_norm_net,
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


def test_state_dict_is_a_plain_copy(attach):
    reference = batch_norm_net()
    model, optimizer, job, _ = trainer(attach, reference)
    state = job.state_dict()
    train(model, optimizer, 1)
    assert list(state) == list(reference.state_dict())
    assert {type(value) for value in state.values()} == {torch.Tensor}
    assert_equal(state, reference.state_dict())


def test_state_dict_is_of_one_step_while_others_train(attach):
    def counters():
        return torch.nn.ParameterList(torch.zeros(300_000) for _ in range(4))

    model, optimizer, _, _ = trainer(attach, counters(), lambda model: sgd(model, lr=1))
    reader = attach(counters())

    def count():
        for _ in range(30):
            sum(-parameter.sum() for parameter in model).backward()
            optimizer.step()
            optimizer.zero_grad()

    def watch():
        for _ in range(15):
            values = torch.cat(list(reader.state_dict().values()))
            assert values.min() == values.max()

    in_threads(lambda task: task(), [count, watch])


def test_read_only_model_follows_the_job(attach):
    model, optimizer, _, _ = trainer(attach, batch_norm_net())
    reader = batch_norm_net().eval()
    reader_job = attach(reader)
    loss_of(reader, batch(0))
    train(model, optimizer, 2)
    reader_job.state_dict()  # Waits for the job, so the reader has heard of the steps.
    assert_equal(loss_of(reader, batch(0)), loss_of(model.eval(), batch(0)))


@pytest.mark.parametrize("transport", ["grpc", "shm"])
@pytest.mark.parametrize("writers", [1, 2])
def test_write_reaches_every_trainer_with_its_buffers(attach, writers, transport):
    reference = batch_norm_net()
    train(reference, sgd(reference), 2)
    team = trainers(attach, batch_norm_net(), transport=transport)
    train_together(team, 1)
    for each in team[:writers]:
        each.model.load_state_dict(reference.state_dict())
    for each in team:
        assert_equal(loss_of(each.model.eval(), batch(0)), loss_of(reference.eval(), batch(0)))
    train_together(team, 1)
    train(reference, sgd(reference), 1)
    assert_matches(team[1].job, reference)


def test_partial_writes_leave_the_rest(attach):
    reference, other = mlp(), mlp()
    model, _, job, _ = trainer(attach, reference)
    result = job.load_state_dict({"0.bias": other[0].bias, "stray": torch.ones(1)}, strict=False)
    assert result.unexpected_keys == ["stray"]
    assert "0.weight" in result.missing_keys
    model[2].load_state_dict(other[2].state_dict())
    assert_equal(job.state_dict(), other.state_dict() | {"0.weight": reference[0].weight})


def test_write_of_float32_values_keeps_them_as_masters(attach):
    other = mlp()
    job = trainer(attach, mlp(), dtype=torch.bfloat16).job
    job.load_state_dict(other.state_dict())
    assert_equal(job.state_dict(masters=True), other.state_dict())


@pytest.mark.parametrize(
    "damage",
    [lambda state: state.pop("2.bias"), lambda state: state.update({"2.bias": torch.ones(5)})],
)
def test_bad_write_names_the_key_and_changes_nothing(attach, damage):
    reference, other = batch_norm_net(), batch_norm_net()
    train(other, sgd(other), 1)
    model, _, job, _ = trainer(attach, reference)
    state = other.state_dict()
    damage(state)
    with pytest.raises(RuntimeError, match=r"2\.bias"):
        job.load_state_dict(state)
    with pytest.raises(paramd.Error, match="assign"):
        model.load_state_dict(other.state_dict(), assign=True)
    assert_equal(job.state_dict(), reference.state_dict())
    assert_equal(copy.deepcopy(model.state_dict()), reference.state_dict())


def test_moving_average_and_a_write_in_mid_run(attach):
    def run(model, optimizer):
        average = copy.deepcopy(model)
        for step in range(4):
            if step == 2:
                model.load_state_dict({"0.bias": torch.ones(16)}, strict=False)
                optimizer.param_groups[0]["lr"] = 0
            train(model, optimizer, range(step, step + 1))
            for mean, live in zip(average.parameters(), model.parameters(), strict=True):
                mean.data.lerp_(live.data, 0.1)
        return average.state_dict()

    reference = mlp()
    model, optimizer, job, _ = trainer(attach, reference)
    assert_close(run(model, optimizer), run(reference, sgd(reference)))
    assert_equal(job.state_dict()["0.bias"], torch.ones(16))


@pytest.mark.parametrize("transport", ["grpc", "shm"])
@pytest.mark.parametrize("weights_only", [False, True])
def test_best_model_comes_back_with_no_stale_copy(attach, tmp_path, transport, weights_only):
    reference = batch_norm_net()
    model, optimizer, job, _ = trainer(attach, reference, adamw, transport=transport)
    for step in range(3):
        train(model, optimizer, range(step, step + 1))
        assert job.snapshot(f"after-{step + 1}")[:2] == (f"after-{step + 1}", step + 1)
    loss_of(model, batch(0))

    assert job.restore("after-1", weights_only=weights_only).step == 1
    job.export(tmp_path)
    train(reference, adamw(reference), 1)
    assert_close(loss_of(model.eval(), batch(0)), loss_of(reference.eval(), batch(0)))
    assert_close(
        safetensors.torch.load_file(tmp_path / "model.safetensors"), reference.state_dict()
    )
    assert job.step == optimizer.state_dict()["state"][0]["step"] == (3 if weights_only else 1)


def test_missing_snapshot_is_named_and_training_goes_on(attach):
    model, optimizer, job, _ = trainer(attach, mlp())
    loss_of(model, batch(0)).backward()
    with pytest.raises(paramd.Error, match="nowhere"):
        job.restore("nowhere")
    optimizer.step()
    assert job.step == 1


def test_export_converts_the_dtype(attach, tmp_path):
    reference = mlp()
    job = trainer(attach, reference, dtype=torch.bfloat16).job
    for dtype in (torch.float32, torch.float16):
        job.export(tmp_path / str(dtype), dtype=dtype)
        exported = safetensors.torch.load_file(tmp_path / str(dtype) / "model.safetensors")
        assert_equal(exported, copy.deepcopy(reference).to(dtype).state_dict())


def test_a_save_has_the_buffers_that_were_changed_between_steps(attach, tmp_path):
    model, optimizer, job, _ = trainer(attach, batch_norm_net())
    train(model, optimizer, 1)
    loss_of(model, batch(1))
    calibrated = model[1].running_mean.clone()
    job.snapshot("calibrated")
    loss_of(model, batch(2)).backward()  # What this does to them belongs to the next step.
    job.export(tmp_path)
    exported = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert_equal(exported["1.running_mean"], calibrated)
    optimizer.step()
    job.restore("calibrated")
    assert_equal(model[1].running_mean, calibrated)

    reader = batch_norm_net()
    reading = attach(reader, resume=True)
    loss_of(reader, batch(3))
    with pytest.raises(paramd.Error, match=r"would lack this process's changes to buffer '1\."):
        reading.export(tmp_path)


def test_resume_on_other_numbers_of_trainers_and_shards(attach, tmp_path):
    reference = wide_mlp()
    plain = adamw(reference, lr=1e-3)
    for step, world_size, shards in [(0, 2, 2), (3, 3, 1), (6, 1, 3)]:
        with paramd.LocalCluster(shards, tmp_path) as cluster:
            model = reference if step == 0 else wide_mlp()
            team = trainers(
                attach,
                model,
                lambda model: adamw(model, lr=1e-3),
                world_size,
                address=cluster.address,
                resume=True,
            )
            assert team[-1].job.step == step
            train_together(team, range(step, step + 3))
            train(reference, plain, range(step, step + 3))
            actual = team[0].job.state_dict(), team[0].optimizer.state_dict()["state"]
            expected = reference.state_dict(), plain.state_dict()["state"]
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
            for each in team:
                each.job.close()


@pytest.mark.parametrize("transport", ["grpc", "shm"])
def test_all_ranks_may_make_the_same_calls_at_their_own_pace(attach, transport):
    reference = batch_norm_net().eval()
    others = [batch_norm_net().state_dict() for _ in range(8)]
    team = trainers(attach, reference, world_size=3, transport=transport)

    def run(each):
        for number, state in enumerate(others):
            each.job.load_state_dict(state)
            train(each.model, each.optimizer, 1, each.rank, 3)
            each.job.snapshot(f"round-{number}")
            train(each.model, each.optimizer, range(7, 8), each.rank, 3)
            each.job.restore(f"round-{number}")
            train(each.model, each.optimizer, range(1, 2), each.rank, 3)

    in_threads(run, team)
    reference.load_state_dict(others[-1])
    train(reference, sgd(reference), 2)
    assert team[0].job.step == 16
    assert_matches(team[0].job, reference)


def test_all_ranks_may_load_the_model_and_then_the_optimizer(attach):
    reference = mlp()
    plain = adamw(reference)
    train(reference, plain, 2)
    team = trainers(attach, mlp(), adamw)
    for each in team:
        each.model.load_state_dict(reference.state_dict())
        each.optimizer.load_state_dict(plain.state_dict())
        loss_of(each.model, batch(0, each.rank, 2)).backward()
    in_threads(lambda each: each.optimizer.step(), team)
    train(reference, plain, 1)
    assert_matches(team[0].job, reference)


def test_earlier_weights_can_be_written_again(attach):
    first, second = trainers(attach, mlp())
    earlier, later = mlp(), mlp()
    first.job.load_state_dict(earlier.state_dict())
    first.job.load_state_dict(later.state_dict())
    second.job.load_state_dict(earlier.state_dict())
    assert_matches(first.job, earlier)


def test_read_only_model_saves_one_step_and_the_latest(attach, tmp_path):
    model, optimizer, job, _ = trainer(attach, mlp())
    reader = mlp()
    reader_job = attach(reader)
    for step in range(2):
        expected = reader_job.state_dict()  # Also waits until the reader has heard of the step.
        state = reader.state_dict()
        state["0.weight"].data_ptr()  # Saving has begun when the next step commits.
        train(model, optimizer, range(step, step + 1))
        torch.save(state, tmp_path / "saved")
        assert_equal(torch.load(tmp_path / "saved"), expected)
    assert job.step == 2


def test_frozen_entries_of_an_outdated_state_dict_share_one_read_of_the_state(attach):
    class Spy:
        reads = 0

        def __getattr__(self, name):
            self.reads += name == "read_state"
            return getattr(job._native, name)

    reference, reader = mlp(), mlp()
    for each in (reference, reader):
        each.requires_grad_(False)[0].requires_grad_(True)
    model, optimizer, _, _ = trainer(attach, reference)
    job = attach(reader)
    saved = reader.state_dict()
    saved["0.weight"].data_ptr()
    train(model, optimizer, 1)
    job.state_dict()  # It learns of the step.
    job._weights.native = spy = Spy()
    for entry in saved.values():
        entry.data_ptr()
    assert spy.reads == 1


def test_write_in_batches_invalidates_once(attach, tmp_path, monkeypatch):
    monkeypatch.setattr(origin, "_BATCH_BYTES", 1)
    model, optimizer, job, _ = trainer(attach, mlp())
    train(model, optimizer, 1)
    wanted, before = mlp().state_dict(), job._weights.generation
    safetensors.torch.save_file(wanted, tmp_path / "model.safetensors")
    job._writer.write_from(origin_of(job._layout, None, tmp_path))
    assert job._weights.generation == before + 1
    assert_equal(job.state_dict(), wanted)


def test_state_dict_sees_another_trainers_write(attach, tmp_path):
    first, second = trainers(attach, mlp())
    earlier = second.model.state_dict()
    torch.save(earlier, tmp_path / "saved")
    written = mlp().state_dict()
    first.job.load_state_dict(written)
    torch.save(second.model.state_dict(), tmp_path / "saved")
    assert_equal(torch.load(tmp_path / "saved"), written)


def test_another_thread_may_read_the_job_while_it_trains(attach):
    reference = mlp()
    model, optimizer, job, _ = trainer(attach, reference)

    def read():
        for _ in range(20):
            job.state_dict()

    in_threads(lambda task: task(), [lambda: train(model, optimizer, 20), read, read])
    train(reference, sgd(reference), 20)
    assert_matches(job, reference)

"""Portable copies of snapshots, and jobs that start at a later step."""

import copy
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_model
from torch import nn
from torch.optim import lr_scheduler

import paramd
from paramd._native import PortableSnapshot
from support import (
    adamw,
    assert_close,
    assert_equal,
    batch,
    batch_norm_net,
    loss_of,
    mlp,
    sgd,
    train,
    trainer,
    wide_mlp,
)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A cluster of another size than the one that imports, and its snapshot directory."""
    folder = tmp_path_factory.mktemp("source")
    with paramd.LocalCluster(3, data_dir=folder) as cluster:
        yield cluster, next(folder.rglob("jobs")).parent


@pytest.fixture
def saved(source, attach, job_name, tmp_path):
    """Trains a copy of the model for some steps, and gives its trainer and its portable copy."""
    cluster, snapshot_dir = source

    def saved(model, make_optimizer=adamw, steps=3, weights_only=False, **options):
        first = trainer(attach, model, make_optimizer, address=cluster.address, **options)
        train(first.model, first.optimizer, steps)
        first.job.snapshot("Saved/1", weights_only=weights_only)
        PortableSnapshot.copy(snapshot_dir, job_name, "Saved/1", tmp_path / "checkpoint" / "paramd")
        return first, tmp_path / "checkpoint" / "paramd"

    return saved


def pool_file(folder, kind="trainable"):
    return max(folder.rglob(f"{kind}-*.safetensors"), key=lambda path: path.stat().st_size)


def flip_last_bit(path):
    """In a new file, since the old one may be a link."""
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.unlink()
    path.write_bytes(content)


def mixed_model():
    """With tied, frozen, integer, empty and unused parameters, and buffers."""
    model = nn.Sequential(batch_norm_net(), nn.Linear(4, 4), nn.Linear(4, 4))
    model[2].weight = model[1].weight
    model[0][0].requires_grad_(False)
    model[2].table = nn.Parameter(torch.randint(9, (3,)), requires_grad=False)
    model.empty = nn.Parameter(torch.ones(0, 2))
    model.unused = nn.Parameter(torch.randn(()))
    return model


@pytest.mark.parametrize(
    ("make_model", "make_optimizer", "dtype"),
    [
        (wide_mlp, adamw, torch.bfloat16),
        (mixed_model, adamw, None),
        (mixed_model, lambda model: sgd(model, momentum=0.9), None),
        (mlp, sgd, None),
        (mlp, lambda model: torch.optim.Adagrad(model.parameters()), None),
    ],
)
def test_a_copy_goes_on_as_the_job_does(saved, attach, make_model, make_optimizer, dtype):
    first, folder = saved(make_model(), make_optimizer, dtype=dtype)
    second = trainer(attach, make_model(), make_optimizer, weights=folder, dtype=dtype)
    assert second.job.step == 3
    for _ in range(2):
        assert_equal(second.job.state_dict(masters=True), first.job.state_dict(masters=True))
        assert_equal(second.optimizer.state_dict()["state"], first.optimizer.state_dict()["state"])
        for each in (first, second):
            train(each.model, each.optimizer, range(3, 5))


def test_an_imported_job_is_not_joined_by_accident(saved, attach):
    _, folder = saved(mlp())
    trainer(attach, mlp(), adamw, weights=folder)
    with pytest.raises(paramd.Error, match="created at step 3, not 0; pass resume=True"):
        trainer(attach, mlp(), adamw)
    assert trainer(attach, mlp(), adamw, resume=True).job.step == 3


def test_a_copy_is_linked_and_outlives_its_job(saved, source, attach, job_name):
    first, folder = saved(mlp())
    assert pool_file(folder).stat().st_nlink == 2
    assert os.listdir(folder.parent) == ["paramd"]
    expected = first.job.state_dict()
    shutil.rmtree(source[1] / "jobs" / job_name / "files")
    save_model(mlp(), folder.parent / "model.safetensors")
    second = trainer(attach, mlp(), adamw, weights=folder.parent)
    assert second.job.step == 3
    assert_equal(second.job.state_dict(), expected)


def test_a_copy_to_another_file_system_is_checked(saved, source, attach, job_name):
    first, folder = saved(wide_mlp())
    with tempfile.TemporaryDirectory(dir="/dev/shm") as far:
        if os.stat(far).st_dev == folder.stat().st_dev:
            pytest.skip("there is only one file system")
        PortableSnapshot.copy(source[1], job_name, "Saved/1", Path(far, "copy"))
        assert pool_file(Path(far)).stat().st_nlink == 1
        job = attach(wide_mlp(), weights=f"{far}/copy")
        assert_equal(job.state_dict(), first.job.state_dict())

        flip_last_bit(path := pool_file(source[1] / "jobs" / job_name))
        with pytest.raises(paramd.Error, match=f"{path.name} is damaged"):
            PortableSnapshot.copy(source[1], job_name, "Saved/1", Path(far, "second"))
        assert os.listdir(far) == ["copy"]


def test_a_failed_copy_leaves_nothing(saved, source, job_name):
    _, folder = saved(mlp())
    with pytest.raises(paramd.Error, match="paramd exists already"):
        PortableSnapshot.copy(source[1], job_name, "Saved/1", folder)
    with pytest.raises(paramd.Error, match=r"has no snapshot 'other': there is no "):
        PortableSnapshot.copy(source[1], job_name, "other", folder.with_name("second"))
    (path := pool_file(source[1] / "jobs" / job_name)).unlink()
    with pytest.raises(paramd.Error, match=f"{path.name} is missing"):
        PortableSnapshot.copy(source[1], job_name, "Saved/1", folder.with_name("second"))
    assert os.listdir(folder.parent) == ["paramd"]


def test_damage_is_named_and_only_the_creator_reads_values(saved, attach):
    _, folder = saved(mixed_model())
    save_model(mixed_model(), folder.parent / "model.safetensors")
    trainer(attach, mixed_model(), adamw, weights=folder, name="exists")

    def refused(message):
        with pytest.raises(paramd.Error, match=message):
            trainer(attach, mixed_model(), adamw, weights=folder.parent)

    flip_last_bit(path := pool_file(folder, "frozen"))
    refused(f"{path.name} is damaged: its checksum")
    assert trainer(attach, mixed_model(), adamw, weights=folder, name="exists").job.step == 3
    path.write_bytes(path.read_bytes()[:-1])
    refused(f"{path.name} is truncated")
    path.unlink()
    refused(f"{path.name} is missing")
    flip_last_bit(folder / "paramd-snapshot.json")
    refused("paramd-snapshot.json is damaged")
    (folder / "paramd-snapshot.json").unlink()
    refused("paramd-snapshot.json: No such file")


def test_a_snapshot_from_before_the_first_step(saved, attach):
    reference = mlp()
    _, folder = saved(reference, steps=0)
    second = trainer(attach, mlp(), adamw, weights=folder)
    train(second.model, second.optimizer, 2)
    train(reference, adamw(reference), 2)
    assert_close(second.job.state_dict(), reference.state_dict())


def test_a_weights_only_snapshot_serves_only_readers(saved, attach):
    first, folder = saved(mlp(), weights_only=True)
    with pytest.raises(paramd.Error, match="is a weights-only snapshot"):
        trainer(attach, mlp(), adamw, weights=folder)
    job = attach(mlp(), weights=folder, dtype=torch.bfloat16)
    assert job.step == 0
    assert_equal(job.state_dict(), {k: x.bfloat16() for k, x in first.job.state_dict().items()})


def test_another_optimizer_or_model_is_refused(saved, attach):
    _, folder = saved(mixed_model())
    with pytest.raises(paramd.Error, match="has the state of adam, but the optimizer is sgd"):
        trainer(attach, mixed_model(), sgd, weights=folder)
    model = mixed_model()
    model[2].table = nn.Parameter(torch.ones(3))
    with pytest.raises(paramd.Error, match=r"'2\.table' is int64 in .* but float32 in the model"):
        trainer(attach, model, adamw, weights=folder)
    model = mixed_model()
    model.extra = nn.Parameter(torch.ones(3), requires_grad=False)
    with pytest.raises(paramd.Error, match="has no tensor 'extra'"):
        trainer(attach, model, adamw, weights=folder)


def test_freezing_and_thawing_match_torch(saved, attach):
    reference, model = mlp(), mlp()
    reference[0].requires_grad_(False)
    _, folder = saved(reference)
    optimizer = adamw(reference)
    train(reference, optimizer, 3)
    for each in (reference, model):
        each[0].requires_grad_(True)
        each[2].bias.requires_grad_(False)
    second = trainer(attach, model, adamw, weights=folder)
    train(second.model, second.optimizer, range(3, 6))
    train(reference, optimizer, range(3, 6))
    assert_close(second.job.state_dict(), reference.state_dict())


def chained(optimizer):
    return {
        "decay": lr_scheduler.ExponentialLR(optimizer, 0.9),
        "drops": lr_scheduler.StepLR(optimizer, 2, 0.5),
    }


def one_cycle(optimizer):
    return {"cycle": lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)}


def settings_of(optimizer):
    return [(group["lr"], group["betas"]) for group in optimizer.param_groups]


@pytest.mark.parametrize("make_schedulers", [chained, one_cycle])
def test_the_first_step_is_a_place_to_return_to(saved, attach, make_schedulers):
    """As after the loss of a shard, when the job has no later snapshot."""
    _, folder = saved(mlp())
    plain = adamw(mlp())
    schedulers, expected = make_schedulers(plain), []
    for _ in range(6):
        expected.append(settings_of(plain))
        plain.step()
        for scheduler in schedulers.values():
            scheduler.step()

    model, counter = mlp(), nn.BatchNorm1d(1)
    optimizer = adamw(model)
    schedulers, before = make_schedulers(optimizer), copy.deepcopy(counter.state_dict())
    job = attach(model, optimizer, weights=folder, stateful=schedulers | {"counter": counter})
    draws = []
    for _ in range(2):
        assert job.step == 3
        assert_equal(counter.state_dict(), before)
        draws.append(torch.rand(3))
        for step in range(3, 6):
            assert settings_of(optimizer) == expected[step]
            counter.num_batches_tracked += 1
            train(model, optimizer, range(step, step + 1))
            for scheduler in schedulers.values():
                scheduler.step()
        job.restore("auto-3")
    assert_equal(*draws)


def test_slots_start_at_the_first_step(saved, attach):
    _, folder = saved(mlp())
    model = mlp()
    optimizer = adamw(model, lr=1.0)
    stateful = {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.5)}
    job = attach(model, optimizer, weights=folder, stateful=stateful)
    rates = {}
    for slot in job.slots(per_step=1, until_step=6):
        rates[slot.step] = optimizer.param_groups[0]["lr"]
        loss_of(model, batch(slot.step)).backward()
    assert rates == {3: 0.5**3, 4: 0.5**4, 5: 0.5**5}

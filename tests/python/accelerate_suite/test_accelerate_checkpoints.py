"""save_state, load_state and the ways to save a model."""

import pickle
import shutil

import pytest
import torch
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_file, load_model
from torch import nn

import paramd
from loops import Loop, assert_close, decay, loader, seeded, weights_of
from paramd import _native
from paramd._frameworks.names import cluster_address
from support import adamw, batch_norm_net, mlp


def noisy_net():
    """With buffers, random numbers and tied weights."""
    model = nn.Sequential(batch_norm_net(), nn.Dropout(0.3), nn.Linear(4, 4), nn.Linear(4, 4))
    model[3].weight = model[2].weight
    return model


def noisy_loop(build, seed=0):
    return Loop.of(build(gradient_accumulation_steps=2), seeded(noisy_net, seed))


@pytest.mark.parametrize("safe_serialization", [True, False])
@pytest.mark.parametrize("where", ["same loop", "restart", "moved", "snapshot in the cluster"])
def test_resumed_loop_ends_as_the_plain_one(make, tmp_path, monkeypatch, where, safe_serialization):
    plain = noisy_loop(make.plain).train(stop=4).train(4).result()
    if where == "snapshot in the cluster":
        monkeypatch.delenv("PARAMD_SNAPSHOT_DIR")
    loop, folder = noisy_loop(make).train(stop=4), tmp_path / "saved"
    loop.accelerator.save_state(folder, safe_serialization=safe_serialization)
    loop.train(4, 8)
    if where == "moved":
        folder = shutil.move(folder, tmp_path / "moved")
    if where != "same loop":
        make.restart(*([f"other-{tmp_path.name}"] if where == "moved" else []))
        loop = noisy_loop(make, seed=1)
    loop.optimizer.param_groups[0]["weight_decay"] = 9.0
    loop.accelerator.load_state(folder)
    assert_close(loop.train(4).result(), plain, 1e-4)


@pytest.mark.parametrize("steps", [0, 2])
def test_loading_a_copy_spares_the_job_that_another_checkpoint_needs(
    make, tmp_path, monkeypatch, steps
):
    noisy_loop(make).train(stop=4).accelerator.save_state(tmp_path / "portable")
    make.restart(f"other-{tmp_path.name}")
    monkeypatch.delenv("PARAMD_SNAPSHOT_DIR")
    loop = noisy_loop(make, seed=1).train(stop=steps)
    loop.accelerator.save_state(tmp_path / "named")
    saved = weights_of(loop.model)
    loop.accelerator.load_state(tmp_path / "portable")
    loop.accelerator.load_state(tmp_path / "named")
    assert_close(weights_of(loop.model), saved, 0)


@pytest.mark.parametrize("own_snapshot", ["best", "auto-best", None])
def test_loading_a_copy_deletes_the_old_job_unless_the_script_took_a_snapshot(
    make, tmp_path, monkeypatch, own_snapshot
):
    noisy_loop(make).train(stop=4).accelerator.save_state(tmp_path / "portable")
    make.restart(f"other-{tmp_path.name}")
    monkeypatch.delenv("PARAMD_SNAPSHOT_DIR")
    loop = noisy_loop(make, seed=1).train(stop=2)
    old = loop.accelerator.job_of(loop.model)
    if own_snapshot:
        old.snapshot(own_snapshot)
    loop.accelerator.load_state(tmp_path / "portable")
    kept = _native.snapshot_names(cluster_address(), old.name)
    assert kept == (["auto-0", own_snapshot] if own_snapshot else [])


def test_plain_checkpoint_loads_even_over_one_of_ours(make, tmp_path):
    noisy_loop(make, seed=2).train(stop=2).accelerator.save_state(tmp_path)
    plain = noisy_loop(make.plain).train(stop=4)
    plain.accelerator.save_state(tmp_path)
    expected = plain.train(4).result()
    ours = noisy_loop(make, seed=1)
    ours.accelerator.load_state(tmp_path)
    assert_close(ours.train(4).result(), expected, 1e-4)


def test_plain_accelerate_reads_the_model_but_does_not_resume(make, tmp_path):
    ours = noisy_loop(make).train()
    ours.accelerator.save_state(tmp_path)
    model = noisy_net()
    load_model(model, tmp_path / "model.safetensors")
    assert_close(weights_of(model), weights_of(ours.model), 0)
    with pytest.raises(pickle.UnpicklingError, match="LoadThisCheckpointUnderParamdRun"):
        noisy_loop(make.plain).accelerator.load_state(tmp_path)


def test_checkpoint_that_was_cut_short_is_refused(make, tmp_path):
    loop = Loop.of(make()).train(stop=1)
    loop.accelerator.save_state(tmp_path)
    loop.train(1, 2)
    failing = loop.accelerator.register_save_state_pre_hook(lambda *_: 1 / 0)
    with failing, pytest.raises(ZeroDivisionError):
        loop.accelerator.save_state(tmp_path)
    with pytest.raises(paramd.Error, match="not a whole checkpoint"):
        loop.accelerator.load_state(tmp_path)


def checkpoint_steps(loop):
    snapshots = loop.accelerator.job_of(loop.model).snapshots()
    return [each.step for each in snapshots if each.name.startswith("checkpoint")]


def test_overwritten_checkpoint_loses_its_snapshot_unless_a_copy_needs_it(
    make, tmp_path, monkeypatch
):
    monkeypatch.delenv("PARAMD_SNAPSHOT_DIR")
    loop = Loop.of(make())
    for index in range(4):
        loop.train(index, index + 1).accelerator.save_state(tmp_path / "last")
        loop.accelerator.save_state(output_dir=tmp_path / "last")
        if index == 1:
            shutil.copytree(tmp_path / "last", tmp_path / "best")
            best = weights_of(loop.model)
    assert checkpoint_steps(loop) == [2, 4]
    loop.accelerator.load_state(tmp_path / "best")
    assert_close(weights_of(loop.model), best, 0)


def test_copy_in_the_project_keeps_the_snapshot_of_a_rotated_checkpoint(
    make, tmp_path, monkeypatch
):
    monkeypatch.delenv("PARAMD_SNAPSHOT_DIR")
    project = ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, total_limit=1)
    loop = Loop.of(make(project_config=project))
    loop.train(0, 1).accelerator.save_state()
    shutil.copytree(tmp_path / "checkpoints" / "checkpoint_0", tmp_path / "best")
    best = weights_of(loop.model)
    for index in range(1, 4):
        loop.train(index, index + 1).accelerator.save_state()
    assert checkpoint_steps(loop) == [1, 4]
    loop.accelerator.load_state(tmp_path / "best")
    assert_close(weights_of(loop.model), best, 0)


def test_no_snapshot_is_deleted_beside_a_copy_that_cannot_be_read(
    make, tmp_path, monkeypatch, caplog
):
    monkeypatch.delenv("PARAMD_SNAPSHOT_DIR")
    loop = Loop.of(make())
    loop.train(0, 1).accelerator.save_state(tmp_path / "last")
    shutil.copytree(tmp_path / "last", tmp_path / "best")
    (tmp_path / "best" / "paramd.json").write_text("")
    loop.train(1, 2).accelerator.save_state(tmp_path / "last")
    assert checkpoint_steps(loop) == [1, 2]
    assert f"snapshots stay: cannot read {tmp_path / 'best'}" in caplog.text


@pytest.mark.parametrize("has_copies", [True, False])
def test_checkpoints_rotate_with_their_snapshots(make, tmp_path, monkeypatch, has_copies):
    if not has_copies:
        monkeypatch.delenv("PARAMD_SNAPSHOT_DIR")

    def project():
        return ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, total_limit=2)

    loop = Loop.of(make(project_config=project()))
    for index in range(4):
        loop.train(index, index + 1).accelerator.save_state()
    kept = sorted(folder.name for folder in (tmp_path / "checkpoints").iterdir())
    assert kept == ["checkpoint_2", "checkpoint_3"]
    assert checkpoint_steps(loop) == ([4] if has_copies else [3, 4])
    expected = loop.train(4).result()
    make.restart()
    loop = Loop.of(make(project_config=project()))
    loop.accelerator.load_state()
    assert_close(loop.train(4).result(), expected, 0)


def test_hooks_may_save_the_model_their_own_way(make, tmp_path):
    def save(models, weights, folder):
        weights.pop()
        torch.save(models[0].state_dict(), folder / "own.pt")

    def load(models, folder):
        halved = {key: x / 2 for key, x in torch.load(f"{folder}/own.pt").items()}
        models.pop().load_state_dict(halved)

    def run(accelerator, folder):
        accelerator.register_save_state_pre_hook(save)
        accelerator.register_load_state_pre_hook(load)
        loop = Loop.of(accelerator).train(stop=3)
        accelerator.save_state(folder)
        assert not (folder / "model.safetensors").exists()
        loop.train(3, 5).accelerator.load_state(folder)
        return loop.train(3).result()

    assert_close(run(make(), tmp_path / "ours"), run(make.plain(), tmp_path / "plain"))


def test_several_models_and_optimizers_resume(make, tmp_path):
    def prepare(accelerator, seed):
        alone = Loop.of(accelerator, seeded(mlp, seed))
        teacher = accelerator.prepare(mlp())
        both = nn.Sequential(mlp(), nn.Linear(4, 4))
        optimizer = adamw(both)
        *_, optimizer, data, scheduler = accelerator.prepare(
            *both, optimizer, loader(), decay(optimizer)
        )
        return [alone, Loop(accelerator, both, optimizer, data, scheduler)], teacher

    loops, teacher = prepare(make(), 0)
    for loop in loops:
        loop.train(stop=3)
    loops[0].accelerator.save_state(tmp_path)
    expected = [loop.train(3).result() for loop in loops], weights_of(teacher)
    make.restart()
    loops, teacher = prepare(make(), 1)
    loops[0].accelerator.load_state(tmp_path)
    assert_close(([loop.train(3).result() for loop in loops], weights_of(teacher)), expected, 0)


def test_saved_models_are_the_plain_ones(make, tmp_path):
    def run(build, folder):
        loop = noisy_loop(build).train()
        accelerator, model = loop.accelerator, loop.model
        accelerator.save_model(model, folder)
        accelerator.save(accelerator.get_state_dict(model), folder / "state.pt")
        torch.save(accelerator.unwrap_model(model), folder / "whole.pt")
        whole = torch.load(folder / "whole.pt", weights_only=False)
        return (
            load_file(folder / "model.safetensors"),
            torch.load(folder / "state.pt"),
            whole.state_dict(),
        )

    assert_close(run(make, tmp_path / "ours"), run(make.plain, tmp_path / "plain"), 1e-4)

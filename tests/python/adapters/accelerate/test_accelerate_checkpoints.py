"""save_state, load_state and the ways to save a model."""

import copy
import json
import pickle
import shutil
from unittest import mock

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
@pytest.mark.parametrize("where", ["same loop", "restart", "moved", "downloaded"])
def test_resumed_loop_ends_as_the_plain_one(make, tmp_path, monkeypatch, where, safe_serialization):
    plain = noisy_loop(make.plain).train(stop=4).train(4).result()
    if where == "downloaded":
        monkeypatch.delenv("PARAMD_SNAPSHOT_DIR")
    loop, folder = noisy_loop(make).train(stop=4), tmp_path / "saved"
    loop.accelerator.save_state(folder, safe_serialization=safe_serialization)
    loop.train(4, 8)
    if where == "moved":
        folder = shutil.move(folder, tmp_path / "moved")
    if where != "same loop":
        make.restart(*([] if where == "restart" else [f"other-{tmp_path.name}"]))
        loop = noisy_loop(make, seed=1)
    loop.optimizer.param_groups[0]["weight_decay"] = 9.0
    loop.accelerator.load_state(folder)
    assert_close(loop.train(4).result(), plain, 1e-4)


def test_checkpoint_without_a_copy_goes_on_in_its_job_and_keeps_its_snapshot(make, tmp_path):
    loop = noisy_loop(make).train(stop=4)
    loop.accelerator.save_state(tmp_path / "named")
    saved, job = weights_of(loop.model), loop.accelerator.job_of(loop.model)
    job.snapshot("checkpoint-2-0123abcd")
    shutil.rmtree(tmp_path / "named" / "paramd")
    record = tmp_path / "named" / "paramd.json"
    named = {"snapshot": "checkpoint-2-0123abcd", "snapshot_dir": None}
    record.write_text(json.dumps(json.loads(record.read_text()) | named))
    for _ in range(2):
        loop.train(4, 6).accelerator.save_state(tmp_path / "later")
        make.restart(f"other-{tmp_path.name}")
        loop = noisy_loop(make, seed=1)
        loop.accelerator.load_state(tmp_path / "named")
        assert_close(weights_of(loop.model), saved, 0)


@pytest.mark.parametrize("own_snapshot", ["best", "auto-best", None])
def test_loading_a_copy_deletes_the_old_job_unless_the_script_took_a_snapshot(
    make, tmp_path, own_snapshot
):
    noisy_loop(make).train(stop=4).accelerator.save_state(tmp_path / "portable")
    make.restart(f"other-{tmp_path.name}")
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


class Killed(Exception):
    pass


@pytest.mark.parametrize("is_automatic", [False, True])
@pytest.mark.parametrize(
    ("function", "step"),
    [("accelerate.accelerator.save_custom_state", 1), ("pathlib.Path.rmdir", 2)],
    ids=["while writing", "while moving"],
)
def test_a_kill_in_save_state_leaves_a_whole_checkpoint(
    make, tmp_path, is_automatic, function, step
):
    def build():
        project = ProjectConfiguration(tmp_path, None, is_automatic, total_limit=1)
        loop = Loop.of(make(project_config=project), seeded(noisy_net))
        loop.accelerator.register_for_checkpointing(nn.Identity())
        return loop

    folder, loop = None if is_automatic else tmp_path / "state", build()
    loop.train(stop=1).accelerator.save_state(folder)
    loop.train(1, 2)
    with mock.patch(function, side_effect=Killed), pytest.raises(Killed):
        loop.accelerator.save_state(folder)
    make.restart()
    loop = build()
    loop.accelerator.load_state(folder)
    assert loop.accelerator.job_of(loop.model).step == loop.scheduler.scheduler.last_epoch == step


def test_a_first_checkpoint_that_was_cut_short_is_refused(make, tmp_path):
    loop = Loop.of(make()).train(stop=1)
    failing = loop.accelerator.register_save_state_pre_hook(lambda *_: 1 / 0)
    with failing, pytest.raises(ZeroDivisionError):
        loop.accelerator.save_state(tmp_path)
    with pytest.raises(paramd.Error, match="not a whole checkpoint"):
        loop.accelerator.load_state(tmp_path)


def test_a_restarted_loop_goes_on_from_a_checkpoint_or_stops(make, ctl, tmp_path):
    plain = Loop.of(make.plain()).train(stop=2).train(2).result()
    loop = Loop.of(make()).train(stop=2)
    loop.accelerator.save_state(tmp_path)
    earlier = loop.train(2, 5).accelerator.job_of(loop.model).name
    for _ in range(2):
        make.restart()
        with pytest.raises(paramd.Error, match=f"job '{earlier}' to step 5.*load_state"):
            Loop.of(make()).train()
    make.restart()
    loop = Loop.of(make())
    loop.accelerator.load_state(tmp_path)
    loop.train(2, 4)
    assert ctl.job(earlier)["step"] == 5
    assert_close(loop.train(4).result(), plain)
    assert ctl.job(earlier) is None


def test_a_restarted_loop_may_load_a_checkpoint_of_its_own(make):
    loop = Loop.of(make()).train(stop=2)
    parts = ("model", "optimizer", "scheduler")
    saved = {part: copy.deepcopy(getattr(loop, part).state_dict()) for part in parts}
    expected = loop.train(2).result()
    make.restart()
    loop = Loop.of(make())
    for part, state in saved.items():
        getattr(loop, part).load_state_dict(state)
    assert_close(loop.train(2).result(), expected)


def checkpoint_steps(loop):
    snapshots = loop.accelerator.job_of(loop.model).snapshots()
    return [each.step for each in snapshots if each.name.startswith("checkpoint")]


def test_a_copy_of_an_overwritten_checkpoint_needs_no_snapshot(make, tmp_path, monkeypatch):
    monkeypatch.delenv("PARAMD_SNAPSHOT_DIR")
    loop = Loop.of(make())
    for index in range(3):
        loop.train(index, index + 1).accelerator.save_state(output_dir=tmp_path / "last")
        if index == 1:
            shutil.copytree(tmp_path / "last", tmp_path / "best")
            best = weights_of(loop.model)
    assert checkpoint_steps(loop) == [3]
    loop.accelerator.load_state(tmp_path / "best")
    assert_close(weights_of(loop.model), best, 0)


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
    assert checkpoint_steps(loop) == [4]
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

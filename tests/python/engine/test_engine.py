"""The engine of deepspeed.initialize, beside a plain loop."""

import argparse
import copy
import itertools
import types

import pytest
import torch
from torch import nn

import paramd
from loops import seeded, weights_of
from outages import KILLS, cause_outage
from paramd._engine import access, checkpoints, loop, utilities
from paramd._engine.generators import generators
from support import ADAM_EPS, adamw, assert_close, assert_equal, batch, loss_of, mlp, sgd, train

TWICE = {"gradient_accumulation_steps": 2, "zero_optimization": {"stage": 3}}


@pytest.fixture
def make(initialize):
    def make(config=TWICE, seed=0, optimizer=adamw):
        model = seeded(seed=seed)
        return initialize(config, model=model, optimizer=optimizer(model))[0]

    return make


def run(engine, steps):
    for step in steps:
        for part in range(2):
            engine.backward(loss_of(engine, batch(step, part, 2)))
            engine.step()
            engine.optimizer.zero_grad()


def plainly(steps, optimizer=adamw):
    model = seeded()
    train(model, optimizer(model), steps)
    return model.state_dict()


@pytest.mark.parametrize("adam", [utilities.FusedAdam, utilities.DeepSpeedCPUAdam])
def test_deepspeeds_adams_run_on_the_shards(make, adam):
    def of(kind):
        return lambda model: kind(model.parameters(), lr=0.01, eps=ADAM_EPS, weight_decay=0.1)

    engine = make(optimizer=of(adam))
    run(engine, range(3))
    assert engine._managed.job._optimizers.kind == "adam"
    assert_close(weights_of(engine.module), plainly(3, of(torch.optim.AdamW)))


@pytest.mark.parametrize("way", ["boundary", "unmanaged", "batch size"])
def test_the_script_may_decide_when_a_step_ends(make, way):
    engine = make({"managed_gradient_accumulation": way != "unmanaged"})
    if way == "batch size":
        engine.set_train_batch_size(4)
    for step in range(2):
        for part in range(2):
            if way == "boundary":
                engine.set_gradient_accumulation_boundary(part == 1)
            engine.backward(loss_of(engine, batch(step, part, 2)) / 2, scale_wrt_gas=False)
            if way != "unmanaged" or part == 1:
                engine.step()
    assert engine.global_steps == 2
    assert_close(weights_of(engine.module), plainly(2))


def test_two_engines_train_against_each_other(initialize):
    def loop_of(maker, judge, backward, step):
        for number in range(3):
            for model, sign in ((judge, 1), (maker, -1)):
                model.zero_grad()
                made = maker(batch(number)[:, :8])
                backward(model, sign * judge(made.detach() if sign > 0 else made).mean())
                step(model)

    plain = mlp(), nn.Linear(4, 1)
    engines = [initialize(model=x, optimizer=sgd(x))[0] for x in copy.deepcopy(plain)]
    loop_of(*engines, lambda engine, loss: engine.backward(loss), lambda engine: engine.step())
    loop_of(*plain, lambda _, loss: loss.backward(), lambda model: sgd(model).step())
    assert_close([weights_of(x.module) for x in engines], list(map(weights_of, plain)))


def test_checkpoints_have_tags_and_client_states(make, start_anew, tmp_path):
    first = make()
    assert first.load_checkpoint(tmp_path) == (None, None)
    run(first, range(1))
    first.save_checkpoint(tmp_path, "last")
    run(first, range(1, 2))
    first.save_checkpoint(tmp_path, "last", {"args": argparse.Namespace(epoch=3)})
    run(first, range(2, 3))
    first.save_checkpoint(tmp_path, save_latest=False)
    assert first.load_checkpoint(tmp_path)[1] == {"args": argparse.Namespace(epoch=3)}
    assert first.global_steps == 2

    start_anew("another-run")
    second = make(seed=1)
    second.load_checkpoint(tmp_path, "global_step3")
    run(first, range(2, 4))
    run(second, range(3, 4))
    for engine in (first, second):
        assert (engine.global_steps, engine.global_samples) == (4, 16)
        assert_close(weights_of(engine.module), plainly(4))
    assert_close(checkpoints.get_fp32_state_dict_from_zero_checkpoint(tmp_path), plainly(2))
    with pytest.raises(paramd.Error, match="absent is not a checkpoint"):
        first.load_checkpoint(tmp_path, "absent")


@pytest.mark.parametrize(
    ("options", "steps"), [({"load_module_only": True}, 0), ({"load_optimizer_states": False}, 2)]
)
def test_a_checkpoint_may_be_loaded_without_its_optimizer(make, tmp_path, options, steps):
    first, second = make(), make(seed=1)
    run(first, range(2))
    first.save_checkpoint(tmp_path)
    second.load_checkpoint(tmp_path, **options)
    assert second.global_steps == steps
    assert second.optimizer.state_dict()["state"] == {}
    assert_equal(weights_of(second.module), weights_of(first.module))


def test_a_model_with_a_new_head_loads_the_weights_that_both_have(make, initialize, tmp_path):
    first = make()
    run(first, range(1))
    first.save_checkpoint(tmp_path)
    model = seeded(seed=1).append(nn.Linear(4, 1))
    expected = weights_of(model) | weights_of(first.module)
    second = initialize(TWICE, model=model, optimizer=adamw(model))[0]
    with pytest.raises(paramd.Error, match="has no tensor"):
        second.load_checkpoint(tmp_path, load_module_only=True)
    second.load_checkpoint(tmp_path, load_module_strict=False, load_module_only=True)
    assert_equal(second._managed.job.state_dict(), expected)


def test_a_checkpoint_may_be_loaded_in_mid_accumulation(make, tmp_path):
    engine = make()
    run(engine, range(1))
    engine.save_checkpoint(tmp_path)
    engine.backward(loss_of(engine, batch(7)))
    engine.step()
    engine.load_checkpoint(tmp_path)
    run(engine, range(1, 3))
    assert_close(weights_of(engine.module), plainly(3))


@pytest.mark.parametrize(
    "load", ["after a restart", "in a new run", "in mid-run", "of a reused tag"]
)
def test_only_a_restart_restores_the_generators(make, tmp_path, monkeypatch, load):
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0" if load == "in a new run" else "1")
    engine, rows = make(), batch(0)

    def draw(shuffles=0):
        noise = torch.rand(())
        with torch.no_grad():
            loss_of(engine, rows)
        torch.rand(shuffles)
        loss_of(engine, rows)
        return torch.stack([noise, torch.rand(())])

    engine.save_checkpoint(tmp_path, "last")
    unbroken, shuffles = draw(), 3
    if load == "of a reused tag":  # The process dies before it writes that save's own file.
        engine.save_checkpoint(tmp_path, "last")
        unbroken, shuffles = torch.stack([torch.rand(()), torch.rand(())]), 0
    if load != "in mid-run":
        generators.__init__()
    engine.load_checkpoint(tmp_path)
    is_restored = load in ("after a restart", "of a reused tag")
    assert (draw(shuffles) == unbroken).tolist() == [is_restored] * 2


@pytest.mark.parametrize("stage", [1, 2])
def test_from_stage_2_on_zero_grad_leaves_the_step_its_gradients(make, stage):
    engine = make({"zero_optimization": {"stage": stage}})
    engine.backward(loss_of(engine, batch(0)))
    engine.zero_grad()
    engine.step()
    assert_close(weights_of(engine.module), plainly(stage - 1))


def test_gradients_are_averaged_for_the_script_whoever_calls_backward(make):
    seen = []
    for backward in (loop.LoopEngine.backward, lambda _, loss: loss.backward()):
        engine = make(optimizer=sgd)
        bias = engine.module[0].bias
        for part in range(2):
            backward(engine, loss_of(engine, batch(0, part, 2)))
            if part == 1:
                access.safe_set_full_grad(bias, 1 + (gradient := access.safe_get_full_grad(bias)))
            engine.step()
        seen.append([gradient, weights_of(engine.module)])
    assert_close(*seen)


def test_a_repeating_loader_repeats_and_an_empty_one_ends():
    assert list(itertools.islice(utilities.RepeatingLoader([1, 2]), 5)) == [1, 2, 1, 2, 1]
    assert list(utilities.RepeatingLoader([])) == []


def test_experts_that_differ_by_rank_are_refused(attach):
    model = mlp()
    model[0].weight.allreduce = False
    with pytest.raises(paramd.Error, match=r"'0\.weight' is an expert of its rank alone"):
        attach(model, sgd(model), world_size=2)


def test_a_save_that_breaks_off_leaves_the_earlier_one_of_that_tag(make, tmp_path, monkeypatch):
    engine = make()
    run(engine, range(1))
    engine.save_checkpoint(tmp_path, "last")
    run(engine, range(1, 2))
    with monkeypatch.context() as patches, pytest.raises(ZeroDivisionError):
        patches.setattr(checkpoints, "torch", types.SimpleNamespace(save=lambda *_: 1 / 0))
        engine.save_checkpoint(tmp_path, "last")
    engine.load_checkpoint(tmp_path)
    assert_close(weights_of(engine.module), plainly(1))


@pytest.mark.parametrize("is_safe", [False, True])
def test_a_16_bit_run_gives_its_masters_and_its_weights(make, attach, job_name, tmp_path, is_safe):
    engine = make(TWICE | {"bf16": {"enabled": True}})
    run(engine, range(1))
    engine.save_checkpoint(tmp_path)
    engine.save_16bit_model(tmp_path)
    assert_equal(torch.load(tmp_path / "pytorch_model.bin"), weights_of(engine.module))
    masters = engine._managed.job.state_dict(masters=True)
    loaded = checkpoints.load_state_dict_from_zero_checkpoint(mlp(), tmp_path)
    assert_equal(loaded.state_dict(), masters)
    checkpoints.convert_zero_checkpoint_to_fp32_state_dict(
        tmp_path, tmp_path / "fp32", safe_serialization=is_safe
    )
    weights = tmp_path / "fp32" if is_safe else tmp_path
    assert_equal(attach(mlp(), name=f"{job_name}+", weights=weights).state_dict(), masters)


@pytest.mark.parametrize("unreliable", [KILLS], indirect=True)
def test_an_aborted_step_is_computed_again_in_place(unreliable, make, repeats):
    engine = make()
    passes = iter(range(99))
    engine.module[0].weight.register_hook(lambda _: cause_outage() if next(passes) == 3 else None)
    run(engine, range(3))
    assert repeats() == 1
    assert_close(weights_of(engine.module), plainly(3))


def clear_the_module_in_mid_step(engine):
    engine.step()
    engine.module.zero_grad()
    engine.backward(loss_of(engine, batch(0)))


def mix_two_kinds_of_backward(engine):
    loss_of(engine, batch(0)).backward()
    engine.step()


@pytest.mark.parametrize(
    ("deed", "message"),
    [
        (clear_the_module_in_mid_step, "cleared in mid-accumulation"),
        (mix_two_kinds_of_backward, "both from the engine's backward"),
        (lambda engine: engine.optimizer.step(), "call the engine's step"),
        (lambda engine: engine.load_checkpoint(".", custom_load_fn=print), "custom_load_fn"),
    ],
)
def test_what_would_differ_from_deepspeed_is_refused(make, deed, message):
    engine = make(TWICE | {"fp16": {"enabled": True}})
    engine.backward(loss_of(engine, batch(0)))
    with pytest.raises(paramd.Error, match=message):
        deed(engine)


def test_other_names_and_other_parallelism_are_errors_that_name_paramd(initialize):
    engine, optimizer, *_ = initialize(model=mlp())
    assert optimizer is None
    with pytest.raises(paramd.Error, match="has no optimizer"):
        engine.step()
    with pytest.raises(AttributeError, match=r"paramd's stand-in.*'train_batch'"):
        engine.train_batch()
    with pytest.raises(paramd.Error, match="no pipeline, tensor or sequence"):
        initialize(model=mlp(), mesh_param=(1, 2))
    with pytest.raises(ValueError, match="either config= or --deepspeed_config"):
        loop.initialize(model=mlp(), dist_init_required=False)

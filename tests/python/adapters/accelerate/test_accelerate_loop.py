"""Preparing, stepping and clipping, against the same loop on Accelerate's own Accelerator."""

import copy

import pytest
import torch
from torch import nn

import paramd
from loops import CLIP, Loop, assert_close, decay, loader, seeded, weights_of
from paramd.accelerate._accelerator import left_plain
from support import adamw, batch, batch_norm_net, loss_of, sgd


def jobs_of(ctl, run):
    return sorted(
        job["name"] for job in ctl.json("job", "list")["jobs"] if f"{run}-" in job["name"]
    )


@pytest.mark.parametrize("accumulation", [1, 3])
def test_loop_gives_the_plain_weights_and_norms(make, accumulation):
    plain = Loop.of(make.plain(gradient_accumulation_steps=accumulation)).train()
    ours = Loop.of(make(gradient_accumulation_steps=accumulation)).train()
    assert ours.accelerator.job_of(ours.model).step == len(plain.norms)
    assert max(plain.norms) > CLIP
    assert_close(ours.result(), plain.result())
    assert_close(torch.tensor(ours.norms), torch.tensor(plain.norms))


def test_bf16_autocasts_as_without_paramd(make):
    plain = Loop.of(make.plain(mixed_precision="bf16")).train().result()
    assert_close(Loop.of(make(mixed_precision="bf16")).train().result(), plain, 1e-4)


def test_grad_scaler_skips_and_grows_as_without_paramd(make):
    def run(build):
        accelerator = build(mixed_precision="fp16")
        # What Accelerate sets up on a GPU.
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19, growth_interval=3)
        accelerator.native_amp = True
        loop = Loop.of(accelerator).train()
        assert not all(torch.tensor(loop.norms).isfinite())
        return weights_of(loop.model), accelerator.scaler.state_dict(), loop.scheduler.get_last_lr()

    assert_close(run(make), run(make.plain), 1e-3)


@pytest.mark.parametrize("order", ["model first", "optimizer first", "methods"])
def test_model_and_optimizer_may_be_prepared_apart(make, ctl, job_name, order):
    plain = Loop.of(make.plain(), seeded(batch_norm_net)).train().result()
    accelerator, model = make(), seeded(batch_norm_net)
    if order == "optimizer first":
        optimizer = accelerator.prepare(adamw(model))
        model = accelerator.prepare(model)
    elif order == "model first":
        model = accelerator.prepare(model)
        optimizer = accelerator.prepare(adamw(model))
    else:
        model = accelerator.prepare_model(model)
        optimizer = accelerator.prepare_optimizer(adamw(model))
    loop = Loop(accelerator, model, optimizer, *accelerator.prepare(loader(), decay(optimizer)))
    assert_close(loop.train().result(), plain, 1e-4)
    assert jobs_of(ctl, job_name) == [accelerator.job_of(model).name]


@pytest.mark.parametrize("order", ["together", "models first", "one model last"])
def test_one_optimizer_may_train_several_models(make, ctl, job_name, order):
    def run(accelerator):
        first, second = seeded(batch_norm_net), nn.Linear(4, 4)
        optimizer = adamw(nn.Sequential(first, second))
        if order == "models first":
            first, second = accelerator.prepare(first, second)
        elif order == "one model last":
            first, optimizer = accelerator.prepare(first, optimizer)
        first, second, optimizer = accelerator.prepare(first, second, optimizer)
        both = nn.Sequential(first, second)
        loop = Loop(accelerator, both, optimizer, *accelerator.prepare(loader(), decay(optimizer)))
        return loop.train().result()

    accelerator = make()
    ours = run(accelerator)
    assert "1.weight" in accelerator.job_of(accelerator._models[-1]).state_dict()
    assert_close(ours, run(make.plain()), 1e-4)
    assert len(jobs_of(ctl, job_name)) == 1


@pytest.mark.parametrize(
    "clip",
    [
        lambda accelerator, model: accelerator.clip_grad_value_(model.parameters(), 0.01),
        lambda accelerator, model: accelerator.clip_grad_norm_(model.parameters(), 0.1, torch.inf),
        lambda accelerator, model: accelerator.clip_grad_norm_(model[0].parameters(), 0.1),
        lambda _, model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    ],
)
def test_any_clipping_with_two_optimizers_and_a_loose_tensor_is_saved_and_loaded(
    make, tmp_path, clip
):
    def run(accelerator, steps, is_resumed=False):
        model, factor = seeded(), nn.Parameter(torch.ones(()))
        first = torch.optim.RMSprop([*model[0].parameters(), factor], eps=1e-3)
        model, *optimizers = accelerator.prepare(model, first, adamw(model[2]))
        if is_resumed:
            accelerator.load_state(tmp_path)
        for step in steps:
            for part in range(2):
                accelerator.backward(factor * loss_of(model, batch(step, part, 2)))
                clip(accelerator, model)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return weights_of(model), factor.item()

    plain = run(make.plain(), range(4))
    run(accelerator := make(), range(2))
    accelerator.save_state(tmp_path)
    make.restart()
    assert_close(run(make(), range(2, 4), is_resumed=True), plain, 1e-4)


def test_models_with_their_own_optimizers_train_against_each_other(make):
    def run(accelerator):
        maker, judge = seeded(), nn.Linear(4, 1)
        maker, judge, for_maker, for_judge = accelerator.prepare(
            maker, judge, adamw(maker), sgd(judge)
        )
        norms = []
        for step in range(3):
            for model, optimizer, sign in ((judge, for_judge, 1), (maker, for_maker, -1)):
                optimizer.zero_grad()
                made = maker(batch(step)[:, :8])
                accelerator.backward(sign * judge(made.detach() if sign > 0 else made).mean())
                norms.append(accelerator.clip_grad_norm_(model.parameters(), CLIP))
                optimizer.step()
        return weights_of(maker), weights_of(judge), torch.stack(norms)

    assert_close(run(make()), run(make.plain()))


def test_models_without_an_optimizer_get_read_only_jobs(make):
    accelerator, teacher = make(), seeded(seed=1)
    expected = loss_of(teacher, batch(0))
    first, criterion = accelerator.prepare(copy.deepcopy(teacher), nn.MSELoss())
    second = accelerator.prepare_model(teacher, evaluation_mode=True)
    for model in (first, second):
        assert "-reading-" in accelerator.job_of(model).name
        assert_close(loss_of(model, batch(0)), expected)
    assert accelerator.job_of(criterion) is None


def test_new_optimizer_takes_the_model_over(make, ctl, job_name):
    def run(accelerator):
        loop = Loop.of(accelerator).train(stop=3)
        old, loop.optimizer = loop.optimizer, accelerator.prepare(sgd(loop.model))
        return loop.train().result(), old

    plain, _ = run(make.plain())
    ours, old = run(make())
    assert_close(ours, plain)
    assert len(jobs_of(ctl, job_name)) == 1
    with pytest.raises(paramd.Error, match="gone on with another optimizer"):
        old.step()


def test_optimizer_of_loose_tensors_stays_in_the_process(make, caplog):
    accelerator, weight = make(), nn.Parameter(torch.ones(()))
    optimizer = accelerator.prepare(torch.optim.SGD([weight], lr=1))
    accelerator.backward(weight * 4)
    assert accelerator.clip_grad_norm_(weight, 0.5) == 4
    optimizer.step()
    assert weight.item() == pytest.approx(0.5)
    assert "trains without paramd" in caplog.text


def test_model_that_loses_its_job_to_one_that_shares_a_layer_is_warned_of(make, caplog):
    accelerator, model = make(), seeded()
    probe = accelerator.prepare(nn.Sequential(model[0], nn.Linear(16, 1, bias=False)))
    Loop.of(accelerator, model)
    assert "prepare it after this one" in caplog.text
    with pytest.raises(paramd.Error, match="closed"):
        probe(torch.ones(8))


def test_model_prepared_later_follows_the_layer_that_it_shares(make):
    def run(accelerator):
        loop = Loop.of(accelerator)
        probe = accelerator.prepare(nn.Sequential(loop.model[0], nn.Linear(16, 1, bias=False)))
        loop.train()
        return {"output": probe(torch.ones(8)).detach()}

    assert_close(run(make()), run(make.plain()))


def test_accelerator_that_is_left_plain_makes_no_job(make, monkeypatch):
    plain = Loop.of(make.plain()).train().result()
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with left_plain():
        accelerator = make()
    loop = Loop.of(accelerator).train()
    assert accelerator.job_of(loop.model) is None
    assert accelerator.state.deepspeed_plugin is None
    assert_close(loop.result(), plain, 0)
    assert accelerator.free_memory(loop) == [None]


def test_a_loop_may_set_rates_skip_steps_and_clip_twice(make):
    def run(accelerator):
        loop, norms = Loop.of(accelerator), []
        for step, clear in enumerate([None, loop.optimizer.zero_grad, loop.model.zero_grad, None]):
            loop.backward(batch(step))
            both = [loop.clip(0.4), loop.clip(0.2)]
            loop.optimizer.param_groups[0]["lr"] = 0.1 * (step + 1)
            if clear is None:
                loop.optimizer.step()
                norms += both
            (clear or loop.optimizer.zero_grad)()
        loop.backward()
        loop.optimizer.step()  # Not clipped.
        return weights_of(loop.model), torch.stack(norms)

    assert_close(run(make()), run(make.plain()))


def test_step_whose_norm_is_not_finite_may_be_left_out(make):
    def run(accelerator):
        loop = Loop.of(accelerator)
        for step, factor in enumerate([1, torch.nan, 1]):
            loop.backward(batch(step) * factor)
            if loop.clip().isfinite():
                loop.optimizer.step()
            loop.optimizer.zero_grad()
        return weights_of(loop.model)

    assert_close(run(make()), run(make.plain()))


def clip_by_attach_options(loop):
    loop.accelerator.attach_options = {"max_grad_norm": 1}
    Loop.of(loop.accelerator)


def clip_by_the_job(loop):
    loop.accelerator.job_of(loop.model).max_grad_norm = 1


def step_without_preparing_the_optimizer(loop):
    model = loop.accelerator.prepare(seeded())
    loop.accelerator.backward(loss_of(model, batch(0)))
    adamw(model).step()


@pytest.mark.parametrize(
    ("deed", "message"),
    [
        (lambda x: x.optimizer.optimizer.step(), r"that prepare\(\) returned"),
        (clip_by_attach_options, "attach_options cannot.*accelerator.clip_grad_norm_"),
        (clip_by_the_job, "cannot be set.*accelerator.clip_grad_norm_"),
        (step_without_preparing_the_optimizer, r"pass the optimizer to prepare\(\)"),
    ],
)
def test_what_cannot_give_the_plain_result_is_refused(make, deed, message):
    loop = Loop.of(make(gradient_accumulation_steps=2))
    loop.backward()
    with pytest.raises(paramd.Error, match=message):
        deed(loop)


@pytest.mark.parametrize(
    ("variable", "value", "name"),
    [
        ("ACCELERATE_USE_FSDP", "true", "FSDP"),
        ("ACCELERATE_USE_MEGATRON_LM", "true", "Megatron-LM"),
        ("ACCELERATE_USE_PARALLELISM_CONFIG", "true", "parallelism_config"),
        ("ACCELERATE_MIXED_PRECISION", "fp8", "fp8"),
    ],
)
def test_other_engines_are_refused_by_name(make, monkeypatch, variable, value, name):
    monkeypatch.setenv(variable, value)
    with pytest.raises(paramd.Error, match=f"does not support {name}"):
        make()


def test_loop_does_not_train_on_after_a_rollback(make):
    loop = Loop.of(make()).train(stop=1)
    job = loop.accelerator.job_of(loop.model)
    job.snapshot("early")
    loop.train(1, 2)
    job.restore("early")
    with pytest.raises(paramd.StepAborted, match="at step 1, not 2"):
        loop.train(2)


@pytest.mark.parametrize("option", ["name", "rank", "world_size", "resume", "stateful", "weights"])
def test_attach_options_cannot_overrule_the_framework(make, option):
    accelerator = make()
    accelerator.attach_options = {option: None}
    with pytest.raises(paramd.Error, match=f"cannot have {option}"):
        Loop.of(accelerator)


@pytest.mark.parametrize("option", ["address", "credentials"])
def test_attach_options_cannot_choose_the_cluster(make, option):
    accelerator = make()
    accelerator.attach_options = {option: ""}
    with pytest.raises(paramd.Error, match=rf"cannot have {option}.*PARAMD_{option.upper()}"):
        Loop.of(accelerator)

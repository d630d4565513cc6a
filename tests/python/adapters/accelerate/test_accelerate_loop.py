"""Preparing, stepping and clipping, against the same loop on Accelerate's own Accelerator."""

import copy
import io
import itertools
import time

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


@pytest.mark.parametrize(
    "read", [lambda norm: norm, lambda norm: norm.item()], ids=["late", "early"]
)
@pytest.mark.parametrize("accumulation", [1, 3])
def test_loop_gives_the_plain_weights_and_norms(make, accumulation, read):
    plain = Loop.of(make.plain(gradient_accumulation_steps=accumulation)).train()
    ours = Loop.of(make(gradient_accumulation_steps=accumulation)).train(read=read)
    assert ours.accelerator.job_of(ours.model).step == len(plain.norms)
    assert max(plain.norms) > CLIP
    assert_close(ours.result(), plain.result())
    assert_close(torch.tensor(ours.norms), torch.tensor(plain.norms))


def test_bf16_autocasts_as_without_paramd(make):
    plain = Loop.of(make.plain(mixed_precision="bf16")).train().result()
    assert_close(Loop.of(make(mixed_precision="bf16")).train().result(), plain, 1e-4)


@pytest.mark.parametrize("read", [lambda norm: norm, float], ids=["late", "early"])
def test_grad_scaler_skips_and_grows_as_without_paramd(make, read):
    def run(build):
        accelerator = build(mixed_precision="fp16")
        # What Accelerate sets up on a GPU.
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19, growth_interval=3)
        accelerator.native_amp = True
        loop = Loop.of(accelerator).train(read=read)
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


@pytest.mark.parametrize("is_apart", [False, True])
def test_one_optimizer_may_train_several_models(make, ctl, job_name, is_apart):
    def run(accelerator):
        first, second = seeded(batch_norm_net), nn.Linear(4, 4)
        optimizer = adamw(nn.Sequential(first, second))
        if is_apart:
            first, second = accelerator.prepare(first, second)
        first, second, optimizer = accelerator.prepare(first, second, optimizer)
        both = nn.Sequential(first, second)
        loop = Loop(accelerator, both, optimizer, *accelerator.prepare(loader(), decay(optimizer)))
        return loop.train().result()

    assert_close(run(make()), run(make.plain()), 1e-4)
    assert len(jobs_of(ctl, job_name)) == 1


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
    with pytest.raises(paramd.Error, match="two optimizers for one model"):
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


def test_long_wait_for_the_norm_names_its_cause(make, monkeypatch, caplog):
    monkeypatch.setattr("paramd.accelerate._loop_optimizer._SECONDS_BEFORE_HINT", 0)
    loop = Loop.of(make())

    def wait_for_the_hint(*_):
        while not caplog.text:
            time.sleep(0.01)

    loop.optimizer.optimizer.register_step_pre_hook(wait_for_the_hint)
    loop.backward()
    loop.clip().item()
    assert "use the norm after the step" in caplog.text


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


def reloaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


def test_every_way_to_read_the_norm_gives_its_value(make):
    readers = [
        lambda norm: f"{norm:.4f}",
        lambda norm: f"{norm}"[:5],
        lambda norm: repr(norm),
        lambda norm: bool(norm > CLIP),
        lambda norm: round(norm.tolist(), 4),
        lambda norm: round(float(norm.detach().cpu().numpy()), 4),
        lambda norm: repr(torch.tensor([norm, 1.0])),
        lambda norm: repr(torch.as_tensor(norm, dtype=torch.float16)),
        lambda norm: repr(torch.zeros(2).add_(norm)),
        lambda norm: repr(copy.deepcopy(norm)),
        lambda norm: repr(reloaded(norm)),
    ]

    def run(accelerator):
        each = iter(readers)
        return (
            Loop.of(accelerator, data=loader(2 * len(readers)))
            .train(read=lambda x: next(each)(x))
            .norms
        )

    assert run(make()) == run(make.plain())


def test_unread_norm_lets_the_script_set_rates_skip_steps_and_clip_twice(make):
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


def change_rate_and_step(loop):
    loop.optimizer.param_groups[0]["lr"] /= 2
    loop.optimizer.step()


@pytest.mark.parametrize(
    ("deed", "message"),
    [
        (lambda loop: loop.optimizer.zero_grad(), "called zero_grad without stepping"),
        (lambda loop: loop.backward(), "ran the model without stepping"),
        (lambda loop: loop.clip(0.01), "clipped again"),
        (lambda loop: loop.accelerator.save_state("unused"), "called save_state"),
        (lambda loop: loop.accelerator.end_training(), "called end_training"),
        (lambda loop: loop.accelerator.get_state_dict(loop.model), "called get_state_dict"),
        (lambda loop: loop.model.state_dict(), "took the model's state_dict"),
        (change_rate_and_step, "changed the optimizer's rates"),
    ],
)
def test_step_that_was_taken_for_its_norm_cannot_be_undone(make, deed, message):
    loop = Loop.of(make())
    loop.backward()
    loop.clip().item()
    with pytest.raises(paramd.Error, match=message):
        deed(loop)


def clip_in_mid_accumulation(loop):
    with loop.accelerator.accumulate(loop.model):
        loop.clip()


def read_norm_of_dropped_gradients(loop):
    norm = loop.clip()
    loop.optimizer.zero_grad()
    norm.item()


def clip_with_a_stranger(loop):
    stranger = nn.Parameter(torch.ones(3))
    stranger.sum().backward()
    loop.accelerator.clip_grad_norm_([stranger, *loop.model.parameters()], 1)


def clip_two_optimizers(loop):
    other = Loop.of(loop.accelerator)
    other.backward()
    both = itertools.chain(loop.model.parameters(), other.model.parameters())
    loop.accelerator.clip_grad_norm_(both, 1)


def prepare_two_optimizers(loop):
    model = seeded()
    loop.accelerator.prepare(model, sgd(model[0]), sgd(model[2]))


def clip_by_attach_options(loop):
    loop.accelerator.attach_options = {"max_grad_norm": 1}
    Loop.of(loop.accelerator)


def clip_by_the_job(loop):
    loop.accelerator.job_of(loop.model).max_grad_norm = 1


def step_with_a_loose_tensor(loop):
    model = seeded()
    optimizer = torch.optim.SGD([*model.parameters(), nn.Parameter(torch.ones(1))])
    loop.accelerator.prepare(model, optimizer)[1].step()


def step_without_preparing_the_optimizer(loop):
    model = loop.accelerator.prepare(seeded())
    loop.accelerator.backward(loss_of(model, batch(0)))
    adamw(model).step()


@pytest.mark.parametrize(
    ("deed", "message"),
    [
        (lambda x: x.accelerator.clip_grad_value_(x.model.parameters(), 1), "clip_grad_value_"),
        (lambda x: x.accelerator.clip_grad_norm_(x.model.parameters(), 1, "inf"), "norm_type=inf"),
        (lambda x: x.accelerator.clip_grad_norm_(x.model[0].parameters(), 1), "subset.*'2.weight'"),
        (lambda x: x.clip(0), "positive max_norm"),
        (lambda x: (x.clip(), x.backward()), "gradient came after clip_grad_norm_"),
        (lambda x: x.optimizer.optimizer.step(), r"that prepare\(\) returned"),
        (lambda x: nn.utils.clip_grad_norm_(x.model.parameters(), 1), "accelerator.clip_grad_norm"),
        (clip_by_attach_options, "attach_options cannot.*accelerator.clip_grad_norm_"),
        (clip_by_the_job, "cannot be set.*accelerator.clip_grad_norm_"),
        (clip_in_mid_accumulation, "if accelerator.sync_gradients"),
        (read_norm_of_dropped_gradients, "norm is unknown"),
        (clip_with_a_stranger, "not in the optimizer"),
        (clip_two_optimizers, "across several optimizers"),
        (prepare_two_optimizers, "two optimizers for one model"),
        (step_with_a_loose_tensor, "and others too"),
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

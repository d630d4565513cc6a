"""A config joined with the trainer's arguments, and the objects built from both."""

import io
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import paramd
from paramd.deepspeed._config import Config
from paramd.deepspeed._scaler import LossScaler
from paramd.deepspeed._settings import Given

DATA = Path(__file__).parents[3] / "data" / "deepspeed"
EARLY = Given(
    micro_batch=4,
    accumulation=3,
    world_size=2,
    max_grad_norm=0.5,
    lr=0.02,
    betas=(0.8, 0.95),
    eps=1e-6,
    weight_decay=0.1,
    fp16=True,
    bf16=False,
    names={"lr": "learning_rate", "micro_batch": "per_device_train_batch_size"},
)
LATE = replace(EARLY, total_steps=8, warmup_steps=4)


def resolve(source, **given):
    return Config.read(source).resolve(Given(**{"micro_batch": 1} | given))


def weights():
    return [torch.nn.Parameter(torch.ones(2))]


def scheduled(name, groups=None, **params):
    optimizer = torch.optim.AdamW(groups or weights(), lr=0.1)
    return resolve({"scheduler": {"type": name, "params": params}}).scheduler(optimizer)


def through_torch_save(state):
    torch.save(state, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def test_auto_takes_the_trainers_values(caplog):
    settings = Config.read(DATA / "auto.json").resolve(LATE)
    assert settings.max_grad_norm == 0.5
    assert (settings.dtype, settings.autocast_dtype) == (torch.float16, None)
    assert (settings.offload_weights, settings.offload_optimizer) == (False, True)
    assert settings.loss_scaler().scale == 4096
    optimizer = settings.optimizer(weights())
    group = optimizer.param_groups[0]
    assert (group["betas"], group["eps"], group["weight_decay"]) == ((0.8, 0.95), 1e-6, 0.1)
    scheduler, rates = settings.scheduler(optimizer), []
    for _ in range(11):
        rates.append(group["lr"])
        scheduler.step()
    assert rates == pytest.approx([0.005 * n for n in (0, 0, 1, 2, 3, 4, 3, 2, 1, 0, 0)])
    assert not caplog.messages


def test_steps_are_needed_only_for_the_scheduler():
    settings = Config.read(DATA / "auto.json").resolve(EARLY)
    assert settings.has_optimizer and settings.has_scheduler
    with pytest.raises(paramd.Error, match=r'auto\.json: .*total_num_steps is "auto"'):
        settings.scheduler(settings.optimizer(weights()))


def test_all_contradictions_come_at_once_in_the_callers_words():
    config = Config.read(DATA / "literal.json")
    with pytest.raises(paramd.Error) as error:
        config.resolve(replace(LATE, accumulation=2, max_grad_norm=1.0))
    heading, *conflicts = str(error.value).split("\n  ")
    assert "literal.json" in heading
    assert conflicts == [
        "gradient_accumulation_steps is 3, but accumulation is 2",
        "train_batch_size is 24, but per_device_train_batch_size 4 x accumulation 2 x "
        "world_size 2 is 16",
        "gradient_clipping is 0.5, but max_grad_norm is 1.0",
        "bf16.enabled is True, but bf16 is False",
        "optimizer.params.lr is 0.0003, but learning_rate is 0.02",
    ]
    agreeing = replace(LATE, lr=3e-4, betas=[0.8, 0.95], fp16=False, bf16=True)
    assert config.resolve(agreeing).dtype == torch.bfloat16


@pytest.mark.parametrize(("written", "given"), [(0, 0), (1, 0), ("auto", 0), (0, 1)])
def test_no_warmup(written, given):
    source = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": written}}}
    scheduler = resolve(source, warmup_steps=given).scheduler(torch.optim.SGD(weights(), lr=0.1))
    scheduler.seek(2)
    assert scheduler.get_last_lr() == [0.1]
    if written != "auto":
        with pytest.raises(paramd.Error, match="warmup_steps is 2"):
            resolve(source, warmup_steps=2)


@pytest.mark.parametrize(
    ("written", "given", "limit"),
    [(None, 0.3, 0.3), (None, 0, 0), (None, None, 1), ("auto", 0, 0), (0, None, 0), (2, None, 2)],
)
def test_clipping(written, given, limit):
    assert resolve({"gradient_clipping": written}, max_grad_norm=given).max_grad_norm == limit


@pytest.mark.parametrize(
    ("batch", "micro_batch", "accumulation", "given", "conflict"),
    [
        (None, None, None, Given(micro_batch=4, accumulation=3), None),
        (None, 4, None, Given(accumulation=3), None),
        (None, 4, None, Given(), None),
        (24, None, None, Given(world_size=2), None),
        (24, 4, None, Given(world_size=2), None),
        (24, None, 3, Given(world_size=2), None),
        (24, 4, 3, Given(), None),
        (24, 4, 3, Given(world_size=3), "is 24, but .* is 36"),
        (24, None, None, Given(world_size=5), "is 24, but .* is 20"),
        (2, None, None, Given(world_size=4), "is 2, but .* is 4"),
        (24, None, None, Given(micro_batch=4, accumulation=1, world_size=2), "is 24, but .* is 8"),
        ("auto", "auto", 2, Given(), "nothing gives the batch size"),
    ],
)
def test_batch(batch, micro_batch, accumulation, given, conflict):
    config = Config.read(
        {
            "train_batch_size": batch,
            "train_micro_batch_size_per_gpu": micro_batch,
            "gradient_accumulation_steps": accumulation,
        }
    )
    if conflict is None:
        config.resolve(given)
    else:
        with pytest.raises(paramd.Error, match=conflict):
            config.resolve(given)


def test_precision():
    assert resolve({"fp16": {"enabled": "auto"}}, bf16=True).dtype == torch.bfloat16
    assert resolve({}, bf16=True).loss_scaler() is None
    assert resolve({"fp16": {"loss_scale": 128}}, fp16=True).loss_scaler().scale == 128
    assert resolve({"fp16": {"auto_cast": True}}, fp16=True).loss_scaler().scale == 2**16
    assert resolve({"fp16": {"enabled": "auto"}}).dtype is None
    with pytest.raises(paramd.Error, match=r"fp16\.enabled and bf16 are both on"):
        resolve({"fp16": {"enabled": True}}, bf16=True)
    with pytest.raises(paramd.Error, match=r"param_dtype is bfloat16, but .* select float32"):
        resolve({"data_types": {"param_dtype": "bf16"}})


@pytest.mark.parametrize(("name", "dtype"), [("bfloat16", torch.bfloat16), ("fp16", torch.half)])
def test_autocast(name, dtype):
    settings = resolve({"torch_autocast": {"enabled": True, "dtype": name}})
    assert (settings.dtype, settings.autocast_dtype) == (None, dtype)
    assert (settings.loss_scaler() is not None) == (dtype == torch.half)


@pytest.mark.parametrize(
    ("zero", "offloads"),
    [
        ({"offload_param": {"device": "nvme"}}, (True, False)),
        ({"offload_param": {"device": "none"}, "offload_optimizer": {"ratio": 1}}, (False, False)),
        ({"cpu_offload_param": True, "cpu_offload": False}, (True, False)),
        ({"cpu_offload": True, "offload_optimizer": {"device": "cpu"}}, (False, True)),
    ],
)
def test_offload(zero, offloads):
    settings = resolve({"zero_optimization": zero})
    assert (settings.offload_weights, settings.offload_optimizer) == offloads


@pytest.mark.parametrize(
    ("name", "params", "kind", "decay"),
    [
        ("adam", {}, torch.optim.AdamW, 0),
        ("Adam", {"adam_w_mode": False}, torch.optim.Adam, 0),
        ("AdamW", {"adam_w_mode": False}, torch.optim.AdamW, 0),
        ("Adam", {"torch_adam": True}, torch.optim.AdamW, 0.01),
        ("lion", {"weight_decay": 0.2}, paramd.optim.Lion, 0.2),
    ],
)
def test_optimizer_keeps_the_settings_of_groups(name, params, kind, decay):
    settings = resolve({"optimizer": {"type": name, "params": params}})
    optimizer = settings.optimizer([{"params": weights()}, {"params": weights(), "lr": 0.05}])
    assert type(optimizer) is kind
    assert [(x["lr"], x["weight_decay"]) for x in optimizer.param_groups] == [
        (1e-3, decay),
        (0.05, decay),
    ]


def test_absent_blocks():
    settings = resolve({})
    assert not (settings.has_optimizer or settings.has_scheduler)
    with pytest.raises(paramd.Error, match="has no optimizer"):
        settings.optimizer(weights())


def test_default_that_overrides_the_trainer_is_reported(caplog):
    settings = resolve({"optimizer": {"type": "AdamW"}}, weight_decay=0.1, eps=1e-8)
    assert settings.optimizer(weights()).defaults["weight_decay"] == 0
    (message,) = caplog.messages
    assert "optimizer.params.weight_decay" in message and "is 0.1" in message


def test_scheduler_that_levels_the_groups_is_reported(caplog):
    def groups():
        return [{"params": weights()}, {"params": weights(), "lr": 5.0}]

    scheduled("WarmupLR", groups())
    scheduled("WarmupLR", groups(), warmup_max_lr=[0.1, 5.0])
    assert not caplog.messages
    scheduled("WarmupLR", groups(), warmup_max_lr=0.1)
    assert "warmup_max_lr gives them all the same" in caplog.text
    with pytest.raises(paramd.Error, match="3 values, but the optimizer has 2"):
        scheduled("WarmupLR", groups(), warmup_max_lr=[1, 2, 3])


@pytest.mark.parametrize("updates", [0, 1, 3, 6, 20])
@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("WarmupCosineLR", {"warmup_num_steps": 4, "total_num_steps": 10}),
        ("OneCycle", {"cycle_min_lr": 0.1, "cycle_max_lr": 0.3, "cycle_first_step_size": 4}),
    ],
)
def test_seeking_and_loading_equal_stepping(name, params, updates):
    stepped, sought, loaded = (scheduled(name, **params) for _ in range(3))
    for _ in range(updates):
        stepped.step()
    sought.seek(10**15)
    sought.seek(updates)
    loaded.step()
    loaded.load_state_dict(through_torch_save(stepped.state_dict()))
    for _ in range(2):
        groups = [x.optimizer.state_dict()["param_groups"] for x in (stepped, sought, loaded)]
        assert groups[0] == groups[1] == groups[2]
        assert loaded.get_last_lr() == [groups[0][0]["lr"]]
        for scheduler in (stepped, sought, loaded):
            scheduler.step()


def test_momentum_may_not_grow_to_one():
    rates = {"cycle_min_lr": 0.1, "cycle_max_lr": 0.3}
    scheduler = scheduled("OneCycle", **rates, decay_step_size=1, decay_mom_rate=0.1)
    scheduler.seek(4001)
    with pytest.raises(paramd.Error, match="decay_mom_rate"):
        scheduler.step()


@pytest.mark.parametrize("hysteresis", [0, 1])
def test_endless_overflow_ends_the_run(hysteresis):
    scaler = LossScaler(initial_scale_power=2, hysteresis=hysteresis)
    for scale in (2, 1):
        scaler.update(True)
        assert scaler.scale == scale
    with pytest.raises(paramd.Error, match="lowest loss scale, 1 "):
        scaler.update(True)


def test_scaler_resumes_at_any_step():
    unbroken, resumed = (LossScaler(loss_scale_window=2) for _ in range(2))
    scales = set()
    for overflowed in map(int, "0100001100000101"):
        state = through_torch_save(resumed.state_dict())
        resumed = LossScaler(loss_scale_window=2)
        resumed.load_state_dict(state)
        for scaler in (unbroken, resumed):
            scaler.update(bool(overflowed))
        assert resumed.scale == unbroken.scale
        scales.add(resumed.scale)
    assert len(scales) > 2


def test_fixed_and_dynamic_scales_do_not_mix():
    fixed, dynamic = LossScaler(loss_scale=128), LossScaler()
    fixed.load_state_dict(dynamic.state_dict())
    dynamic.load_deepspeed_state({"cur_scale": 1.0, "dynamic": False})
    assert (fixed.scale, dynamic.scale) == (128, 65536)
    with pytest.raises(paramd.Error, match="cur_scale"):
        dynamic.load_deepspeed_state({})
    with pytest.raises(paramd.Error, match="saved loss scale is nan"):
        dynamic.load_state_dict(dynamic.state_dict() | {"scale": float("nan")})


@pytest.mark.parametrize("name", ["Adam", "Adagrad", "Lion", "SGD"])
def test_shards_follow_the_config_across_a_resume(attach, name):
    cycle = {"cycle_min_lr": 0.01, "cycle_max_lr": 0.1, "cycle_first_step_size": 3}
    settings = resolve(
        {
            "optimizer": {"type": name, "params": {"weight_decay": 0.1}},
            "scheduler": {"type": "OneCycle", "params": cycle},
        }
    )

    def train(steps, is_attached):
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 2)
        optimizer = settings.optimizer(model.parameters())
        scheduler = settings.scheduler(optimizer)
        if is_attached:
            job = attach(model, optimizer, resume=True, stateful={"scheduler": scheduler})
        for step in steps:
            model(torch.tensor([1.0, -2.0, step])).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        if not is_attached:
            return model.state_dict()
        with job:
            return job.state_dict()

    train(range(2), is_attached=True)
    resumed = train(range(2, 7), is_attached=True)
    torch.testing.assert_close(resumed, train(range(7), is_attached=False))

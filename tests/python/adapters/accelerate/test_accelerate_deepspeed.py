"""Loops with a DeepSpeedPlugin, against DeepSpeed itself and against plain loops."""

import json

import pytest
import torch
from accelerate import DeepSpeedPlugin, DistributedType
from accelerate.state import AcceleratorState
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler

import deepspeed_loop
import paramd
import paramd.transformers
import peer
from deepspeed_loop import CONFIG, SAVED_AT, configured, outcome
from loops import CLIP, Loop, assert_close, decay, loader, seeded, weights_of
from paramd.accelerate._deepspeed import config_in_environment
from paramd.deepspeed._config import Config
from support import batch, sgd, train

TOLERANCES = {"no": 1e-5, "bf16": 2e-2}


def without(*blocks):
    return {key: value for key, value in CONFIG.items() if key not in blocks}


@pytest.fixture(scope="module")
def by_deepspeed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    peer.run(deepspeed_loop.__file__, folder, ranks=1)
    return folder


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.slow
def test_configured_loop_gives_deepspeeds_result(make, by_deepspeed, precision, caplog):
    loop = configured(make, mixed_precision=precision).train()
    expected = torch.load(by_deepspeed / f"{precision}.pt")
    assert_close(outcome(loop), expected, TOLERANCES[precision])
    assert loop.accelerator.mixed_precision == precision
    assert f"gradient_clipping of 0.2 counts, and not clip_grad_norm_'s {CLIP}" in caplog.text


@pytest.mark.parametrize("precision", TOLERANCES)
def test_loop_goes_on_from_deepspeeds_checkpoint(make, by_deepspeed, precision):
    loop = configured(make, seed=1, mixed_precision=precision)
    loop.accelerator.load_state(by_deepspeed / precision)
    expected = torch.load(by_deepspeed / f"{precision}.pt")
    assert_close(outcome(loop.train(SAVED_AT)), expected, TOLERANCES[precision])


def test_fp16_loop_skips_overflows_and_resumes_with_its_masters_and_scale(make, tmp_path):
    config = without("bf16") | {
        "fp16": {"enabled": True, "initial_scale_power": 19, "hysteresis": 1}
    }
    loop = configured(make, config).train(stop=12)
    applied = sum(bool(norm.isfinite()) for norm in loop.norms)
    assert 1 < applied == loop.scheduler.scheduler.last_epoch < len(loop.norms)
    loop.accelerator.save_state(tmp_path)
    expected = outcome(loop.train(12)), loop.accelerator.scaler.state_dict()
    make.restart()
    loop = configured(make, config, seed=1)
    loop.accelerator.load_state(tmp_path)
    assert_close((outcome(loop.train(12)), loop.accelerator.scaler.state_dict()), expected, 0)


def test_variables_describe_the_config(make, monkeypatch):
    plain = Loop.of(make.plain(gradient_accumulation_steps=3)).train().result()
    assert config_in_environment() is None
    for name, value in {
        "USE_DEEPSPEED": "true",
        "DEEPSPEED_ZERO_STAGE": "3",
        "DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "cpu",
        "GRADIENT_ACCUMULATION_STEPS": "3",
        "GRADIENT_CLIPPING": str(CLIP),
    }.items():
        monkeypatch.setenv(f"ACCELERATE_{name}", value)
    config = Config.read(config_in_environment())
    assert (config.stage, config.values["gradient_clipping"]) == (3, CLIP)
    accelerator = make()
    assert accelerator.state.deepspeed_plugin.offload_optimizer_device == "cpu"
    assert_close(Loop.of(accelerator).train().result(), plain)


def test_variables_may_name_a_file(make, monkeypatch, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(without("optimizer", "scheduler")))
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", str(tmp_path / "ds.json"))
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert config_in_environment()["bf16"] == {"enabled": True}
    loop = Loop.of(make())
    assert (loop.model[0].weight.dtype, loop.accelerator.gradient_accumulation_steps) == (
        torch.bfloat16,
        2,
    )


def test_scripts_see_the_plugin_but_a_trainer_does_not(make, tmp_path):
    # Creating these later would reset Accelerate's state.
    arguments = paramd.transformers.TrainingArguments(tmp_path, use_cpu=True)
    accelerator = configured(make).accelerator
    plugin = accelerator.state.deepspeed_plugin
    assert plugin is accelerator.deepspeed_plugin is AcceleratorState().deepspeed_plugin
    assert (plugin.zero_stage, plugin.deepspeed_config["train_batch_size"]) == (3, 4)
    assert accelerator.distributed_type == DistributedType.NO
    with plugin.zero3_init_context_manager(enable=False):
        assert not plugin.is_zero3_init_enabled()
    trainer = paramd.transformers.Trainer(seeded(), arguments)
    assert not trainer.is_deepspeed_enabled
    assert trainer.accelerator.state.deepspeed_plugin is None
    assert accelerator.state.deepspeed_plugin is plugin

    def as_in_trls_ppo(**options):
        trainer.accelerator = make(**options)
        return trainer.accelerator

    own = configured(as_in_trls_ppo).accelerator
    assert own.deepspeed_plugin is None
    assert own.gradient_accumulation_steps == CONFIG["gradient_accumulation_steps"]


def test_each_model_follows_the_plugin_that_is_selected(make):
    teacher = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": True}}
    configs = {"student": without("optimizer", "scheduler"), "teacher": teacher}
    accelerator = make(deepspeed_plugins={k: DeepSpeedPlugin(x) for k, x in configs.items()})
    student = Loop.of(accelerator).model
    accelerator.state.select_deepspeed_plugin("teacher")
    assert accelerator.deepspeed_plugin is accelerator.state.get_deepspeed_plugin("teacher")
    dtypes = [model[0].weight.dtype for model in (student, accelerator.prepare(seeded()))]
    assert dtypes == [torch.float32, torch.bfloat16]


def test_config_clips_clears_and_schedules_without_being_asked(make):
    schedule = {"warmup_max_lr": 0.5, "warmup_num_steps": 2, "warmup_type": "linear"}
    config = without("optimizer") | {"scheduler": {"type": "WarmupLR", "params": schedule}}
    accelerator, model, plain = make(deepspeed_plugin=DeepSpeedPlugin(config)), seeded(), seeded()
    loop = Loop(accelerator, *accelerator.prepare(model, sgd(model)), None, None)
    for index in range(8):
        with accelerator.accumulate(model):
            loop.optimizer.zero_grad()  # Without a config, this would drop half of the batches.
            loop.backward(batch(index // 2, index % 2, 2))
            loop.optimizer.step()
    for step, rate in enumerate([0, 0, 0.25, 0.5]):
        train(plain, sgd(plain, lr=rate), [step], clip=0.2)
    assert_close(weights_of(model), weights_of(plain))


def test_dummies_may_be_prepared_apart_and_bring_their_own_schedule(make):
    config = without("scheduler") | {"gradient_clipping": CLIP}
    plain = Loop.of(make.plain(gradient_accumulation_steps=2)).train().result()
    accelerator = make(deepspeed_plugin=DeepSpeedPlugin(config))
    model = accelerator.prepare(seeded())
    dummy = DummyOptim(model.parameters(), lr=0.01, weight_decay=0.01)
    optimizer = accelerator.prepare(dummy)
    rest = accelerator.prepare(loader(), DummyScheduler(dummy, lr_scheduler_callable=decay))
    assert_close(Loop(accelerator, model, optimizer, *rest).train().result(), plain)


def test_state_dict_is_a_copy_as_under_deepspeed(make):
    loop = configured(make)
    before = loop.accelerator.get_state_dict(loop.model)
    loop.train()
    assert_close(dict(before), weights_of(seeded()), 0)


def test_norm_after_the_step_is_that_steps(make):
    loop = configured(make, CONFIG | {"gradient_accumulation_steps": 1})
    loop.backward()
    loop.optimizer.step()
    job = loop.accelerator.job_of(loop.model)
    assert loop.clip().item() == pytest.approx(job.last.grad_norm)
    assert job.step == 1


def only_drop_gradients(make):
    loop = configured(make)
    for _ in range(3):
        loop.backward()
        loop.optimizer.zero_grad()


def never_step(make):
    loop = configured(make)
    for _ in range(3):
        loop.backward()


def prepare_real_scheduler(make):
    Loop.of(make(deepspeed_plugin=DeepSpeedPlugin(without("optimizer"))))


@pytest.mark.parametrize(
    ("deed", "message"),
    [
        (
            lambda make: Loop.of(make(deepspeed_plugin=DeepSpeedPlugin(CONFIG))),
            "pass an .*DummyOptim",
        ),
        (prepare_real_scheduler, "pass an .*DummyScheduler"),
        (lambda make: configured(make, without("optimizer")), "DummyOptim needs"),
        (lambda make: configured(make, without("scheduler")), "DummyScheduler needs"),
        (lambda make: configured(make, CONFIG | {"train_batch_size": 5}), "train_batch_size: 5"),
        (lambda make: configured(make, CONFIG | {"optimizer": {"type": "Lamb"}}), "Lamb"),
        (only_drop_gradients, r"paramd steps in optimizer.step\(\)"),
        (never_step, r"paramd steps in optimizer.step\(\)"),
    ],
)
def test_config_that_does_not_fit_the_script_is_refused(make, deed, message):
    with pytest.raises(paramd.Error, match=message):
        deed(make)

"""The Trainer follows a DeepSpeed config, in this process."""

import json
import math

import pytest
import torch
import transformers

import paramd
from runs import assert_same_run, column, trained, weights_of
from tiny_training import Rates, language_model

AUTO = {
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "sub_group_size": 1e14},
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
}
OPTIMIZER = {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "eps": "auto"}}}
SCHEDULER = {
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(["warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
    }
}


def test_a_config_of_auto_values_changes_nothing(make, tmp_path):
    file = tmp_path / "ds.json"
    file.write_text(json.dumps(AUTO))
    arguments = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.5}
    ours = trained(make(deepspeed=str(file), **arguments))
    assert ours.args.deepspeed == str(file)
    assert_same_run(ours, trained(make.plain(**arguments)))


def test_the_trainers_limit_clips_if_the_config_has_none(make):
    arguments = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.1}
    ours = trained(make(deepspeed='{"zero_optimization": {"stage": 2}}', **arguments))
    assert min(column(ours, "grad_norm")) > 0.1
    assert_same_run(ours, trained(make.plain(**arguments)))


def test_the_configs_schedule_goes_on_after_a_resume(make, tmp_path):
    def run(*checkpoint):
        rates = Rates()
        config = AUTO | OPTIMIZER | SCHEDULER
        saving = {"save_strategy": "steps", "save_steps": 4, "trainer": {"callbacks": [rates]}}
        ours = trained(make(deepspeed=config, max_steps=10, warmup_steps=6, **saving), *checkpoint)
        return ours, rates.applied

    unbroken, rates = run()
    warmup = [0.01 * math.log(count) / math.log(6) for count in range(1, 7)]
    assert rates == pytest.approx([0, *warmup, 0.01, 0.0075, 0.005])
    assert column(unbroken, "learning_rate") == rates
    resumed, later_rates = run(tmp_path / "ours" / "checkpoint-4")
    assert later_rates == rates[4:]
    torch.testing.assert_close(weights_of(resumed), weights_of(unbroken), rtol=0, atol=0)


def test_bf16_makes_the_weights_16_bit_and_keeps_masters_and_rotary_tables(make):
    ours = trained(make(deepspeed=AUTO, bf16=True))
    assert ours.model.dtype is torch.bfloat16
    assert ours.model.model.rotary_emb.inv_freq.dtype is torch.float32
    plain = trained(make.plain())
    assert column(ours, "loss") == pytest.approx(column(plain, "loss"), rel=5e-3)
    masters = ours.job.state_dict(masters=True)["lm_head.weight"]
    assert not torch.equal(masters, masters.bfloat16().float())


@pytest.mark.parametrize(("bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_torch_autocast_leaves_the_weights_dtype_to_bf16(make, bf16, dtype):
    config = AUTO | {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
    ours = trained(make(deepspeed=config, bf16=bf16))
    assert ours.model.dtype is dtype
    assert column(ours, "loss") == pytest.approx(column(trained(make.plain()), "loss"), rel=5e-3)


@pytest.mark.parametrize("fp16", [True, False])
def test_float16_autocast_scales_the_loss_as_the_config_says(make, fp16):
    config = AUTO | {"fp16": {"enabled": "auto", "initial_scale_power": 5}}
    config["torch_autocast"] = {"enabled": True, "dtype": "float16"}
    ours = trained(make(deepspeed=config, fp16=fp16, max_steps=1))
    assert ours.accelerator.scaler.get_scale() in ([2**5] if fp16 else [2**16, 2**15])


def test_fp16_leaves_in_float32_what_from_pretrained_would(make, tmp_path):
    sizes = {"vocab_size": 101, "d_model": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    kind = transformers.T5ForConditionalGeneration
    kind(transformers.T5Config(**sizes, decoder_start_token_id=0)).save_pretrained(tmp_path / "t5")
    ours = trained(make(kind.from_pretrained(tmp_path / "t5"), deepspeed=AUTO, fp16=True))
    half = kind.from_pretrained(tmp_path / "t5", dtype=torch.float16)
    dtypes = [each.dtype for each in half.parameters()]
    assert [each.dtype for each in ours.model.parameters()] == dtypes
    assert set(dtypes) == {torch.float16, torch.float32}


def test_fp16_overflows_then_fits_and_keeps_its_scale_across_a_resume(make, tmp_path):
    def run(*checkpoint):
        config = AUTO | {"fp16": {"enabled": "auto", "initial_scale_power": 20, "hysteresis": 1}}
        saving = {"save_strategy": "steps", "save_steps": 6}
        return trained(make(deepspeed=config, fp16=True, max_steps=10, **saving), *checkpoint)

    ours = run()
    skips = sum(not math.isfinite(norm) for norm in column(ours, "grad_norm"))
    assert 2 <= skips <= 6
    assert ours.accelerator.scaler.get_scale() == 2 ** (20 - skips)
    assert ours.lr_scheduler.last_epoch == 10 - skips
    assert 0.1 < column(ours, "grad_norm")[-1] < 20
    resumed = run(tmp_path / "ours" / "checkpoint-6")
    assert resumed.accelerator.scaler.get_scale() == 2 ** (20 - skips)
    torch.testing.assert_close(weights_of(resumed), weights_of(ours), rtol=0, atol=0)


def test_fp16_that_always_overflows_stops(make):
    model = language_model()
    model.lm_head.weight.register_hook(lambda gradient: gradient * torch.inf)
    config = {"fp16": {"enabled": True, "initial_scale_power": 3}}
    with pytest.raises(paramd.Error, match="scale"):
        make(model, deepspeed=config, fp16=True, max_steps=40).train()


def test_conflicts_with_the_script_are_reported(make, caplog):
    with pytest.raises(paramd.Error, match="per_device_train_batch_size"):
        make(deepspeed={"train_micro_batch_size_per_gpu": 3})

    model = language_model()
    own = {"optimizers": (torch.optim.AdamW(model.parameters()), None)}
    with pytest.raises(paramd.Error, match="given its optimizer, but the config also has one"):
        make(model, deepspeed=OPTIMIZER, trainer=own).train()

    class Custom(paramd.transformers.Trainer):
        def create_optimizer(self, model=None):
            self.optimizer = torch.optim.SGD(self.model.parameters())
            return self.optimizer

    ours = trained(make(kind=Custom, deepspeed=OPTIMIZER))
    assert "the config's optimizer takes the place of create_optimizer()" in caplog.text
    assert isinstance(ours.optimizer.optimizer, torch.optim.AdamW)


def test_a_refused_key_fails_as_the_arguments_are_made(tmp_path):
    config = {"optimizer": {"type": "OneBitAdam"}}
    with pytest.raises(paramd.Error, match="OneBitAdam"):
        paramd.transformers.TrainingArguments(str(tmp_path), deepspeed=config)
    assert not transformers.integrations.is_deepspeed_zero3_enabled()


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerates_variables_stand_for_a_config(make, monkeypatch, precision):
    config = {"bf16": {"enabled": "auto"}, "gradient_clipping": "auto"}
    config |= {"zero_optimization": {"stage": 3}}
    expected = trained(make(deepspeed=config, bf16=precision == "bf16"))
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", precision)
    ours = trained(make())
    assert ours.model.dtype is (torch.float32 if precision == "no" else torch.bfloat16)
    assert_same_run(ours, expected, 0)
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "3")
    with pytest.raises(RuntimeError, match="gradient_accumulation_steps is 3"):
        make()

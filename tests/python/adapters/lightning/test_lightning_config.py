"""DeepSpeed's configs, and the arguments of Lightning's DeepSpeedStrategy."""

import json

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import paramd
from paramd.lightning import Strategy
from tiny_lightning import Regression, assert_same, fit

DECAY = {"warmup_num_steps": 3, "warmup_type": "linear", "warmup_min_lr": 0}


class Unscheduled(Regression):
    def configure_optimizers(self):
        return super().configure_optimizers()[0]


class Decaying(Regression):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02, (0.8, 0.9), weight_decay=0.1)
        # DeepSpeed's rates lag one update behind.
        factors = [0, 0, 1 / 3, 2 / 3, 1, 2 / 3, 1 / 3]
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factors.__getitem__)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def test_the_configs_optimizer_schedule_and_clipping_resume(tmp_path):
    config = {
        "zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}},
        "optimizer": {
            "type": "AdamW",
            "params": {"lr": "auto", "betas": [0.8, 0.9], "weight_decay": "auto"},
        },
        "scheduler": {
            "type": "WarmupDecayLR",
            "params": DECAY | {"warmup_max_lr": "auto", "total_num_steps": "auto"},
        },
        "gradient_clipping": 0.1,
        "bf16": {"enabled": "auto"},
        "gradient_accumulation_steps": "auto",
        "train_batch_size": "auto",
    }
    (tmp_path / "ds.json").write_text(json.dumps(config))
    saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    ours = fit(Strategy(tmp_path / "ds.json"), accumulate_grad_batches=2, callbacks=[saving])
    plain = fit(module=Decaying(), accumulate_grad_batches=2, gradient_clip_val=0.1)
    assert_same(ours, plain)
    resumed = fit(Strategy(config), ckpt_path=tmp_path / "epoch=0.ckpt", accumulate_grad_batches=2)
    assert_same(resumed, plain)


def test_arguments_alone_do_not_clip_and_the_config_may_be_edited(caplog):
    assert_same(fit(Strategy(stage=3, offload_optimizer=True, pin_memory=True)), fit())
    assert "without effect: pin_memory" in caplog.text
    strategy = Strategy(stage=3)
    strategy.config["gradient_clipping"] = 0.1
    assert_same(fit(strategy), fit(gradient_clip_val=0.1))


@pytest.mark.parametrize(
    ("config", "options"),
    [({"bf16": {"enabled": True}}, {}), ({"steps_per_print": 1}, {"precision": "bf16-mixed"})],
)
def test_16_bit_means_the_weights_as_under_deepspeed(config, options):
    ours = fit(Strategy(config), **options)
    assert ours.lightning_module.dtype is torch.bfloat16
    assert {each.dtype for each in ours.lightning_module.parameters()} == {torch.bfloat16}
    masters = ours.strategy.job.state_dict(masters=True)
    torch.testing.assert_close(masters, fit().lightning_module.state_dict(), rtol=0, atol=0.02)


def test_deepspeeds_loss_scale_falls_and_resumes(tmp_path):
    def run(**options):
        strategy = Strategy(stage=3, initial_scale_power=20, hysteresis=1)
        return fit(strategy, precision="16-true", **options)

    unbroken = run()
    assert unbroken.scaler.get_scale() < 2**20
    assert not unbroken.strategy.job.last.skipped
    run(max_epochs=1).save_checkpoint(tmp_path / "a.ckpt")
    resumed = run(ckpt_path=tmp_path / "a.ckpt")
    assert resumed.scaler.state_dict() == unbroken.scaler.state_dict()
    assert_same(resumed, unbroken, 0)


def warmup(**params):
    return {"scheduler": {"type": "WarmupLR", "params": params}}


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"gradient_clipping": 1.0}, {"gradient_clip_val": 0.5}, "gradient_clip_val is 0.5"),
        ({"gradient_accumulation_steps": 2}, {}, "accumulate_grad_batches is 1"),
        ({"fp16": {"enabled": True}}, {"precision": "bf16-true"}, "Trainer's precision"),
        ({"optimizer": {"type": "OneBitAdam"}}, {}, "OneBitAdam"),
        (warmup(), {}, "config also has one"),
        (warmup(warmup_num_steps="auto"), {"module": Unscheduled()}, "warmup_num_steps"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(config, options, message):
    with pytest.raises(paramd.Error, match=message):
        fit(Strategy(config), **options)


def test_a_misspelt_argument_is_refused():
    with pytest.raises(TypeError, match="offload_optimiser"):
        Strategy(offload_optimiser=True)

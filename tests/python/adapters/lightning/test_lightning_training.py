"""The strategy in one process, against a plain Trainer."""

import os

import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import grad_norm

import paramd
from paramd.lightning import Strategy
from tiny_lightning import Regression, assert_same, batches, fit, network, new_trainer, weights


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_clip_val": 0.1, "accumulate_grad_batches": 4, "val_check_interval": 3},
        {"precision": "bf16-mixed", "gradient_clip_val": 0.1},
    ],
    ids=["plain", "validating in mid-step", "bf16-mixed"],
)
def test_it_trains_as_a_plain_trainer(options):
    ours, plain = fit("paramd", **options), fit(**options)
    assert ours.strategy.job.step == plain.global_step
    assert_same(ours, plain)
    torch.testing.assert_close(ours.callback_metrics, plain.callback_metrics)


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_true_16_bit_weights_have_float32_masters(precision):
    given = Regression()
    given.net = network()  # configure_model would draw its random numbers in 16 bits.
    ours = fit(Strategy(), given, precision=precision)
    dtype = torch.bfloat16 if precision == "bf16-true" else torch.float16
    assert {each.dtype for each in ours.lightning_module.parameters()} == {dtype}

    module, masters = Regression(), Regression()
    module.net = network().to(dtype)
    masters.net = network().to(dtype).float()
    [optimizer], [schedule] = masters.configure_optimizers()
    for batch in [*batches(), *batches()]:
        module.zero_grad()
        module.loss([each.to(dtype) for each in batch]).backward()
        for master, weight in zip(masters.parameters(), module.parameters(), strict=True):
            master.grad = weight.grad.float()
        optimizer.step()
        schedule["scheduler"].step()
        module.load_state_dict(masters.state_dict())
    held = ours.strategy.job.state_dict(masters=True)
    torch.testing.assert_close(held, masters.state_dict(), rtol=0, atol=1e-4)


def test_a_restore_between_steps_stops_the_run():
    class Operator(callbacks.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.strategy.job.restore("auto-0")

    with pytest.raises(paramd.StepAborted, match="is at step 0, not 6"):
        fit("paramd", callbacks=[Operator()], enable_checkpointing=False)


def test_fp16_skips_overflows_and_resumes_its_scale(tmp_path):
    def run(strategy, **options):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=4)
        plugin = MixedPrecision("16-mixed", "cpu", scaler)
        return fit(strategy, plugins=[plugin], gradient_clip_val=0.5, **options)

    plain = run("auto")
    run(Strategy(), max_epochs=1).save_checkpoint(tmp_path / "half.ckpt")
    ours = run(Strategy(), ckpt_path=tmp_path / "half.ckpt")
    assert ours.scaler.state_dict() == plain.scaler.state_dict()
    assert ours.scaler.get_scale() < 2.0**20
    assert_same(ours, plain, 1e-4)


def test_evaluating_before_between_and_after_fits():
    def run(strategy):
        module = Regression()
        results = [new_trainer(strategy()).validate(module, batches(), verbose=False)]
        fit(strategy(), module)
        results.append(new_trainer(strategy()).predict(module, batches()))
        trainer = fit(strategy(), module, max_epochs=1)
        trainer.fit_loop.max_epochs = 2
        trainer.fit(module, batches())
        return [*results, trainer.test(module, batches(), verbose=False), weights(trainer)]

    torch.testing.assert_close(run(Strategy), run(lambda: "auto"), rtol=0, atol=1e-5)


def test_a_model_that_is_built_anew_for_each_stage(tmp_path):
    class Rebuilding(Regression):
        def configure_model(self):
            self.net = network()

    def run(strategy):
        trainer = fit(strategy, Rebuilding())
        trainer.save_checkpoint(tmp_path / "end.ckpt")
        return [
            trainer.test(trainer.lightning_module, batches(), ckpt_path=path, verbose=False)
            for path in (None, tmp_path / "end.ckpt")
        ]

    torch.testing.assert_close(run(Strategy()), run("auto"), rtol=0, atol=1e-5)


def test_the_summary_and_a_plateau_schedule_work():
    class Plateau(Regression):
        def configure_optimizers(self):
            self.example_input_array = torch.zeros(1, 6)
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
            schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
            return {"optimizer": optimizer, "lr_scheduler": schedule, "monitor": "loss"}

    options = {"max_epochs": 4, "enable_model_summary": True}
    ours = fit(Strategy(), Plateau(), **options)
    assert ours.optimizers[0].param_groups[0]["lr"] < 0.1
    assert_same(ours, fit(module=Plateau(), **options))


class Manual(Regression):
    def __init__(self, clips_every_batch=False):
        super().__init__()
        self.automatic_optimization = False
        self.clips_every_batch = clips_every_batch

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        self.manual_backward(self.loss(batch))
        if batch_idx == 3 or self.clips_every_batch:
            self.clip_gradients(optimizer, 0.01, "norm")
        if batch_idx % 2:
            optimizer.step()
            optimizer.zero_grad()
            self.lr_schedulers().step()

    def configure_optimizers(self):
        [optimizer], [schedule] = super().configure_optimizers()
        return [optimizer], [schedule["scheduler"]]


def test_manual_optimization_clips_only_the_steps_that_ask():
    ours, plain = fit(Strategy(), Manual()), fit(module=Manual())
    assert_same(ours, plain)
    states = [each.lightning_module.optimizers().state_dict()["state"] for each in (ours, plain)]
    torch.testing.assert_close(*states)


class TwoOptimizers(Manual):
    def training_step(self, batch):
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        first = torch.optim.RMSprop(self.net[:3].parameters(), 0.001, eps=1e-3)
        return [first, torch.optim.SGD(self.net[3].parameters(), 0.1, momentum=0.9)]


class Backbone(Regression):
    def __init__(self):
        super().__init__()
        self.net = network()

    @property
    def backbone(self):
        return self.net[0]

    def configure_optimizers(self):
        return torch.optim.AdamW([x for x in self.parameters() if x.requires_grad], lr=0.02)


class Logging(Regression):
    def on_before_optimizer_step(self, optimizer):
        self.log_dict(grad_norm(self, 2))


class NoOptimizer(Regression):
    def configure_optimizers(self):
        return None


HABITS = {
    "clipping by value": lambda: {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"},
    "clipping in mid-step": lambda: {"module": Manual(clips_every_batch=True)},
    "logging norms": lambda: {"module": Logging()},
    "two optimizers": lambda: {"module": TwoOptimizers()},
    "SWA": lambda: {"callbacks": [callbacks.StochasticWeightAveraging(0.01, 1)], "max_epochs": 3},
    "EMA": lambda: {"callbacks": [callbacks.EMAWeightAveraging(decay=0.5)]},
    "thawing": lambda: {"module": Backbone(), "callbacks": [callbacks.BackboneFinetuning(1)]},
}


@pytest.mark.parametrize("name", HABITS)
def test_using_gradients_and_weights_gives_the_plain_result(name):
    ours, plain = (fit(each, **HABITS[name]()) for each in (Strategy(), "auto"))
    assert_same(ours, plain)
    torch.testing.assert_close(ours.callback_metrics, plain.callback_metrics)


@pytest.mark.parametrize("name", ["two optimizers", "thawing"])
def test_such_a_run_resumes(name, tmp_path):
    def run(strategy, path):
        fit(strategy(), **HABITS[name]()).save_checkpoint(path)
        return fit(strategy(), ckpt_path=path, max_epochs=3, **HABITS[name]())

    assert_same(run(Strategy, tmp_path / "ours.ckpt"), run(lambda: "auto", tmp_path / "plain.ckpt"))


REFUSED = {
    "without an optimizer": {"module": NoOptimizer()},
    "DoublePrecision": {"precision": "64-true"},
    "sync_batchnorm": {"sync_batchnorm": True},
    "LearningRateFinder": {"callbacks": [callbacks.LearningRateFinder()]},
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_give_the_plain_result_is_refused(name):
    with pytest.raises(paramd.Error, match=name):
        fit(Strategy(), **REFUSED[name])


def test_the_address_is_an_argument_or_a_variable(cluster, monkeypatch):
    monkeypatch.delenv("PARAMD_ADDRESS")
    with pytest.raises(ValueError, match="PARAMD_ADDRESS"):
        fit(Strategy())

    class Watchful(Regression):
        def configure_optimizers(self):
            assert "PARAMD_ADDRESS" not in os.environ
            return super().configure_optimizers()

    assert_same(fit(Strategy(address=cluster.address), Watchful()), fit())

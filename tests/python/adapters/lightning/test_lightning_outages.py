"""After an outage that loses no step, fit() goes on, and ends exactly as the unbroken run."""

import contextlib

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision

import interrupted_lightning
import paramd
from interrupted_lightning import Logging, Outages, assert_same_run, run
from launching import paramd_run
from outages import cause_outage
from paramd.lightning import Strategy
from tiny_lightning import Regression, fit

pytestmark = pytest.mark.usefixtures("unreliable")


@pytest.mark.parametrize("is_scaled", [False, True])
def test_an_aborted_step_is_computed_again(repeats, tmp_path, is_scaled):
    def train(name, *callbacks):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19, growth_interval=2)
        plugins = [MixedPrecision("16-mixed", "cpu", scaler)] if is_scaled else []
        options = {"accumulate_grad_batches": 4, "gradient_clip_val": 0.1, "plugins": plugins}
        run(tmp_path / name, Strategy(), callbacks, max_epochs=3, **options)

    outages = Outages(on_after_backward=[0, 3], on_before_optimizer_step=[4])
    train("broken", outages)
    train("unbroken")
    assert repeats() == 3
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.parametrize("single_file", [False, True])
def test_outages_in_validation_and_saving(tmp_path, single_file):
    outages = Outages(on_validation_batch_end=[6], on_save_checkpoint=[12])
    run(tmp_path / "broken", Strategy(single_file_checkpoints=single_file), [outages])
    run(tmp_path / "unbroken", Strategy(), [])
    assert outages.have_all_come()
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


def test_fit_goes_on_when_a_checkpoint_loses_its_snapshot(disk, caplog, tmp_path):
    class Interrupting(lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 5:
                stack.enter_context(disk.fault("stall-writes"))
            if trainer.global_step == 7:
                cause_outage()
                stack.close()

    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=1)
    with contextlib.ExitStack() as stack:
        trainer = fit(Strategy(), callbacks=[Interrupting(), saving])
    assert trainer.global_step == 12
    assert "an outage cost the checkpoint of step 6 its snapshot" in caplog.text
    assert sorted(file.name for file in tmp_path.glob("*.ckpt")) == ["step=12.ckpt", "step=3.ckpt"]


class Manual(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


def test_a_manual_step_is_aborted():
    with pytest.raises(paramd.StepAborted, match=r"steps the optimizer.*inside its training step"):
        fit(Strategy(), Manual(), callbacks=[Outages(on_after_backward=[2])])


def test_batches_are_kept_only_up_to_a_limit(monkeypatch):
    monkeypatch.setattr("paramd.lightning._repeating._MOST_KEPT_BYTES", 200)
    callbacks = [Outages(on_after_backward=[1])]
    with pytest.raises(paramd.StepAborted, match="its batches exceed"):
        fit(Strategy(), Logging(), callbacks=callbacks, accumulate_grad_batches=3)


@pytest.mark.slow
def test_two_ranks_outlive_the_launchers_own_shards(tmp_path):
    log = paramd_run(tmp_path, "--shards=2", "--nproc-per-node=2", interrupted_lightning.__file__)
    assert "restarting the workers" not in log
    assert log.count("was ended by signal 9; restarting it") == 3
    assert "computes a step again" in log
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")

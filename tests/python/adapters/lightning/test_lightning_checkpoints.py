"""Checkpoints, between paramd's Trainer and a plain one."""

import shutil

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch.utils.data import DataLoader

import paramd
from paramd.lightning import Strategy
from tiny_lightning import Regression, assert_same, batches, fit, new_trainer, weights


@pytest.fixture(params=["copied", "downloaded"])
def snapshots(request, monkeypatch):
    if request.param == "downloaded":
        monkeypatch.delenv("PARAMD_SNAPSHOT_DIR")
    return request.param


def save_one_epoch(path, strategy, **options):
    trainer = fit(strategy, max_epochs=1, **options)
    trainer.save_checkpoint(path)
    return trainer


def test_a_new_process_resumes_exactly(snapshots, start_anew, job_name, tmp_path):
    (tmp_path / "first").mkdir()
    save_one_epoch(
        tmp_path / "first/a.ckpt", Strategy(), precision="bf16-true"
    ).strategy.job.close()
    shutil.move(tmp_path / "first", tmp_path / "moved")
    start_anew(f"{job_name}-again")
    resumed = fit(Strategy(), ckpt_path=tmp_path / "moved/a.ckpt", precision="bf16-true")
    assert_same(resumed, fit(Strategy(), precision="bf16-true"), 0)


@pytest.mark.parametrize("validates", [False, True])
def test_a_restart_goes_on_from_a_checkpoint_or_stops(start_anew, ctl, tmp_path, validates):
    class Noisy(Regression):
        fails_at = None

        def forward(self, inputs):
            return self.net(torch.dropout(inputs, 0.2, self.training))

        def on_train_batch_start(self, *_):
            if self.global_step == self.fails_at:
                raise ConnectionError

    def run(strategy, module, folder, ckpt_path=None):
        torch.manual_seed(0)
        trainer = new_trainer(strategy, [ModelCheckpoint(tmp_path / folder, save_last=True)])
        shuffled = DataLoader(batches().dataset, 4, shuffle=True)
        trainer.fit(module, shuffled, batches() if validates else None, ckpt_path=ckpt_path)
        return trainer

    broken, strategy = Noisy(), Strategy()
    broken.fails_at = 8
    with pytest.raises(ConnectionError):
        run(strategy, broken, "ours")
    earlier = strategy.job.name
    strategy.job.close()
    start_anew()
    with pytest.raises(paramd.Error, match=f"job '{earlier}' to step 8.*ckpt_path"):
        run(Strategy(), Noisy(), "ours")
    assert ctl.job(earlier)["step"] == 8
    start_anew()
    assert_same(run(Strategy(), Noisy(), "ours", "last"), run("auto", Noisy(), "plain"))
    assert ctl.job(earlier) is None


def test_an_automatic_restart_does_not_go_on_in_mid_epoch(start_anew, tmp_path, monkeypatch):
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    fit(Strategy(), max_epochs=1, callbacks=[saving]).strategy.job.close()
    start_anew()
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    with pytest.raises(paramd.Error, match=r"step=4\.ckpt was saved in mid-epoch"):
        fit(Strategy(), ckpt_path=tmp_path / "step=4.ckpt")
    assert_same(fit(Strategy(), ckpt_path=tmp_path / "step=6.ckpt"), fit())


def test_a_model_that_has_trained_on_goes_back(snapshots, tmp_path):
    saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    module = fit(Strategy(), max_epochs=3, callbacks=[saving]).lightning_module
    assert_same(fit(Strategy(), module, tmp_path / "epoch=0.ckpt"), fit())


@pytest.mark.parametrize("save_last", [True, "link"])
def test_rotation_keeps_what_a_plain_run_keeps(snapshots, save_last, tmp_path):
    def run(strategy, folder, **options):
        saving = ModelCheckpoint(
            tmp_path / folder, monitor="loss", save_top_k=2, save_last=save_last
        )
        return fit(strategy, callbacks=[saving], **{"max_epochs": 5} | options)

    ours, _ = run(Strategy(), "ours"), run("auto", "plain")
    files = sorted((tmp_path / "ours").glob("*.ckpt"))
    assert [each.name for each in files] == sorted(x.name for x in (tmp_path / "plain").iterdir())
    for file in files:
        assert_same(file, tmp_path / "plain" / file.name)
    saved = [f"{each.name}.paramd" for each in files if not each.is_symlink()]
    assert sorted(each.parent.name for each in (tmp_path / "ours").glob("*.paramd/*")) == saved
    held = [each for each in ours.strategy.job.snapshots() if each.name.startswith("checkpoint")]
    assert len(held) <= len(saved)

    ours.strategy.job.close()
    resumed = run(Strategy(), "ours", max_epochs=6, ckpt_path="last")
    assert_same(resumed, fit(max_epochs=6))


def test_the_best_model_is_loaded_to_test(tmp_path):
    def run(strategy, folder):
        worst = ModelCheckpoint(tmp_path / folder, monitor="loss", mode="max")
        trainer = fit(strategy, max_epochs=3, callbacks=[worst])
        result = trainer.test(dataloaders=batches(), ckpt_path="best", verbose=False)
        assert result[0]["loss"] == pytest.approx(worst.best_model_score.item())
        assert "epoch=0" in worst.best_model_path
        return trainer

    assert_same(run(Strategy(), "ours"), run("auto", "plain"))


def test_a_checkpoint_in_mid_accumulation_disturbs_nothing(tmp_path):
    options = {"accumulate_grad_batches": 2, "val_check_interval": 3}
    saving = ModelCheckpoint(tmp_path, save_top_k=-1)
    assert_same(fit(Strategy(), callbacks=[saving], **options), fit(**options))
    assert len(list(tmp_path.glob("*.ckpt"))) == 4


def test_plain_lightning_loads_the_weights_but_does_not_resume(tmp_path):
    ours = save_one_epoch(tmp_path / "a.ckpt", Strategy()).lightning_module
    inputs = torch.randn(5, 6)
    assert torch.equal(Regression.load_from_checkpoint(tmp_path / "a.ckpt")(inputs), ours(inputs))
    with pytest.raises(KeyError, match="optimizer state"):
        fit(ckpt_path=tmp_path / "a.ckpt")


def test_a_plain_checkpoint_resumes(tmp_path):
    save_one_epoch(tmp_path / "a.ckpt", "auto")
    assert_same(fit(Strategy(), ckpt_path=tmp_path / "a.ckpt"), fit())


@pytest.mark.parametrize("how", ["asked for", "asynchronous"])
def test_a_single_file_resumes_in_plain_lightning(how, tmp_path):
    if how == "asked for":
        strategy = Strategy(single_file_checkpoints=True)
    else:
        strategy = Strategy(checkpoint_io=AsyncCheckpointIO())
    fit(strategy, max_epochs=1, callbacks=[ModelCheckpoint(tmp_path / "out", "a")])
    assert [each.name for each in (tmp_path / "out").iterdir()] == ["a.ckpt"]
    assert_same(fit(ckpt_path=tmp_path / "out/a.ckpt"), fit())


def test_weights_alone_have_no_snapshot_and_do_not_resume(tmp_path):
    saving = ModelCheckpoint(tmp_path / "out", "a", save_weights_only=True)
    ours = fit(Strategy(), callbacks=[saving])
    assert [each.name for each in (tmp_path / "out").iterdir()] == ["a.ckpt"]
    assert_same(tmp_path / "out/a.ckpt", ours, 0)
    with pytest.raises(KeyError, match="save_weights_only"):
        fit(Strategy(), ckpt_path=tmp_path / "out/a.ckpt")


@pytest.mark.parametrize(
    "edit",
    [
        lambda checkpoint: checkpoint["state_dict"]["net.3.weight"].mul_(2),
        lambda checkpoint: checkpoint.update(optimizer_states=[], lr_schedulers=[]),
        lambda checkpoint: checkpoint["optimizer_states"][0].update(state={}),
        lambda checkpoint: checkpoint["optimizer_states"][0]["param_groups"][0].update(lr=1e-3),
    ],
    ids=["weight", "no optimizer", "no moments", "rate"],
)
def test_what_a_hook_edits_while_loading_counts(tmp_path, edit):
    class Editing(Regression):
        def on_load_checkpoint(self, checkpoint):
            edit(checkpoint)

    def run(strategy, name):
        save_one_epoch(tmp_path / name, strategy())
        return fit(strategy(), Editing(), tmp_path / name)

    assert_same(run(Strategy, "ours.ckpt"), run(lambda: "auto", "plain.ckpt"))


def test_a_hook_that_edits_the_moments_is_refused(tmp_path):
    class Editing(Regression):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["optimizer_states"][0]["state"].clear()

    save_one_epoch(tmp_path / "a.ckpt", Strategy())
    with pytest.raises(paramd.Error, match="optimizer's state in on_load_checkpoint"):
        fit(Strategy(), Editing(), tmp_path / "a.ckpt")


@pytest.mark.parametrize("suffixes", [[""], ["", ".paramd"]])
def test_a_renamed_checkpoint_resumes(tmp_path, suffixes):
    save_one_epoch(tmp_path / "a.ckpt", Strategy())
    for suffix in suffixes:
        (tmp_path / f"a.ckpt{suffix}").rename(tmp_path / f"b.ckpt{suffix}")
    assert_same(fit(Strategy(), ckpt_path=tmp_path / "b.ckpt"), fit())


def test_what_cannot_be_resumed_or_saved_is_named(tmp_path):
    first = save_one_epoch(tmp_path / "a.ckpt", Strategy())
    shutil.rmtree(tmp_path / "a.ckpt.paramd")
    with pytest.raises(paramd.Error, match=r"a\.ckpt\.paramd.* is missing"):
        fit(Strategy(), ckpt_path=tmp_path / "a.ckpt")
    with pytest.raises(paramd.Error, match="checkpoint folder"):
        fit(Strategy(), ckpt_path=tmp_path)

    second = fit(Strategy(), first.lightning_module)
    with pytest.raises(paramd.Error, match="optimizer is gone"):
        first.save_checkpoint(tmp_path / "b.ckpt")
    first.save_checkpoint(tmp_path / "b.ckpt", weights_only=True)
    torch.testing.assert_close(weights(tmp_path / "b.ckpt"), weights(second))

"""Checkpoints, resuming, the best model, and going on after a restart."""

import contextlib
import json
import os
import shutil
from unittest import mock

import pytest
import torch
import transformers

import paramd
from runs import Crash, assert_same_run, column, crash, trained, weights_of
from tiny_training import language_model

SAVING = {"save_strategy": "steps", "save_steps": 2}
SCHEDULED = {"max_steps": 10, "warmup_steps": 6, "rows": 12, **SAVING}


def checkpoints_in(folder):
    return sorted(int(each.name.split("-")[1]) for each in folder.glob("checkpoint-*"))


def assert_ends_alike(resumed, unbroken):
    """A resumed Trainer's summary counts only its own steps, with paramd or without."""
    torch.testing.assert_close(weights_of(resumed), weights_of(unbroken), rtol=2e-5, atol=2e-5)
    for key in ("loss", "learning_rate", "grad_norm"):
        assert column(resumed, key) == pytest.approx(column(unbroken, key), rel=2e-5)


@pytest.fixture(params=["copied", "downloaded"])
def where(request, start_anew, monkeypatch):
    if request.param == "downloaded":
        monkeypatch.delenv("PARAMD_SNAPSHOT_DIR")
    return request.param


@pytest.mark.parametrize("step", [4, 6])
def test_a_new_run_resumes_from_a_checkpoint(make, start_anew, job_name, tmp_path, where, step):
    first = trained(make(language_model(dropout=0.1), **SCHEDULED))
    first.job.close()
    start_anew(job_name + "-resumed")
    folder = tmp_path / "ours" / f"checkpoint-{step}"
    resumed = trained(make(language_model(dropout=0.1), **SCHEDULED), folder)
    assert "-resumed" in resumed.job.name
    assert resumed.job.step == 10
    assert_ends_alike(resumed, trained(make.plain(language_model(dropout=0.1), **SCHEDULED)))


def test_a_checkpoint_outlives_its_cluster_and_its_path(make, where, ctl, tmp_path):
    first = trained(make(**SCHEDULED))
    unbroken, name = weights_of(first), first.job.name
    first.job.close()
    ctl.text("job", "delete", name)
    moved = shutil.copytree(tmp_path / "ours" / "checkpoint-4", tmp_path / "a b'c")
    shutil.rmtree(tmp_path / "ours")
    torch.testing.assert_close(weights_of(trained(make(**SCHEDULED), moved)), unbroken)


def test_the_same_trainer_goes_back_to_its_checkpoint_in_place(make, tmp_path):
    ours = trained(make(**SCHEDULED))
    job, unbroken = ours.job, weights_of(ours)
    ours.train(tmp_path / "ours" / "checkpoint-4")
    assert (ours.job, job.step) == (job, 10)
    torch.testing.assert_close(weights_of(ours), unbroken)


def test_a_plain_checkpoint_resumes_here_but_ours_is_refused_there(make, tmp_path):
    plain = trained(make.plain(**SCHEDULED))
    assert_ends_alike(trained(make(**SCHEDULED), tmp_path / "plain" / "checkpoint-4"), plain)
    with pytest.raises(RuntimeError, match="transformers to-plain"):
        make.plain(**SCHEDULED).train(str(tmp_path / "ours" / "checkpoint-6"))


def test_save_only_model_takes_no_snapshot_and_resuming_it_warns(make, tmp_path, caplog):
    trained(make(**SAVING))  # Its optimizer must not be taken for the next run's.
    ours = trained(make(save_only_model=True, learning_rate=0.02, **SAVING))
    assert [each.name for each in ours.job.snapshots()] == ["auto-0"]
    trained(make.plain(save_only_model=True, learning_rate=0.02, **SAVING))
    resumed = trained(make(), tmp_path / "ours" / "checkpoint-4")
    assert "holds only the model" in caplog.text
    assert_same_run(resumed, trained(make.plain(), str(tmp_path / "plain" / "checkpoint-4")))


def test_rotation_deletes_snapshots_with_their_checkpoints(make, tmp_path, where):
    ours = trained(make(save_total_limit=2, **SCHEDULED))
    assert checkpoints_in(tmp_path / "ours") == [8, 10]
    assert [each.step for each in ours.job.snapshots()] == [0, 8, 10]


def test_an_old_checkpoint_stays_until_the_next_is_whole(make, disk, tmp_path, monkeypatch):
    class FillDisk(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 3:
                ours._managed.saves.wait()
                faults.enter_context(disk.fault("full"))

    with paramd.LocalCluster(1) as cluster, contextlib.ExitStack() as faults:
        monkeypatch.setenv("PARAMD_ADDRESS", cluster.address)
        monkeypatch.setenv("PARAMD_SNAPSHOT_DIR", str(cluster.data_dir / "snapshots"))
        ours = make(save_total_limit=1, max_steps=4, trainer={"callbacks": [FillDisk()]}, **SAVING)
        with pytest.raises(paramd.Error, match="No space left"):
            ours.train()
        ours.job.close()
    assert checkpoints_in(tmp_path / "ours") == [2, 4]


def test_resuming_passes_over_a_checkpoint_without_its_snapshot(make, ctl, tmp_path, caplog):
    first = trained(make(**SAVING))
    name, unbroken = first.job.name, weights_of(first)
    first.job.close()
    shutil.rmtree(tmp_path / "ours" / "checkpoint-6" / "paramd")
    shutil.rmtree(tmp_path / "ours" / "checkpoint-4" / "paramd")
    trained(make(**SAVING, output_dir=str(tmp_path / "other")), tmp_path / "ours" / "checkpoint-4")
    ctl.text("job", "delete", name)
    with pytest.raises(paramd.Error, match="checkpoint-6 lacks the optimizer's state"):
        make(**SAVING).train(tmp_path / "ours" / "checkpoint-6")
    resumed = trained(make(**SAVING), True)
    assert f"resuming from {tmp_path}/ours/checkpoint-4" in caplog.text
    torch.testing.assert_close(weights_of(resumed), unbroken)


def test_another_global_batch_on_other_ranks_is_refused_with_the_remedy(make, tmp_path):
    trained(make(gradient_accumulation_steps=2, **SAVING))
    file = tmp_path / "ours" / "checkpoint-2" / "paramd.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"world_size": 2}))
    with pytest.raises(paramd.Error, match=r"4 samples a step.*gradient_accumulation_steps=2"):
        make().train(file.parent)


def preferring(step):
    """Arguments by which the best model is that step's."""

    def build(make, **arguments):
        def metrics(_):
            return {"distance": abs(trainer.state.global_step - step)}

        trainer = make(
            eval_strategy="steps",
            eval_steps=2,
            load_best_model_at_end=True,
            metric_for_best_model="distance",
            greater_is_better=False,
            trainer={"compute_metrics": metrics},
            **SAVING | arguments,
        )
        return trainer

    return build


@pytest.mark.parametrize("arguments", [{"save_total_limit": 1}, {"save_only_model": True}, {}])
def test_the_best_model_is_what_is_evaluated_and_exported(make, tmp_path, arguments):
    ours = trained(preferring(2)(make, **arguments))
    plain = trained(preferring(2)(make.plain, **arguments))
    assert_same_run(ours, plain)
    assert checkpoints_in(tmp_path / "ours") == checkpoints_in(tmp_path / "plain")
    assert ours.evaluate()["eval_loss"] == pytest.approx(column(ours, "eval_loss")[0])
    ours.job.export(tmp_path / "export")
    best = weights_of(tmp_path / "ours" / "checkpoint-2")
    torch.testing.assert_close(weights_of(tmp_path / "export"), best, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("event", "step"),
    [
        ("on_step_begin", 0),
        ("on_substep_end", 3),
        ("on_step_end", 3),  # The epoch's last step, which is short.
        ("on_evaluate", 4),  # Before that step's checkpoint.
        ("on_train_end", 8),  # After the best model is loaded.
    ],
)
def test_a_restarted_run_is_the_unbroken_one(make, start_anew, tmp_path, event, step):
    def build(make):
        trainer = preferring(4)(
            make,
            model=language_model(dropout=0.1),
            rows=10,
            gradient_accumulation_steps=2,
            max_steps=20,
            warmup_steps=5,
            logging_steps=3,
            include_num_input_tokens_seen="all",
        )
        trainer.add_callback(transformers.EarlyStoppingCallback(2))
        return trainer

    crash(build(make), event, step)
    start_anew()
    found = transformers.trainer_utils.get_last_checkpoint(tmp_path / "ours")
    restarted, plain = trained(build(make), found), trained(build(make.plain))
    assert restarted.job.step == 8
    assert_same_run(restarted, plain)
    assert checkpoints_in(tmp_path / "ours") == [2, 4, 6, 8]
    for last in ("checkpoint-4", "checkpoint-8"):
        torch.testing.assert_close(*(weights_of(tmp_path / x / last) for x in ("ours", "plain")))


def test_a_resumed_run_is_restarted_at_its_step_not_at_its_checkpoint(
    make, start_anew, job_name, tmp_path, where
):
    first = trained(make(**SCHEDULED, output_dir=str(tmp_path / "first")))
    unbroken = weights_of(first)
    first.job.close()
    folder = tmp_path / "first" / "checkpoint-4"
    start_anew(job_name + "-resumed")
    crash(make(**SCHEDULED), "on_step_end", 7, folder)
    start_anew(job_name + "-resumed")
    restarted = make(**SCHEDULED)
    forwards = []
    restarted.model.register_forward_hook(lambda *_: forwards.append(1))
    torch.testing.assert_close(weights_of(trained(restarted, folder)), unbroken)
    assert len(forwards) == 3


def test_a_restart_in_the_second_call_of_train_keeps_what_the_first_saved(
    make, start_anew, tmp_path
):
    first = trained(make(max_steps=3))
    first.save_model(tmp_path / "stage-1")
    saved, loss = weights_of(first), first.evaluate()["eval_loss"]
    crash(first, "on_step_end", 2)
    start_anew()
    restarted = trained(make(max_steps=3))
    restarted.save_model(tmp_path / "stage-1")
    assert restarted.evaluate()["eval_loss"] == loss
    assert_same_run(trained(restarted), trained(trained(make.plain(max_steps=3))))
    assert torch.equal(
        weights_of(tmp_path / "stage-1")["model.norm.weight"], saved["model.norm.weight"]
    )


def test_a_restarted_script_may_leave_out_what_it_has_finished(make, start_anew, tmp_path):
    second = {"output_dir": str(tmp_path / "fold-1"), "rows": 12}
    trained(make(output_dir=str(tmp_path / "fold-0")))
    crash(make(**second), "on_step_end", 3)
    start_anew()
    assert_same_run(trained(make(**second)), trained(make.plain(**second)))


def test_two_scripts_of_one_worker_get_two_jobs(make, start_anew, monkeypatch):
    monkeypatch.setenv("PARAMD_RUN_PID", str(os.getpid()))
    trained(make()).job.close()
    start_anew()
    monkeypatch.setattr("sys.argv", ["train.py", "--learning_rate=0.02"])
    assert_same_run(trained(make(learning_rate=0.02)), trained(make.plain(learning_rate=0.02)))


def test_a_restart_ignores_snapshots_from_before_a_resume(
    make, start_anew, job_name, tmp_path, monkeypatch
):
    def resumed(name):
        start_anew(job_name + name)
        return make(**SCHEDULED | {"rows": 16, "save_steps": 5}, output_dir=str(tmp_path / name))

    monkeypatch.delenv("PARAMD_SNAPSHOT_DIR")
    trained(make(**SCHEDULED)).job.close()
    checkpoint = tmp_path / "ours" / "checkpoint-4"
    shutil.rmtree(checkpoint / "paramd")  # So that it goes on in the job that wrote it.
    unbroken = trained(resumed("unbroken"), checkpoint)
    expected = weights_of(unbroken)
    unbroken.job.close()
    crash(resumed("broken"), "on_step_end", 8, checkpoint)
    torch.testing.assert_close(weights_of(trained(resumed("broken"), checkpoint)), expected)


def test_a_restart_never_clears_a_whole_checkpoint(make, start_anew, tmp_path):
    crash(make(save_total_limit=1, **SAVING), "on_step_begin", 4)
    start_anew()
    restarted = make(save_total_limit=1, **SAVING)
    restarted.model.save_pretrained = mock.Mock(side_effect=Crash)
    with pytest.raises(Crash):
        restarted.train()
    assert checkpoints_in(tmp_path / "ours") == [4]
    assert trained(make(), True).state.global_step == 6


def test_a_best_checkpoint_without_a_model_file_is_loaded_from_its_snapshot(make, tmp_path):
    expected = weights_of(trained(preferring(2)(make)))
    (tmp_path / "ours" / "checkpoint-2" / "model.safetensors").unlink()
    resumed = trained(preferring(2)(make), tmp_path / "ours" / "checkpoint-4")
    torch.testing.assert_close(weights_of(resumed), expected, rtol=0, atol=0)


def test_downloads_share_the_frozen_weights_and_resume(
    make, start_anew, job_name, tmp_path, monkeypatch
):
    def build(make):
        model = language_model()
        model.model.layers[0].requires_grad_(False)
        return make(model, **SAVING)

    monkeypatch.delenv("PARAMD_SNAPSHOT_DIR")
    trained(build(make))
    frozen = list((tmp_path / "ours").glob("checkpoint-*/paramd/jobs/*/files/frozen-*"))
    assert [each.stat().st_nlink for each in frozen] == [3, 3, 3]
    start_anew(job_name + "-resumed")
    resumed = trained(build(make), tmp_path / "ours" / "checkpoint-4")
    assert_ends_alike(resumed, trained(build(make.plain)))


def test_a_rollback_ends_the_run_and_a_restart_goes_on_from_the_snapshot(make, start_anew):
    class RollBack(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 5:
                broken._managed.saves.wait()
                broken.job.restore(broken.job.snapshots()[-1].name)

    broken = make(trainer={"callbacks": [RollBack()]}, **SCHEDULED)
    with pytest.raises(paramd.StepAborted, match="is at step 4, not 5"):
        broken.train()
    broken.job.close()
    start_anew()
    assert_same_run(trained(make(**SCHEDULED)), trained(make.plain(**SCHEDULED)))


def test_a_run_without_a_name_never_joins_an_old_job(make, monkeypatch, job_name):
    trained(make()).job.close()
    monkeypatch.delenv("PARAMD_JOB_NAME")
    assert not trained(make()).job.name.startswith(job_name)

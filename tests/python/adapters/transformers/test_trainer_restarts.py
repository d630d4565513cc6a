"""A run that is restarted or run again ends as the unbroken one, or stops and keeps its job."""

import shutil
import threading

import pytest
import torch
import transformers

import paramd
from paramctl import Paramctl
from runs import assert_same_run, column, crash, trained, weights_of
from tiny_training import VOCABULARY, language_model, rows

SAVING = {"save_strategy": "steps", "save_steps": 2}
PERSISTENT = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "max_steps": 9}


def counting_forwards(trainer):
    forwards = []
    trainer.model.register_forward_hook(lambda *_: forwards.append(1))
    return forwards


@pytest.mark.parametrize("name", ["_total_loss_scalar", "_initial_global_step"])
def test_a_counter_that_transformers_has_renamed_is_an_error(make, name):
    class Renaming(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            delattr(ours, name)

    ours = make(trainer={"callbacks": [Renaming()]})
    with pytest.raises(AttributeError, match=name):
        ours.train()
    assert ours.job.step == 0


def test_a_restart_keeps_what_callbacks_have_changed(make, start_anew):
    class Meddler(transformers.TrainerCallback):
        steps = 0

        def on_step_end(self, args, state, control, model, optimizer, **_):
            self.steps += 1
            if self.steps == 1:
                model.model.layers[0].requires_grad_(False)
                model.model.layers[1].self_attn.attention_dropout = 0.3
                optimizer.param_groups[0]["weight_decay"] = 2.0
            if self.steps == 5:
                model.requires_grad_(True)

    crash(make(trainer={"callbacks": [Meddler]}), "on_step_end", 3)
    start_anew()
    restarted = trained(make(trainer={"callbacks": [Meddler]}))
    assert_same_run(restarted, trained(make.plain(trainer={"callbacks": [Meddler]})))


def masking(features):
    batch = transformers.default_data_collator(features)
    batch["input_ids"][torch.rand(batch["input_ids"].shape) < 0.3] = VOCABULARY - 1
    return batch


@pytest.mark.parametrize(
    ("step", "arguments"),
    [
        (3, {}),
        (4, {"gradient_accumulation_steps": 2}),  # An epoch's first.
        (2, {"train_sampling_strategy": "group_by_length", "gradient_accumulation_steps": 2}),
        (3, {"dataloader_num_workers": 1}),
        (2, PERSISTENT),
    ],
)
def test_a_restart_draws_the_same_numbers_while_loading_data(make, start_anew, step, arguments):
    def build(make):
        given = {"data_collator": masking}
        return make(language_model(dropout=0.1), trainer=given, rows=12, **arguments)

    crash(build(make), "on_step_end", step)
    start_anew()
    assert_same_run(trained(build(make)), trained(build(make.plain)))


def test_persistent_workers_go_on_in_a_later_epoch_unless_they_draw(make, start_anew, job_name):
    def build(make, **given):
        return make(language_model(dropout=0.1), trainer=given, rows=6, **PERSISTENT)

    crash(build(make), "on_step_end", 5)
    start_anew()
    assert_same_run(trained(build(make)), trained(build(make.plain)))
    start_anew(job_name + "-masking")
    crash(build(make, data_collator=masking), "on_step_end", 5)
    start_anew(job_name + "-masking")
    with pytest.raises(paramd.Error, match="persistent workers draw random numbers"):
        build(make, data_collator=masking).train()


def test_a_restart_stops_if_old_log_entries_are_gone(make, start_anew, tmp_path, monkeypatch):
    monkeypatch.setattr("paramd.transformers._progress._LOG_BYTES", 200)
    crash(make(), "on_step_end", 5)
    shutil.rmtree(tmp_path / "ours" / "_paramd")
    start_anew()
    with pytest.raises(paramd.Error, match="old entries of log_history"):
        make().train()


def test_a_finished_calls_model_is_refused_once_its_weights_are_gone(make, start_anew, monkeypatch):
    monkeypatch.setattr("paramd.transformers._checkpointing._RESULTS_KEPT", 1)
    first = trained(trained(trained(make(max_steps=1))))
    expected = weights_of(first)
    first.job.close()
    start_anew()
    restarted = trained(make(max_steps=1))
    for use in (restarted.evaluate, restarted.save_model):
        with pytest.raises(paramd.Error, match="only its last 1 finished calls"):
            use()
    torch.testing.assert_close(weights_of(trained(trained(restarted))), expected)


def test_a_resize_in_mid_step_changes_nothing(make, monkeypatch):
    class Resize(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            if state.global_step == 2:
                resizing.start()
                while ctl.job(ours.job.name)["phase"] != "stopping":
                    assert resizing.is_alive()

    arguments = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 3}
    with paramd.LocalCluster(2) as cluster:
        monkeypatch.setenv("PARAMD_ADDRESS", cluster.address)
        monkeypatch.setenv("PARAMD_SNAPSHOT_DIR", str(cluster.snapshot_dir))
        ctl, ours = Paramctl(cluster), make(trainer={"callbacks": [Resize]}, **arguments)
        resizing = threading.Thread(target=ctl.text, args=("resize", "1"))
        assert_same_run(trained(ours), trained(make.plain(**arguments)))
        resizing.join()
        assert len(ours.job.routes) == 1
        ours.job.close()


@pytest.mark.parametrize("source", ["file", "checkpoint"])
def test_a_long_log_comes_back(make, start_anew, tmp_path, monkeypatch, source):
    monkeypatch.setattr("paramd.transformers._progress._LOG_BYTES", 400)
    arguments = {"max_steps": 10} | (SAVING if source == "checkpoint" else {})
    crash(make(**arguments), "on_step_end", 9)
    if source == "checkpoint":
        shutil.rmtree(tmp_path / "ours" / "_paramd")
        (tmp_path / "ours" / "checkpoint-9").mkdir()  # As a kill in a save leaves it.
    start_anew()
    assert_same_run(trained(make(**arguments)), trained(make.plain(**arguments)))


def test_a_restart_finds_its_job_with_the_time_in_the_folder(make, start_anew, tmp_path):
    def launch(number):
        start_anew()
        return make(output_dir=str(tmp_path / f"v{number}-20270101-12000{number}"), **SAVING)

    crash(launch(0), "on_step_end", 3)
    crash(launch(1), "on_step_end", 5)
    last = launch(2)
    forwards = counting_forwards(last)
    assert_same_run(trained(last), trained(make.plain(**SAVING)))
    assert len(forwards) == 1


def test_a_number_in_the_folder_is_not_taken_for_the_time(make, start_anew, tmp_path):
    trained(make(output_dir=str(tmp_path / "rows-100000"), max_steps=2)).job.close()
    start_anew()
    second = make(output_dir=str(tmp_path / "rows-200000"), max_steps=2)
    forwards = counting_forwards(second)
    trained(second)
    assert len(forwards) == 2


def test_a_restart_into_a_folder_of_another_name_stops(make, start_anew, tmp_path):
    crash(make(), "on_step_end", 3)
    start_anew()
    with pytest.raises(paramd.Error, match=r"to step 3 with output_dir .*ours, but it is now"):
        make(output_dir=str(tmp_path / "random")).train()
    start_anew()
    assert_same_run(trained(make()), trained(make.plain()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learning_rate": 0.02}, "learning_rate was 0.01, not 0.02"),
        ({"trainer": {"train_dataset": rows(24, seed=5)}}, "the training data has changed"),
        ({"dataloader_drop_last": True}, "dataloader_drop_last was False, not True"),
        ({"max_steps": 2}, "past the 2 that are asked for"),
    ],
)
def test_running_again_with_other_settings_is_refused(make, start_anew, change, message):
    first = trained(make(max_steps=3))
    expected = weights_of(first)
    first.job.close()
    start_anew()
    with pytest.raises(paramd.Error, match=message):
        make(**{"max_steps": 3} | change).train()
    start_anew()
    torch.testing.assert_close(weights_of(trained(make(max_steps=3, logging_steps=2))), expected)


def test_running_again_for_longer_trains_on(make, start_anew):
    trained(make(max_steps=3, lr_scheduler_type="constant")).job.close()
    start_anew()
    longer = trained(make(lr_scheduler_type="constant"))
    plain = trained(make.plain(lr_scheduler_type="constant"))
    torch.testing.assert_close(weights_of(longer), weights_of(plain))


@pytest.mark.parametrize("change", [{}, {"max_grad_norm": 0.01}])
def test_a_checkpoint_counts_although_the_job_is_further(make, start_anew, tmp_path, change):
    trained(make(**SAVING)).job.close()
    checkpoint = tmp_path / "ours" / "checkpoint-2"
    start_anew()
    crash(make(**SAVING | change), "on_step_end", 3, checkpoint)
    start_anew()
    restarted = make(**SAVING | change)
    forwards = counting_forwards(restarted)
    trained(restarted, checkpoint)
    assert len(forwards) == 3
    trained(make.plain(**SAVING))
    plain = trained(make.plain(**SAVING | change), str(tmp_path / "plain" / "checkpoint-2"))
    torch.testing.assert_close(weights_of(restarted), weights_of(plain), rtol=2e-5, atol=2e-5)
    assert column(restarted, "loss") == pytest.approx(column(plain, "loss"), rel=2e-5)

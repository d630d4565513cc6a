"""After an outage that loses no step, a Trainer goes on, and ends exactly as the unbroken run."""

import contextlib
import itertools
from pathlib import Path

import pytest
import torch
import transformers

import interrupted_trainer
import paramd
import paramd.transformers
import tiny_trl
from interrupted_trainer import Outages
from launching import paramd_run
from outages import CUTS, KILLS, LOST_NODES, cause_outage
from runs import assert_same_run, column, trained
from tiny_training import language_model

pytestmark = pytest.mark.usefixtures("unreliable")

FP16 = {"fp16": {"enabled": True, "initial_scale_power": 18, "hysteresis": 1}}
FP16 |= {"gradient_clipping": "auto", "train_batch_size": "auto"}


@pytest.fixture
def both(make, tmp_path):
    """Trains a broken run and an unbroken one, checks that they are alike, and returns them."""

    def both(outages, model=language_model, **arguments):
        broken = make(model(), **arguments)
        broken.add_callback(outages)
        broken.train()
        assert not outages.pending
        unbroken = trained(make(model(), output_dir=str(tmp_path / "unbroken"), **arguments))
        assert_same_run(broken, unbroken, tolerance=0)
        return broken, unbroken

    return both


@pytest.mark.parametrize(
    ("unreliable", "more"),
    [(CUTS, {}), (KILLS, {"deepspeed": FP16, "fp16": True}), (LOST_NODES, {})],
    ids=["cuts", "kills in fp16", "lost nodes"],
    indirect=["unreliable"],
)
def test_an_aborted_step_is_computed_again(both, repeats, more):
    ours, _ = both(
        Outages(on_substep_end=[0, 4], on_pre_optimizer_step=[2]),
        lambda: language_model(dropout=0.1),
        rows=16,  # An epoch's third step is short.
        gradient_accumulation_steps=3,
        activation_checkpointing=True,
        label_smoothing_factor=0.1,  # This pops the labels from the batch.
        include_num_input_tokens_seen="all",
        max_grad_norm=0.1,
        **more,
    )
    assert repeats() == 3
    assert torch.tensor(column(ours, "grad_norm")).isfinite().all() == (not more)


class Meter:
    total = 0.0


class Stateful(paramd.transformers.Trainer):
    """Its loss depends on what earlier micro-batches have left in it."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.calls, self.meter, self.losses = 0, Meter(), []
        self.generator = torch.Generator().manual_seed(5)
        self.model.register_buffer("baseline", torch.zeros(()))
        self.local = torch.nn.Parameter(torch.ones(()))

    def compute_loss(self, model, inputs, *args, **kwargs):
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        if not model.training:
            return loss
        self.calls += 1
        self.meter.total += loss.item()
        self.losses.append(loss.item())
        self.log({"calls": self.calls})
        model.baseline.lerp_(loss.detach(), 0.1)
        weight = torch.rand((), generator=self.generator) + self.meter.total / self.calls
        return loss * self.local * (weight + model.baseline)


def test_what_a_subclass_keeps_is_counted_once(both, repeats):
    outages = Outages(on_substep_end=[1, 3], on_pre_optimizer_step=[1])
    broken, unbroken = both(outages, kind=Stateful, gradient_accumulation_steps=2, max_steps=4)
    assert repeats() == 3
    assert (broken.calls, broken.losses) == (8, unbroken.losses)
    assert broken.local.grad == unbroken.local.grad


def test_a_repeat_that_is_aborted_too_is_repeated(make, repeats, tmp_path):
    ours, forwards = make(language_model(dropout=0.1)), itertools.count()
    ours.model.lm_head.register_forward_hook(
        lambda *_: cause_outage() if next(forwards) in (2, 3) else None
    )
    ours.train()
    assert repeats() == 2
    unbroken = make(language_model(dropout=0.1), output_dir=str(tmp_path / "unbroken"))
    assert_same_run(ours, trained(unbroken), tolerance=0)


@pytest.mark.parametrize("sees_snapshots", [True, False])
def test_outages_in_evaluation_logging_and_saving(
    both, make, monkeypatch, tmp_path, sees_snapshots
):
    if not sees_snapshots:
        monkeypatch.delenv("PARAMD_SNAPSHOT_DIR")
    outages = Outages(on_prediction_step=[2], on_log=[3], on_evaluate=[4], on_save=[6])
    saving = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    _, unbroken = both(outages, **saving)
    resumed = make(output_dir=str(tmp_path / "resumed"), **saving)
    resumed.train(str(tmp_path / "ours" / "checkpoint-4"))
    assert column(resumed, "eval_loss") == column(unbroken, "eval_loss")


def test_a_read_of_the_whole_model_begins_again(make, monkeypatch):
    ours, reads = trained(make(max_steps=1)), itertools.count()
    expected, read_whole = ours.job.state_dict(), ours.job._weights.read_whole

    def interrupted(parts):
        if next(reads) == 0:
            cause_outage(wait=True)
        return read_whole(parts)

    monkeypatch.setattr(ours.job._weights, "read_whole", interrupted)
    torch.testing.assert_close(ours.job.state_dict(), expected, rtol=0, atol=0)
    assert next(reads) == 2


def test_a_checkpoint_that_loses_its_snapshot_is_not_resumed_from(make, disk, caplog):
    class Interrupting(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                stack.enter_context(disk.fault("stall-writes"))
            if state.global_step == 3:
                cause_outage()
                stack.close()

    with contextlib.ExitStack() as stack:
        ours = make(save_strategy="steps", save_steps=2, trainer={"callbacks": [Interrupting]})
        ours.train()
    assert "an outage cost the checkpoint of step 2 its snapshot" in caplog.text
    folder = Path(ours.args.output_dir)
    assert (folder / "checkpoint-4" / "paramd").is_dir()
    with pytest.raises(paramd.Error, match="lacks the optimizer's state"):
        ours.train(str(folder / "checkpoint-2"))


def with_a_hidden_counter(trainer):
    counter = itertools.count(1)
    trainer.model.lm_head.register_forward_hook(lambda _, __, logits: logits * next(counter))


def with_a_large_tensor_that_changes(trainer):
    def count(*_):
        trainer.seen.data += 1

    trainer.seen = torch.zeros(1 << 20)
    trainer.model.register_forward_pre_hook(count)


def with_a_gradient_from_a_callback(trainer):
    class Penalty(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            model.lm_head.weight.square().sum().backward()

    trainer.add_callback(Penalty)


def with_a_write_after_each_step(trainer):
    class Writing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.load_state_dict(trainer.job.state_dict())

    trainer.add_callback(Writing)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_a_hidden_counter, "its losses come out differently"),
        (with_a_large_tensor_that_changes, "it changes a local parameter or a large tensor"),
        (with_a_gradient_from_a_callback, "the script changes gradients outside"),
        (with_a_write_after_each_step, "the script has just written to the job"),
    ],
)
def test_a_step_that_would_come_out_differently_is_aborted(make, change, reason):
    ours = make(trainer={"callbacks": [Outages(on_pre_optimizer_step=[2])]})
    change(ours)
    with pytest.raises(paramd.StepAborted, match=reason):
        ours.train()
    assert ours.job.step == 2


def test_grpo_generates_and_scores_once(repeats, tmp_path):
    def mix_in(kind):
        is_trainer = issubclass(kind, transformers.Trainer)
        return type("Ours", (paramd.transformers.Trainer, kind), {}) if is_trainer else kind

    def run(name, *callbacks):
        trainer = tiny_trl.build("GRPO", models, tmp_path / name, mix_in, **arguments)
        trainer.reward_funcs[0].register_forward_hook(lambda *_: scorings.append(name))
        for callback in callbacks:
            trainer.add_callback(callback)
        return trained(trainer)

    models, scorings = tiny_trl.save_models(tmp_path / "models"), []
    arguments = {"num_iterations": 2, "gradient_accumulation_steps": 2, "logging_steps": 2}
    broken = run("broken", Outages(on_substep_end=[0, 1], on_pre_optimizer_step=[2]))
    assert_same_run(broken, run("unbroken"), tolerance=0)
    assert repeats() == 3
    assert scorings.count("broken") == scorings.count("unbroken")


@pytest.mark.slow
def test_two_ranks_are_not_restarted(tmp_path):
    models = tiny_trl.save_models(tmp_path / "models")
    log = paramd_run(tmp_path, "--nproc-per-node=2", interrupted_trainer.__file__, models)
    assert "restarting the workers" not in log
    assert "had to give up its gradients" in log  # Rank 0 has called rank 1 back.
    for number in range(len(interrupted_trainer.CASES)):
        assert_same_run(tmp_path / f"broken-{number}", tmp_path / f"unbroken-{number}", tolerance=0)

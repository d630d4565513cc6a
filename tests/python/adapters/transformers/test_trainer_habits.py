"""Callbacks that use gradients and weights, and optimizers that run in the trainers."""

import pytest
import torch
import transformers

from interrupted_trainer import Outages
from outages import KILLS
from runs import assert_same_run, trained
from tiny_training import language_model


class Meddling(transformers.TrainerCallback):
    def __init__(self):
        self.norms = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.norms.append([x.grad.norm().item() for x in model.parameters() if x.grad is not None])
        model.lm_head.weight.grad[:5] = 0

    def on_step_end(self, args, state, control, model, **_):
        model.model.norm.weight.data.clamp_(0.99, 1.01)


def meddled(trainer, *callbacks):
    for callback in (meddling := Meddling(), *callbacks):
        trainer.add_callback(callback)
    return trained(trainer), meddling.norms


@pytest.mark.parametrize("optim", ["adamw_torch", "adafactor"])
def test_callbacks_see_and_change_what_they_do_plainly(make, optim):
    arguments = {"optim": optim, "gradient_accumulation_steps": 2, "max_grad_norm": 0.5}
    (ours, seen), (plain, expected) = (meddled(each(**arguments)) for each in (make, make.plain))
    assert_same_run(ours, plain, tolerance=1e-4)
    torch.testing.assert_close(seen, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("unreliable", [KILLS], indirect=True)
def test_their_work_counts_once_when_a_step_is_computed_again(unreliable, make, repeats, tmp_path):
    arguments = {"optim": "adafactor", "gradient_accumulation_steps": 2, "max_steps": 4}
    outages = Outages(on_substep_end=[1], on_pre_optimizer_step=[2], on_step_end=[2])
    broken, seen = meddled(make(**arguments), outages)
    unbroken, expected = meddled(make(output_dir=str(tmp_path / "unbroken"), **arguments))
    assert not outages.pending
    assert repeats() == 2
    assert_same_run(broken, unbroken, tolerance=0)
    assert seen == expected


def test_adafactor_resumes_from_a_checkpoint(make, start_anew, tmp_path):
    arguments = {"optim": "adafactor", "save_strategy": "steps", "save_steps": 3}
    first = trained(make(**arguments))
    expected = first.job.state_dict()
    first.job.close()
    start_anew("second")
    second = make(**arguments)
    second.train(str(tmp_path / "ours" / "checkpoint-3"))
    torch.testing.assert_close(second.job.state_dict(), expected, rtol=0, atol=0)


def test_layers_are_thawed_while_training(make):
    class Thawing(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, optimizer, **_):
            if state.global_step == 2:
                model.model.layers[0].requires_grad_(True)
                optimizer.add_param_group({"params": model.model.layers[0].parameters()})
                scheduler = _["lr_scheduler"]
                scheduler.base_lrs.append(args.learning_rate)
                scheduler.lr_lambdas.append(scheduler.lr_lambdas[0])

    def run(build):
        model = language_model()
        model.model.layers[0].requires_grad_(False)
        return trained(build(model, trainer={"callbacks": [Thawing()]}))

    assert_same_run(run(make), run(make.plain))

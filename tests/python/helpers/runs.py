"""Compares the runs of Trainers."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file


def trained(trainer, *args):
    trainer.train(*args)
    return trainer


class Crash(Exception):
    pass


class CrashIn(transformers.TrainerCallback):
    def __init__(self, event, step):
        def crash(args, state, control, **_):
            if state.global_step == step:
                raise Crash

        setattr(self, event, crash)


def crash(trainer, event, step, *args):
    trainer.add_callback(CrashIn(event, step))
    with pytest.raises(Crash):
        trainer.train(*args)
    trainer.job.close()


def weights_of(source):
    """Of a Trainer, or of a folder that one saved."""
    if isinstance(source, transformers.Trainer):
        return {key: value.clone() for key, value in source.model.state_dict().items()}
    return load_file(source / "model.safetensors")


def history_of(source):
    """What was logged, but for times."""
    if isinstance(source, transformers.Trainer):
        entries = source.state.log_history
    else:
        entries = json.loads((source / "trainer_state.json").read_text())["log_history"]
    is_time = ("time", "second")
    return [{key: x for key, x in each.items() if not key.endswith(is_time)} for each in entries]


def column(source, key):
    return [entry[key] for entry in history_of(source) if key in entry]


def assert_same_run(actual, expected, tolerance=2e-5):
    limits = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(weights_of(actual), weights_of(expected), **limits)
    torch.testing.assert_close(history_of(actual), history_of(expected), **limits, equal_nan=True)


def similarity(actual, expected, part):
    """The cosine between the tensors with `part` in their names. It suits those that start at 0."""
    keys = [key for key in expected if part in key]
    flat = (torch.cat([each[key].float().flatten() for key in keys]) for each in (actual, expected))
    return torch.cosine_similarity(*flat, dim=0).item()


def with_adapters(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)

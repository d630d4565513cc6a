"""Builds a plain Trainer and paramd's alike, in this process."""

import collections

import pytest
import transformers

import paramd.transformers
import tiny_training
from paramd.transformers import _start


@pytest.fixture
def start_anew(start_anew, monkeypatch):
    def also_forget_calls(*args):
        start_anew(*args)
        monkeypatch.setattr(_start, "_calls", collections.Counter())

    also_forget_calls()
    return also_forget_calls


@pytest.fixture
def make(start_anew, tmp_path):
    """make(...) is paramd's Trainer, and make.plain(...) the reference, with its own folder."""
    made = []

    def build(library, folder, model=None, kind=None, trainer=(), rows=24, **arguments):
        options = tiny_training.DEFAULTS | {"output_dir": str(tmp_path / folder)} | arguments
        data = {"train_dataset": tiny_training.rows(rows), "eval_dataset": tiny_training.rows(8, 1)}
        trainer = data | dict(trainer)
        if "model_init" not in trainer:
            trainer["model"] = model or tiny_training.language_model()
        made.append((kind or library.Trainer)(args=library.TrainingArguments(**options), **trainer))
        made[-1].remove_callback(transformers.PrinterCallback)
        return made[-1]

    def make(*args, **kwargs):
        return build(paramd.transformers, "ours", *args, **kwargs)

    make.plain = lambda *args, **kwargs: build(transformers, "plain", *args, **kwargs)
    yield make
    for trainer in made:
        if job := getattr(trainer, "job", None):
            job.close()

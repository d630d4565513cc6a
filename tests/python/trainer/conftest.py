"""Builds a plain Trainer and paramd's alike, in this process."""

import collections
import itertools

import pytest
import transformers

import paramd.transformers
import tiny_training
from paramd.transformers import _residence, _start


@pytest.fixture
def start_anew(cluster, job_name, monkeypatch):
    """Each call stands for a new process: of this test's run, or of another."""

    def start_anew(run=job_name):
        monkeypatch.setenv("PARAMD_JOB_NAME", run)
        monkeypatch.setattr(_start, "_calls", collections.Counter())
        monkeypatch.setattr(_residence, "_evaluations", itertools.count())
        monkeypatch.setattr(_residence, "_jobs", {})

    monkeypatch.setenv("PARAMD_ADDRESS", cluster.address)
    monkeypatch.setenv("PARAMD_SNAPSHOT_DIR", str(cluster.data_dir / "snapshots"))
    start_anew()
    return start_anew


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

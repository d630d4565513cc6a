"""What the adapters have stored in a release still opens, and training goes on from it."""

import collections
import gc
import os
import shutil
from pathlib import Path

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState

import paramd.accelerate
import paramd.lightning
import paramd.transformers
from paramd.transformers import _start
from paramd.transformers.__main__ import main
from stored_runs import with_accelerate, with_engine, with_lightning, with_trainer

DATA = Path(__file__).parents[2] / "data" / "frameworks"


@pytest.fixture(autouse=True)
def stored(start_anew, tmp_path, monkeypatch):
    """A copy of the data is the current folder."""
    monkeypatch.chdir(shutil.copytree(DATA, tmp_path / "stored"))
    monkeypatch.setattr(_start, "_calls", collections.Counter())
    yield
    gc.collect()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("run", "ours", "plain", "checkpoint"),
    [
        (
            with_trainer,
            lambda: paramd.transformers.Trainer,
            transformers.Trainer,
            "trainer/checkpoint-2",
        ),
        (
            with_accelerate,
            lambda: paramd.accelerate.Accelerator,
            accelerate.Accelerator,
            "accelerate",
        ),
        (with_lightning, paramd.lightning.Strategy, "auto", "lightning/epochs-1.ckpt"),
    ],
    ids=["Trainer", "Accelerate", "Lightning"],
)
def test_a_checkpoint_resumes(run, ours, plain, checkpoint):
    torch.testing.assert_close(run(ours(), checkpoint), run(plain))


def test_an_engines_checkpoint_resumes():
    torch.testing.assert_close(with_engine("engine"), with_engine())


def test_a_stored_checkpoint_converts_for_a_plain_trainer():
    assert main(["to-plain", "trainer/checkpoint-2", "plain"]) == 0
    resumed = with_trainer(transformers.Trainer, "plain")
    torch.testing.assert_close(resumed, with_trainer(transformers.Trainer))


@pytest.mark.parametrize("checkpoint", [None, "without-copy"], ids=["last step", "checkpoint"])
def test_a_trainer_goes_on_in_a_stored_job(start_anew, checkpoint, caplog):
    start_anew("stored" if checkpoint is None else "another")
    with paramd.LocalCluster(1, "cluster") as cluster:
        os.environ["PARAMD_ADDRESS"] = cluster.address
        del os.environ["PARAMD_SNAPSHOT_DIR"]
        ours = with_trainer(paramd.transformers.Trainer, checkpoint)
    assert ("goes on after step 3" in caplog.text) == (checkpoint is None)
    torch.testing.assert_close(ours, with_trainer(transformers.Trainer))

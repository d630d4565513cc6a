"""Unchanged scripts on two ranks under paramd-run, against one plain process."""

import csv
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers

from hub import download
from launching import paramd_run
from tiny_lightning import assert_same, fit, weights

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[4] / "examples" / "zero3" / "lightning_qwen2.py"

SCRIPT = """
import os, signal
import lightning, pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy
from tiny_lightning import fit

class Kill(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 5 and trainer.global_rank == 1 and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)

strategy = DeepSpeedStrategy(stage=3, offload_optimizer=True)
callbacks = [ModelCheckpoint("out", save_last=True), Kill()]
trainer = fit(strategy, ckpt_path="last", callbacks=callbacks, devices=2, **{options})
assert type(trainer.lightning_module.net[0].weight).__name__ == "LazyTensor"

with pytest.raises(RuntimeError, match="DDPStrategy would train without paramd"):
    fit("ddp", devices=2)
with pytest.raises(RuntimeError, match="fabric's DeepSpeedStrategy would train without paramd"):
    lightning.Fabric(strategy="deepspeed")
import pytorch_lightning
with pytest.raises(RuntimeError, match="Import lightning.pytorch instead"):
    pytorch_lightning.Trainer(strategy="deepspeed")
"""


def test_a_deepspeed_script_resumes_after_a_kill(tmp_path):
    options = {"max_epochs": 3, "gradient_clip_val": 0.1, "accumulate_grad_batches": 2}
    (tmp_path / "train.py").write_text(SCRIPT.format(options=options))
    log = paramd_run(tmp_path, "--shards=2", "--nproc-per-node=2", "train.py")
    assert "Restoring states from the checkpoint" in log
    assert_same(tmp_path / "out" / "last.ckpt", fit(**options))


def losses(folder):
    with (folder / "metrics.csv").open() as file:
        return [float(row["loss"]) for row in csv.DictReader(file)]


def test_qwen2_loads_in_configure_model_and_trains_fused(tmp_path, monkeypatch):
    """Qwen2's architecture at a small size, with another model's tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(download("distilbert/distilgpt2"))
    config = transformers.Qwen2Config(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    transformers.Qwen2ForCausalLM(config).save_pretrained("qwen2")
    tokenizer.save_pretrained("qwen2")
    words = [str(EXAMPLE), "--model=qwen2", "--tokens_per_row=32", "--max_steps=6"]
    words += ["--learning_rate=1e-3"]
    paramd_run(
        tmp_path, "--nproc-per-node=2", "--shards=2", *words, "--devices=2", "--output_dir=ours"
    )
    alone = ["--strategy=auto", "--no-fuse", "--batch_size=2", "--output_dir=plain"]
    monkeypatch.setattr(sys, "argv", [*words, *alone])
    example = runpy.run_path(str(EXAMPLE), run_name="__main__")

    ours, plain = tmp_path / "ours", tmp_path / "plain"
    assert len(losses(ours)) == 6
    assert losses(ours) == pytest.approx(losses(plain), rel=1e-5)
    assert weights(ours / "final.ckpt").keys() == weights(plain / "final.ckpt").keys()
    load, tokens = example["LanguageModel"].load_from_checkpoint, torch.arange(8).view(1, 8)
    actual, expected = (load(x / "final.ckpt", fuse=False).model(tokens) for x in (ours, plain))
    torch.testing.assert_close(actual.logits, expected.logits, rtol=0, atol=1e-3)

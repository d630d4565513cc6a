"""A Trainer's job and checkpoints can be exported with the tokenizer that it was given."""

import pytest

from exported import assert_pipeline_is, contents, word_tokenizer
from paramctl import run


@pytest.mark.parametrize("downloads", [False, True])
def test_processing_class_is_exported(make, ctl, tmp_path, monkeypatch, downloads):
    if downloads:
        monkeypatch.delenv("PARAMD_SNAPSHOT_DIR")
    tokenizer = word_tokenizer()
    tokenizer.chat_template = "the run's"
    trainer = make(
        trainer={"processing_class": tokenizer}, max_steps=1, save_strategy="steps", save_steps=1
    )
    trainer.train()
    ctl.text("export", trainer.job.name, tmp_path / "live")
    assert assert_pipeline_is(tmp_path / "live", trainer.model).chat_template == "the run's"
    for number, path in enumerate(["checkpoint-1", "checkpoint-1/paramd"]):
        assert run("export", tmp_path / "ours" / path, tmp_path / str(number)).returncode == 0
        assert contents(tmp_path / str(number)) == contents(tmp_path / "live")

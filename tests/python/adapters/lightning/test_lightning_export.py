"""A LightningModule's checkpoint can be exported as the Transformers model inside it."""

import lightning

import paramd.lightning
from exported import assert_pipeline_is, pretrained
from language_models import lm_loss, tokens
from paramctl import run
from support import sgd
from tiny_lightning import QUIET


class FineTuning(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.language_model = model.train()

    def training_step(self, batch):
        return lm_loss(self.language_model, batch)

    def configure_optimizers(self):
        return sgd(self)


def test_a_checkpoint_is_exported_with_the_pretrained_tokenizer(tmp_path):
    module = FineTuning(pretrained(tmp_path / "base"))
    trainer = lightning.Trainer(strategy=paramd.lightning.Strategy(), max_steps=1, **QUIET)
    trainer.fit(module, iter([tokens(0)]))
    result = run("export", trainer.checkpoint_callback.best_model_path, tmp_path / "out")
    assert result.returncode == 0, result.stderr
    assert_pipeline_is(tmp_path / "out", module.language_model)

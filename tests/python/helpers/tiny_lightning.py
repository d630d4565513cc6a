"""A small LightningModule, its data, and a quiet Trainer."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "use_distributed_sampler": False,
}


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 3))


def batches(size=4, rank=0, ranks=1):
    """Any number of ranks sees the same global batches."""
    generator = torch.Generator().manual_seed(2)
    inputs, targets = (torch.randn(24, width, generator=generator) for width in (6, 3))
    return DataLoader(TensorDataset(inputs[rank::ranks], targets[rank::ranks]), size // ranks)


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = None

    def configure_model(self):
        if self.net is None:
            self.net = network()

    def forward(self, inputs):
        return self.net(inputs)

    def loss(self, batch):
        return nn.functional.mse_loss(self(batch[0]).float(), batch[1].float())

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("loss", self.loss(batch), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02, weight_decay=0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def new_trainer(strategy="auto", callbacks=(), **options):
    defaults = QUIET | {"max_epochs": 2, "enable_checkpointing": bool(callbacks)}
    return lightning.Trainer(strategy=strategy, callbacks=list(callbacks), **defaults | options)


def fit(strategy="auto", module=None, ckpt_path=None, **options):
    """Returns the Trainer."""
    trainer = new_trainer(strategy, **options)
    share = {"rank": trainer.global_rank, "ranks": trainer.world_size}
    trainer.fit(module or Regression(), batches(**share), batches(**share), ckpt_path=ckpt_path)
    return trainer


def weights(source):
    """Of a Trainer or a checkpoint's file."""
    if isinstance(source, lightning.Trainer):
        return {key: x.clone() for key, x in source.lightning_module.state_dict().items()}
    return torch.load(source)["state_dict"]


def assert_same(ours, plain, tolerance=1e-5):
    torch.testing.assert_close(weights(ours), weights(plain), rtol=0, atol=tolerance)

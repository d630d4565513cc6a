"""Outages for Lightning. As a script for two ranks, it trains into `unbroken` and `broken`."""

import itertools
import os
from pathlib import Path

import lightning
import torch
import torchmetrics
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from outages import cause_outage, kill_launchers_shard
from tiny_lightning import Regression, assert_same, fit


class Outages(lightning.Callback):
    """`on_after_backward=[2]` causes an outage when that hook first comes with 2 steps taken."""

    def __init__(self, cause=cause_outage, **steps_by_hook):
        # A repeated step would put an attribute back, so only functions refer to this.
        pending = {(hook, x) for hook, steps in steps_by_hook.items() for x in steps}
        self.have_all_come = lambda: not pending
        for hook in steps_by_hook:

            def strike(trainer, *_, hook=hook):
                if (hook, trainer.global_step) in pending:
                    pending.remove((hook, trainer.global_step))
                    cause()

            setattr(self, hook, strike)


class Logging(Regression):
    """It draws random numbers, has buffers and a metric, and logs through collectives."""

    def __init__(self):
        super().__init__()
        self.norm, self.error, self.calls = nn.BatchNorm1d(6), torchmetrics.SumMetric(), 0

    def forward(self, inputs):
        return self.net(nn.functional.dropout(self.norm(inputs), 0.2, self.training))

    def training_step(self, batch):
        loss = self.loss(batch)
        self.calls += 1
        self.error(loss.detach())
        self.log("train", loss, on_epoch=True, sync_dist=True)
        self.log("error", self.error, on_epoch=True)
        self.log("calls", self.all_gather(torch.tensor(float(self.calls))).sum())
        return {"loss": loss}


def run(folder, strategy, callbacks, **options):
    torch.manual_seed(int(os.environ.get("RANK", "0")))
    options |= {"logger": CSVLogger(folder, "", ""), "log_every_n_steps": 1}
    trainer = fit(strategy, Logging(), callbacks=callbacks, enable_checkpointing=False, **options)
    trainer.save_checkpoint(folder / "final.ckpt")


def assert_same_run(actual, expected):
    assert_same(actual / "final.ckpt", expected / "final.ckpt", tolerance=0)
    assert (actual / "metrics.csv").read_text() == (expected / "metrics.csv").read_text()


if __name__ == "__main__":
    hooks = {"on_after_backward": [2], "on_train_batch_end": [4], "on_validation_batch_start": [6]}
    shards = itertools.cycle([0, 1])
    kills = Outages(lambda: kill_launchers_shard(next(shards)), **hooks)
    outages = [kills] if os.environ["RANK"] == "1" else []
    run(Path("unbroken"), "paramd", [], devices=2)
    run(Path("broken"), "paramd", outages, devices=2)

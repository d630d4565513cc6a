"""A hand-written loop, which runs on either Accelerator."""

import dataclasses
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from support import adamw, loss_of, mlp

CLIP = 0.3


def seeded(build=mlp, seed=0):
    torch.manual_seed(seed)
    return build()


def loader(rows=20, size=2):
    return DataLoader(torch.randn(rows, 12, generator=torch.Generator().manual_seed(1)), size)


def decay(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


@dataclasses.dataclass
class Loop:
    accelerator: Any
    model: nn.Module
    optimizer: Any
    loader: Any
    scheduler: Any
    norms: list = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, accelerator, model=None, data=None):
        model = model or seeded()
        optimizer = adamw(model)
        prepared = accelerator.prepare(model, optimizer, data or loader(), decay(optimizer))
        return cls(accelerator, *prepared)

    def backward(self, rows=None):
        rows = self.loader.dataset[:4] if rows is None else rows
        self.accelerator.backward(loss_of(self.model, rows))

    def clip(self, limit=CLIP):
        return self.accelerator.clip_grad_norm_(self.model.parameters(), limit)

    def train(self, start=0, stop=None):
        """Counts batches."""
        accelerator = self.accelerator
        for index, rows in enumerate(accelerator.skip_first_batches(self.loader, start), start):
            with accelerator.accumulate(self.model):
                self.backward(rows)
                if accelerator.sync_gradients:
                    self.norms.append(self.clip())
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
            if index + 1 == stop:
                break
        return self

    def result(self):
        rates = [group["lr"] for group in self.optimizer.param_groups]
        return weights_of(self.model) | {"rates": rates, "last norm": float(self.norms[-1])}


def weights_of(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)

"""Fits a small network whose weights and optimizer state live in two local shard servers."""

import torch
from torch import nn

import paramd

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)

with (
    paramd.LocalCluster(shards=2) as cluster,
    paramd.attach(model, optimizer, name="sine", address=cluster.address, max_grad_norm=1.0) as job,
):
    while job.step < 300:
        x = 6 * torch.rand(64, 1) - 3
        loss = nn.functional.mse_loss(model(x), x.sin())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if job.step == 1 or job.step % 50 == 0:
            print(f"step {job.step:3}  loss {loss.item():.4f}")

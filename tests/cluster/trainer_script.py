"""Runs in a pod. Trains until the file /tmp/stop appears, then repeats the run without faults."""

import sys
import time
from pathlib import Path

import torch
from torch import nn

import paramd


def attach(name):
    torch.manual_seed(0)
    # The middle weight is large enough to be split over all shards.
    model = nn.Sequential(nn.Linear(8, 701), nn.Tanh(), nn.Linear(701, 601), nn.Linear(601, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    return model, optimizer, paramd.attach(model, optimizer, name=name)


def take_step(model, optimizer, job):
    rows = torch.randn(6, 12, generator=torch.Generator().manual_seed(job.step))
    nn.functional.mse_loss(model(rows[:, :8]), rows[:, 8:]).backward()
    optimizer.step()
    optimizer.zero_grad()


def main(name):
    torch.set_num_threads(1)
    model, optimizer, job = attach(name)
    while not Path("/tmp/stop").exists():
        try:
            take_step(model, optimizer, job)
            print(f"step {job.step}", flush=True)
        except paramd.StepAborted as error:
            print(f"aborted at {job.step}: {error}", flush=True)
            optimizer.zero_grad()
        time.sleep(0.25)  # The control plane needs the cores too.

    *_, unbroken = second = attach("unbroken")
    while unbroken.step < job.step:
        take_step(*second)
    torch.testing.assert_close(job.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    print(f"the weights match after {job.step} steps")


if __name__ == "__main__":
    main(sys.argv[1])

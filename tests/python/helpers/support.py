"""Models, data and ways to run several trainers. The reference is always plain PyTorch."""

import concurrent.futures
import copy
import multiprocessing
import time
from typing import NamedTuple

import torch
from torch import nn

import paramd

DEADLINE = 120
# Where a gradient is nearly zero, Adam multiplies its rounding noise by lr / eps.
ADAM_EPS = 0.01


def mlp(width=16):
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 4))


def wide_mlp():
    """Its middle weights are split across shards and chunks, unevenly."""
    return nn.Sequential(
        nn.Linear(8, 701),
        nn.Tanh(),
        nn.Linear(701, 1201),
        nn.LayerNorm(1201),
        nn.Linear(1201, 301),
        nn.Tanh(),
        nn.Linear(301, 4),
    )


def batch_norm_net():
    return nn.Sequential(nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Linear(16, 4))


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), **{"lr": 0.1} | options)


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), **{"lr": 0.01, "eps": ADAM_EPS} | options)


def batch(step, rank=0, world_size=1):
    """A rank's share of the step's six rows."""
    rows = torch.randn(6, 12, generator=torch.Generator().manual_seed(step))
    return rows.chunk(world_size)[rank]


def loss_of(model, rows):
    dtype = next(model.parameters()).dtype
    return nn.functional.mse_loss(model(rows[:, :8].to(dtype)).float(), rows[:, 8:])


def train(model, optimizer, steps, rank=0, world_size=1, *, scheduler=None, clip=None):
    """`steps` is a count or a range. `clip` is for the reference only."""
    for step in range(steps) if isinstance(steps, int) else steps:
        loss_of(model, batch(step, rank, world_size)).backward()
        if clip is not None:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler is not None:
            scheduler.step()


class Trainer(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    job: paramd.Job
    rank: int


def trainers(attach, model, make_optimizer=sgd, world_size=2, **options):
    """Attaches copies of `model`, which stays plain and can be the reference."""
    team = []
    for rank in range(world_size):
        own = copy.deepcopy(model)
        optimizer = make_optimizer(own)
        job = attach(own, optimizer, rank=rank, world_size=world_size, **options)
        team.append(Trainer(own, optimizer, job, rank))
    return team


def trainer(attach, model, make_optimizer=sgd, **options):
    return trainers(attach, model, make_optimizer, 1, **options)[0]


def in_threads(function, items):
    with concurrent.futures.ThreadPoolExecutor(len(items)) as pool:
        futures = [pool.submit(function, item) for item in items]
        return [future.result(DEADLINE) for future in futures]


def train_together(team, steps):
    in_threads(lambda each: train(each.model, each.optimizer, steps, each.rank, len(team)), team)


def process_context():
    """Its processes start quickly, and share nothing of paramd with this one."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    return context


def in_processes(function, argument_lists, context=None):
    context = context or process_context()
    processes = [context.Process(target=function, args=arguments) for arguments in argument_lists]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(DEADLINE)
        assert [process.exitcode for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def assert_close(actual, expected):
    """To float32 rounding, as it builds up over a few steps."""
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-6)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_matches(job, reference):
    assert_close(job.state_dict(), reference.state_dict())

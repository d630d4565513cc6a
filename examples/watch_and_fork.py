"""Evaluates a run while it trains, forks it to try a lower rate, and plots both curves.

The trainers are processes of their own. This one only reads.
"""

import argparse
import multiprocessing
import time
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import paramd

Curve = dict[int, float]  # The held-out loss by step.


def new_model() -> nn.Module:
    torch.set_num_threads(1)  # The processes share this machine.
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
    )


def loss_of(model: nn.Module, x: Tensor) -> Tensor:
    return nn.functional.mse_loss(model(x), (2 * x).sin())


def train(address: str, name: str, rate: float, steps: int) -> None:
    """Trains a new job or a fork. A fork goes on with its source's moments and random numbers."""
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    with paramd.attach(model, optimizer, name=name, address=address, resume=True) as job:
        while job.step < steps:
            loss = loss_of(model, 6 * torch.rand(32, 1) - 3)
            loss.backward()
            job.add_loss(loss)
            optimizer.step()
            optimizer.zero_grad()
            if name == "run" and job.step == steps // 2:
                job.snapshot("halfway")
            time.sleep(0.005)  # A real step would take longer.


class Watcher:
    """Reads one job, and keeps its held-out loss."""

    def __init__(self, address: str, name: str) -> None:
        self.model = new_model()
        self.job = paramd.attach(self.model, name=name, address=address, resume=True)
        self.curve: Curve = {}

    def evaluate(self) -> None:
        batches = torch.linspace(-3, 3, 1024).view(8, 128, 1)
        with self.job.pinned(), torch.no_grad():  # All eight batches see the same step.
            losses = [loss_of(self.model, x).item() for x in batches]
            self.curve[self.job.step] = sum(losses) / len(losses)


def watch(watchers: Sequence[Watcher], trainers: Sequence[BaseProcess], until_step: int) -> None:
    while any(each.job.step < until_step for each in watchers):
        if any(each.exitcode for each in trainers):
            raise SystemExit("a trainer has failed")
        for each in watchers:
            each.evaluate()
        time.sleep(0.02)
    for each in watchers:
        each.evaluate()


def plot(curves: dict[str, Curve], file: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="held-out loss", yscale="log")
    for label, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), label=label)
        print(f"{label}: loss {curve[max(curve)]:.1e} at step {max(curve)}")
    axes.legend()
    figure.savefig(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--plot", type=Path, default=Path("curves.svg"), metavar="FILE")
    options = parser.parse_args()
    steps, trainers = options.steps, list[BaseProcess]()

    with paramd.LocalCluster(shards=2) as cluster:

        def start(name: str, rate: float) -> Watcher:
            arguments = (cluster.address, name, rate, steps)
            context = multiprocessing.get_context("spawn")
            trainers.append(context.Process(target=train, args=arguments, daemon=True))
            trainers[-1].start()
            return Watcher(cluster.address, name)

        train(cluster.address, "run", 0.02, steps=0)  # A reader needs the job to exist.
        run = start("run", 0.02)
        watch([run], trainers, until_step=steps // 2 + 1)
        run.job.fork("calmer", snapshot="halfway")
        fork = start("calmer", 0.002)
        watch([run, fork], trainers, until_step=steps)
        for trainer in trainers:
            trainer.join()

    plot({"rate 0.02": run.curve, "forked, rate 0.002": fork.curve}, options.plot)
    print(f"the curves are in {options.plot}")


if __name__ == "__main__":
    main()

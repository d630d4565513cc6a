"""Elastic trainers fit a small network. One is slow, one is killed and one comes late.

None of that changes a step's batch, so the result is that of one undisturbed trainer.
With --join, this is a single trainer for a running cluster, as in deploy/trainer-job.yaml.
"""

import argparse
import multiprocessing
import time

import torch
from torch import nn

import paramd

SLOTS_PER_STEP = 8
STEPS = 60


def attach(address: str | None, job_name: str, steps: int = STEPS) -> tuple[nn.Module, paramd.Job]:
    torch.set_num_threads(1)  # The trainers share this machine.
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Dropout(0.02), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    return model, paramd.attach(
        model, optimizer, name=job_name, address=address, resume=True, stateful={"lr": scheduler}
    )


def train(
    address: str | None, job_name: str, who: str, seconds_per_slot: float, steps: int = STEPS
) -> None:
    """This is all that an elastic trainer is. It needs no rank."""
    inputs = torch.linspace(-3, 3, 1000).unsqueeze(1)
    sampler = paramd.SlotSampler(inputs, batch_size=16)
    model, job = attach(address, job_name, steps)
    taken = 0
    for slot in job.slots(per_step=SLOTS_PER_STEP, until_step=steps):
        x = inputs[sampler[slot]]
        nn.functional.mse_loss(model(x), x.sin()).backward()
        time.sleep(seconds_per_slot)
        taken += 1
    print(f"the {who} trainer took {taken} slots")


def disturb_a_run() -> None:
    context = multiprocessing.get_context("spawn")
    with paramd.LocalCluster(shards=2) as cluster:

        def start(who: str, seconds_per_slot: float) -> multiprocessing.process.BaseProcess:
            arguments = (cluster.address, "disturbed", who, seconds_per_slot)
            process = context.Process(target=train, args=arguments)
            process.start()
            return process

        slow, doomed = start("slow", 0.06), start("doomed", 0.02)
        train(cluster.address, "undisturbed", "undisturbed", 0)
        _, expected = attach(cluster.address, "undisturbed")
        _, watched = attach(cluster.address, "disturbed")
        while watched.step < STEPS // 6:
            time.sleep(0.05)
        doomed.kill()
        print(f"killed a trainer at step {watched.step}")
        for process in (start("late", 0.02), slow, doomed):
            process.join()

        a, b = watched.state_dict(), expected.state_dict()
        difference = max((a[key] - b[key]).abs().max().item() for key in a)
        print(f"after {watched.step} steps, the weights differ by at most {difference:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--join", metavar="JOB", help="train this job at $PARAMD_ADDRESS")
    parser.add_argument("--steps", type=int, default=STEPS, help="with --join, where to stop")
    options = parser.parse_args()
    if options.join is None:
        disturb_a_run()
    else:
        train(None, options.join, "joined", 0, options.steps)


if __name__ == "__main__":
    main()

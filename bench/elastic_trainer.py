"""One trainer of the elastic benchmarks. Its report gets a JSON line at each micro-batch."""

import argparse
import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import paramd
from bench.engines import ADAMW, MAX_GRAD_NORM
from bench.settings import Workload
from bench.trainer import global_batch, new_model


def fixed_slots(
    job: paramd.Job, optimizer: torch.optim.Optimizer, per_step: int, steps: int
) -> Iterator[paramd.Slot]:
    for step in range(steps):
        for index in range(int(os.environ["RANK"]), per_step, int(os.environ["WORLD_SIZE"])):
            yield paramd.Slot(step, index, per_step, seed=0)
        optimizer.step()
        optimizer.zero_grad()


def await_everyone(folder: Path) -> None:
    (folder / f"attached-{os.environ['RANK']}").touch()
    while len(list(folder.glob("attached-*"))) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["paramd"], required=True)
    parser.add_argument("--settings", type=json.loads, required=True)
    parser.add_argument("--workload", type=json.loads, required=True, help="a row is a slot")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--fixed", type=json.loads, default=False, help="ranks instead of slots")
    parser.add_argument("--sleeps", type=json.loads, help="seconds a micro-batch, by rank")
    parser.add_argument("--fatal-step", type=int, help="rank 0 is killed after its backward pass")
    parser.add_argument("--report", type=Path, required=True)
    arguments = parser.parse_args()
    rank, workload = int(os.environ["RANK"]), Workload(*arguments.workload)

    model = new_model(workload)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    job = paramd.attach(
        model, optimizer, name="bench", max_grad_norm=MAX_GRAD_NORM, **arguments.settings
    )
    await_everyone(arguments.report.parent)
    terms = (workload.rows, arguments.steps)
    with arguments.report.open("a", buffering=1) as report:

        def note_step() -> None:
            norm = job.last.grad_norm if job.last else 0
            report.write(
                json.dumps({"step": job.step, "at": time.monotonic(), "norm": norm}) + "\n"
            )

        for slot in fixed_slots(job, optimizer, *terms) if arguments.fixed else job.slots(*terms):
            note_step()
            tokens = global_batch(workload, slot.step)[slot.index : slot.index + 1]
            model(input_ids=tokens, labels=tokens).loss.backward()
            job.add_items(1)
            if arguments.sleeps:
                time.sleep(arguments.sleeps[rank])
            if rank == 0 and slot.step == arguments.fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)
        note_step()
    sys.stdin.read()


if __name__ == "__main__":
    main()

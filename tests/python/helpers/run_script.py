"""A training script for paramd-run. Each argument, WHAT:RANK:STEP, is a fault that happens once.

Every worker adds a line about its start to starts.jsonl, and rank 0 leaves the final weights.
"""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import paramd
from outages import kill_launchers_shard
from support import adamw, batch, loss_of, mlp, train, wait_until

STEPS = 4


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = mlp()
    optimizer = adamw(model)
    job = paramd.attach(model, optimizer, name=os.environ["PARAMD_JOB_NAME"], resume=True)
    with open("starts.jsonl", "a") as file:
        file.write(json.dumps({"step": job.step, **os.environ}) + "\n")

    for step in range(job.step, STEPS):
        dist.barrier()
        for index, fault in enumerate(sys.argv[1:]):
            what, where = fault.split(":", 1)
            if where == f"{rank}:{step}" and not (marker := Path(f"fault-{index}")).exists():
                marker.touch()
                fail(what, job, model, optimizer)
        dist.barrier()  # As in Trainer, one rank's death makes the others raise.
        train(model, optimizer, range(step, step + 1), rank, dist.get_world_size())
    if rank == 0:
        torch.save(job.state_dict(), "weights.pt")
    job.close()
    dist.destroy_process_group()


def fail(what, job, model, optimizer):
    if what == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif what == "exit":
        os._exit(7)
    elif what == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif what == "hang":
        loss_of(model, batch(0)).backward()
        wait_until(lambda: False, 300)
    elif what == "outage":  # The loop then computes this step again.
        loss_of(model, batch(job.step)).backward()
        kill_launchers_shard(0)
        with pytest.raises(paramd.StepAborted):
            optimizer.step()
        optimizer.zero_grad()
    elif what == "snapshot":
        job.snapshot("checkpoint-100-20270101")
    elif what == "wait":
        wait_until(Path("go-on").exists, 300)


if __name__ == "__main__":
    main()

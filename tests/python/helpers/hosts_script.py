"""A training script whose ranks share no file. It trains a model that has a frozen layer.

Before each step that an argument names, it waits for the file go-STEP in $REPORTS. At the end,
rank 0 compares the weights with those of plain PyTorch.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import paramd
from support import adamw, assert_close, train, wait_until, wide_mlp

STEPS = 6


def new_model():
    torch.manual_seed(0)
    model = wide_mlp()
    model[2].weight.requires_grad_(False)
    return model


def main():
    dist.init_process_group("gloo")
    rank, reports = dist.get_rank(), Path(os.environ["REPORTS"])
    model = new_model()
    optimizer = adamw(model)
    job = paramd.attach(model, optimizer, name=os.environ["PARAMD_JOB_NAME"], resume=True)
    print(f"rank {rank} of {dist.get_world_size()} starts at step {job.step}", flush=True)
    for step in range(job.step, STEPS):
        dist.barrier()
        if str(step) in sys.argv[1:]:
            print(f"waiting at step {step}", flush=True)
            wait_until((reports / f"go-{step}").exists, 600)
        train(model, optimizer, range(step, step + 1), rank, dist.get_world_size())
    if rank == 0:
        reference = new_model()
        train(reference, adamw(reference), STEPS)
        assert_close(job.state_dict(), reference.state_dict())
        torch.save(job.state_dict(), "weights.pt")
        print("the weights are those of plain PyTorch", flush=True)
    job.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

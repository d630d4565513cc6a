"""Runs a script whose sampled tokens depend on neither the ranks nor the rounding of bfloat16."""

import runpy
import sys

import torch

from tiny_trl import sampling_alike_on_any_ranks


def run():
    with sampling_alike_on_any_ranks(temper=torch.ones_like):
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    del sys.argv[0]
    run()

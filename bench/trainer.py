"""One rank of one contender. Appends a JSON line to its report after each step."""

import argparse
import ctypes
import gc
import json
import os
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from bench import engines
from bench.settings import Workload


def global_batch(workload: Workload, step: int) -> torch.Tensor:
    """Few distinct tokens, so that the loss falls fast and a wrong update shows in it."""
    generator = torch.Generator().manual_seed(step)
    tokens = torch.randint(64, (workload.rows, workload.tokens_per_row), generator=generator)
    return (tokens * (int(workload.llama["vocab_size"]) // 64)).to(workload.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", required=True)
    parser.add_argument("--settings", type=json.loads, required=True)
    parser.add_argument("--workload", type=json.loads, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--report", type=Path, required=True)
    arguments = parser.parse_args()
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    workload = Workload(*arguments.workload)
    config = LlamaConfig(**workload.llama, tie_word_embeddings=True, use_cache=False)
    torch.manual_seed(0)
    with torch.device(workload.device):
        model = AutoModelForCausalLM.from_config(config)
    elements = model.num_parameters()
    engine = getattr(engines, arguments.engine)
    step: engines.Step = engine(model, getattr(torch, workload.dtype), **arguments.settings)
    # What set-up freed, the unsharded model above all, should count against nobody.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)

    with arguments.report.open("a", buffering=1) as report:
        for index in range(arguments.steps):
            loss, norm = step(global_batch(workload, index).chunk(world_size)[rank])
            record = {"end": time.monotonic(), "loss": loss, "norm": norm, "elements": elements}
            report.write(json.dumps(record) + "\n")
    sys.stdin.read()  # Stays, with its memory, until the last rank has been measured.


if __name__ == "__main__":
    main()

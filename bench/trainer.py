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
from bench.settings import TOKENS_PER_TRAINER, TRAINERS

SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
    "use_cache": False,
}


def global_batch(step: int) -> torch.Tensor:
    """Few distinct tokens, so that the loss falls fast and a wrong update shows in it."""
    generator = torch.Generator().manual_seed(step)
    return 700 * torch.randint(64, (TRAINERS, TOKENS_PER_TRAINER), generator=generator)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", required=True)
    parser.add_argument("--settings", type=json.loads, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--report", type=Path, required=True)
    arguments = parser.parse_args()
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(LlamaConfig.from_dict(SMOLLM2_135M))
    elements = model.num_parameters()
    step: engines.Step = getattr(engines, arguments.engine)(model, **arguments.settings)
    # What set-up freed, the unsharded model above all, should count against nobody.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)

    with arguments.report.open("a", buffering=1) as report:
        for index in range(arguments.steps):
            loss, norm = step(global_batch(index).chunk(world_size)[rank])
            record = {"end": time.monotonic(), "loss": loss, "norm": norm, "elements": elements}
            report.write(json.dumps(record) + "\n")
    sys.stdin.read()  # Stays, with its memory, until the last rank has been measured.


if __name__ == "__main__":
    main()

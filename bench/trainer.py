"""One rank of one contender. Appends a JSON line to its report after each step."""

import argparse
import ctypes
import gc
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from bench import engines, hosts
from bench.settings import Workload


def global_batch(workload: Workload, step: int) -> torch.Tensor:
    """Few distinct tokens, so that the loss falls fast and a wrong update shows in it."""
    generator = torch.Generator().manual_seed(step)
    lengths = row_lengths(workload, generator)
    tokens = torch.randint(64, (workload.rows, int(lengths.max())), generator=generator)
    tokens *= int(workload.llama["vocab_size"]) // 64
    tokens[torch.arange(tokens.shape[1]) >= lengths[:, None]] = engines.PADDING
    return tokens.to(workload.device)


def row_lengths(workload: Workload, generator: torch.Generator) -> torch.Tensor:
    """Uneven ones are log-normal with a sigma of 1, as the lengths of chats roughly are."""
    if not workload.lengths:
        return torch.full((workload.rows,), workload.tokens_per_row)
    shares = torch.empty(workload.rows).log_normal_(-0.5, 1, generator=generator)
    lengths = (shares * workload.tokens_per_row).clamp(8, 2048)
    return (lengths if workload.lengths == "uneven" else lengths.mean().expand_as(lengths)).long()


def new_model(workload: Workload) -> Any:
    config = LlamaConfig(**workload.llama, tie_word_embeddings=True, use_cache=False)
    torch.manual_seed(0)
    with torch.device(workload.device):
        model = AutoModelForCausalLM.from_config(config)
    if not workload.lora_rank:
        return model
    import peft

    lora = peft.LoraConfig(r=workload.lora_rank, target_modules="all-linear")
    return peft.get_peft_model(model, lora)


def link_bytes() -> int:
    """Sent and received so far, if the trainer is on a host of its own."""
    link = psutil.net_io_counters(pernic=True).get(hosts.INTERFACE)
    return link.bytes_sent + link.bytes_recv if link else 0


def workloads(whole: Workload, steps: int | None) -> Iterator[Workload]:
    """One for each step. Without `steps`, each line of stdin orders a step of that many rows."""
    if steps is not None:
        return iter([whole] * steps)
    return (whole._replace(rows=int(line)) for line in sys.stdin)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", required=True)
    parser.add_argument("--settings", type=json.loads, required=True)
    parser.add_argument("--workload", type=json.loads, required=True)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--saves", type=json.loads, default=[], help="[first, last] step of each")
    parser.add_argument("--report", type=Path, required=True)
    arguments = parser.parse_args()
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    workload = Workload(*arguments.workload)
    if workload.device == "cuda":
        torch.cuda.set_device(rank)
    model = new_model(workload)
    elements = model.num_parameters()
    build = getattr(engines, arguments.engine)
    engine: engines.Engine = build(model, getattr(torch, workload.dtype), **arguments.settings)
    # What set-up freed, the unsharded model above all, should count against nobody.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)

    last_step_of_save = dict(arguments.saves)
    waits = {}
    with arguments.report.open("a", buffering=1) as report:
        for index, work in enumerate(workloads(workload, arguments.steps)):
            start = time.monotonic()
            if index in last_step_of_save:
                folder = arguments.report.with_name(f"checkpoint-{index}")
                waits[last_step_of_save[index]] = engine.save(folder)
            blocked = time.monotonic() - start
            batch = global_batch(work, index)
            loss, norm = engine.step(batch if engine.shares_rows else batch.chunk(world_size)[rank])
            if index in waits:
                waits.pop(index)()
            record = {"end": time.monotonic(), "blocked": blocked, "loss": loss, "norm": norm}
            record |= {"elements": elements, "link_bytes": link_bytes()}
            report.write(json.dumps(record) + "\n")
    sys.stdin.read()  # Stays, with its memory, until the last rank has been measured.


if __name__ == "__main__":
    main()

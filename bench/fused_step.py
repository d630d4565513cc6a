"""A whole step of a model of Qwen2-0.5B's shape, fused beside unfused, in one plain process."""

import copy
import math
import time
from collections import defaultdict
from dataclasses import asdict
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen2Config

import paramd
from bench import engines
from bench.kernel_cases import QWEN2_05B, Sizes, cpu_multiplies
from bench.options import BenchError, Options
from bench.report import Ratio, print_section, spread

CONTENDERS = ["fused", "unfused"]
# Rows, and tokens in each.
CPU_BATCHES = {
    torch.float32: [(1, 16), (1, 128), (1, 256)],
    torch.bfloat16: [(1, 16), (1, 128), (2, 512)],
}


def new_model(sizes: Sizes, device: str, dtype: torch.dtype) -> Any:
    config = Qwen2Config(
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.hidden,
        intermediate_size=sizes.intermediate,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.key_heads,
        tie_word_embeddings=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def compare(
    sizes: Sizes,
    device: str,
    batches: list[tuple[int, int]],
    steps: int,
    dtype: torch.dtype = torch.bfloat16,
) -> dict[str, Any]:
    """The two take their steps in turn, after one each that is not timed."""
    models = {"unfused": new_model(sizes, device, dtype)}
    models["fused"] = copy.deepcopy(models["unfused"])
    paramd.fuse(models["fused"])
    step_of = {name: engines.plain(model, dtype).step for name, model in models.items()}
    milliseconds: dict[str, dict[str, list[float]]] = {}
    for rows, length in batches:
        samples = milliseconds[f"{rows} x {length}"] = defaultdict(list)
        for index in range(1 + steps):
            tokens = torch.randint(sizes.vocabulary, (rows, length), device=device)
            losses = []
            for name in CONTENDERS[:: -1 if index % 2 else 1]:
                start = time.perf_counter()
                losses.append(step_of[name](tokens)[0])
                samples[name] += [1000 * (time.perf_counter() - start)] if index else []
            if not math.isclose(*losses, rel_tol=0.02):
                raise BenchError(f"the fused and the unfused model have the losses {losses}")

    ratios = [
        Ratio(
            f"{batch}: speed of fused / unfused", median(each["unfused"]) / median(each["fused"]), 1
        )
        for batch, each in milliseconds.items()
    ]
    table = [
        (batch, *(spread(each[name], 0) for name in CONTENDERS))
        for batch, each in milliseconds.items()
    ]
    print_section(
        f"A step of {sizes.name}'s shape, {dtype}, AdamW, ms",
        [("tokens", *CONTENDERS), *table],
        ratios,
    )
    return {"milliseconds": milliseconds, "ratios": [asdict(ratio) for ratio in ratios]}


def run(options: Options) -> dict[str, Any] | None:
    if options.only:
        return None
    results, steps = {}, options.rounds * options.steps
    for dtype, batches in CPU_BATCHES.items():
        if cpu_multiplies(dtype):
            results[str(dtype)] = compare(QWEN2_05B, "cpu", batches, steps, dtype)
        else:
            print(f"\nfused-step: skipped in {dtype}, since torch has no fast product for this CPU")
    return results

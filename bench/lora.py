"""The step of bench/step.py, with a frozen base and LoRA on all its linear layers."""

from statistics import median
from typing import Any

from bench.options import Options
from bench.report import Ratio, print_section
from bench.settings import LORA_CONTENDERS, LORA_WORKLOAD
from bench.step import measure, record, step_seconds, table

PEER = "zero3-lora"


def run(options: Options) -> dict[str, Any] | None:
    results, settings = measure(LORA_CONTENDERS, LORA_WORKLOAD, options)
    if not results:
        return None
    seconds = {name: median(step_seconds(rounds)) for name, rounds in results.items()}
    ratios = [
        Ratio(f"speed of {name} / {PEER}", seconds[PEER] / seconds[name], at_least=2.0)
        for name in seconds
        if name.startswith("paramd") and PEER in seconds
    ]
    print_section(f"135M Llama with LoRA of rank {LORA_WORKLOAD.lora_rank}", table(results), ratios)
    return record(results, settings, ratios)

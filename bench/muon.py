"""A step with Muon, which runs in the trainers, beside ZeRO-3's Muon and a plain process."""

from statistics import median
from typing import Any

from bench import step
from bench.options import Options
from bench.report import Ratio, print_section
from bench.settings import MUON_CONTENDERS, MUON_WORKLOAD, TRAINERS

OURS = "paramd-muon"
TARGETS = {"zero3-muon": 1.3}
LOSS_TOLERANCE = 2e-3  # The iteration is in bfloat16, and magnifies the sums' rounding.


def run(options: Options) -> dict[str, Any] | None:
    results, settings = step.measure(MUON_CONTENDERS, MUON_WORKLOAD, options, LOSS_TOLERANCE)
    if not results:
        return None
    seconds = {name: median(step.step_seconds(rounds)) for name, rounds in results.items()}
    ratios = [
        Ratio(f"speed of {OURS} / {peer}", seconds[peer] / seconds[OURS], TARGETS.get(peer))
        for peer in seconds
        if peer != OURS and OURS in seconds
    ]
    layers, width = (MUON_WORKLOAD.llama[key] for key in ("num_hidden_layers", "hidden_size"))
    title = f"A Llama of {layers} layers and width {width}, Muon and AdamW, {TRAINERS} trainers"
    print_section(title, step.table(results), ratios)
    return step.record(results, settings, ratios)

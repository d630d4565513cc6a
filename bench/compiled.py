"""The step of bench/step.py under torch.compile, beside a plain compiled process."""

from statistics import median
from typing import Any

from bench import step
from bench.options import Options
from bench.report import Ratio, print_section
from bench.settings import COMPILED_CONTENDERS, WORKLOAD, Workload

TARGET = 1.05


def run(options: Options, workload: Workload = WORKLOAD) -> dict[str, Any] | None:
    """Inductor compiles during the first step, which is not timed."""
    results, settings = step.measure(COMPILED_CONTENDERS, workload, options)
    if not results:
        return None
    ratios = []
    if results.keys() == COMPILED_CONTENDERS.keys():
        ours, plain = (median(step.step_seconds(results[name])) for name in COMPILED_CONTENDERS)
        ratios.append(
            Ratio("time of a compiled step, paramd / plain", ours / plain, None, TARGET, 3)
        )
    tokens = f"{workload.rows} x {workload.tokens_per_row} tokens"
    print_section(f"135M Llama under Inductor, one trainer, {tokens}", step.table(results), ratios)
    return step.record(results, settings, ratios)

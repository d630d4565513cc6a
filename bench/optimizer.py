"""Norm, clip, AdamW and the cast to bf16, on arrays far larger than the caches."""

import math
import sys
from collections import defaultdict
from dataclasses import asdict
from statistics import median
from typing import Any

from bench.options import PROGRAMS, BenchError, Options, run_for_json
from bench.report import Ratio, print_section, spread

MEBI_ELEMENTS = 128
WARM_UP_STEPS = 2
TIMED_STEPS = 10

CONTENDERS = {
    "kernels": "paramd's two passes",
    "cpuadam": "DeepSpeed CPUAdam with torch's clip and cast",
    "cpuadam-fused": "torch's norm; CPUAdam scales and casts in its own pass",
    "torch-fused": "torch's clip, fused AdamW and cast",
}
TARGETS = {"cpuadam": 1.5}


def measure(
    name: str, threads: int, device: str = "cpu", mebi_elements: int = MEBI_ELEMENTS
) -> Any:
    if name == "kernels":
        program = [str(PROGRAMS / "optimizer_bench")]
    else:
        program = [sys.executable, "-m", "bench.optimizer_peer", name]
    sizes = [f"--mebi-elements={mebi_elements}", f"--steps={WARM_UP_STEPS + TIMED_STEPS}"]
    return run_for_json([*program, *sizes, f"--threads={threads}", f"--device={device}"], threads)


def agree(one: Any, other: Any) -> bool:
    """The weights may differ by one bf16 unit. Adam hides the clip from them; a moment shows it.

    torch sums squares in fp32, which puts its norm of this many elements slightly off.
    """
    pairs = zip(one["last_weights"], other["last_weights"], strict=True)
    return all(math.isclose(a, b, rel_tol=2**-7, abs_tol=1e-4) for a, b in pairs) and math.isclose(
        one["last_first_moment"], other["last_first_moment"], rel_tol=0.01
    )


def run(options: Options) -> dict[str, Any] | None:
    milliseconds: dict[str, list[float]] = defaultdict(list)
    first = None
    for name in options.schedule(CONTENDERS):
        result = measure(name, options.cores)
        first = first or result
        if not agree(result, first):
            raise BenchError(f"{name} and {next(iter(milliseconds))} computed different updates")
        milliseconds[name] += [1000 * seconds for seconds in result["seconds"][WARM_UP_STEPS:]]
    if not milliseconds:
        return None

    medians = {name: median(samples) for name, samples in milliseconds.items()}
    ratios = [
        Ratio(f"speed of kernels / {peer}", medians[peer] / medians["kernels"], TARGETS.get(peer))
        for peer in medians
        if "kernels" in medians and peer != "kernels"
    ]
    rows = [(name, spread(samples, 1), CONTENDERS[name]) for name, samples in milliseconds.items()]
    print_section(
        f"Norm, clip, AdamW and bf16 cast of {MEBI_ELEMENTS}M elements, {options.cores} threads",
        [("", "ms", ""), *rows],
        ratios,
    )
    return {"milliseconds": milliseconds, "ratios": [asdict(ratio) for ratio in ratios]}

"""The training kernels on a GPU, forward plus backward in bf16, beside Liger's and eager torch."""

import time
from collections import defaultdict
from collections.abc import Callable
from statistics import median

import torch

from bench.kernel_cases import LLAMA3_8B, QWEN2_05B, Case, Sizes, Trial, agree, cases, fingerprint
from bench.options import BenchError
from bench.report import Ratio, print_section

ROUNDS = 3
REPEATS = 10
HEAD_START_CYCLES = 3_000_000


def wall_ms(work: Callable[[], object]) -> float:
    """What a loop of calls takes, Python included."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(REPEATS):
        work()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / REPEATS


def device_ms(work: Callable[[], object]) -> float:
    """What the GPU takes when Python is ahead of it, as it is in a large model's step."""
    samples = []
    for _ in range(REPEATS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(HEAD_START_CYCLES)
        start.record()
        work()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end))
    return float(median(samples))


def copy_gbps(device: str) -> float:
    source, target = (torch.randn(1 << 28, device=device) for _ in range(2))
    return 2e-6 * source.nbytes / device_ms(lambda: target.copy_(source))


def measure(name: str, case: Case) -> dict[str, dict[str, float]]:
    trials, figures = {}, {}
    expected = None
    for contender in ("eager", "paramd", "liger"):
        torch.manual_seed(0)  # Each has its own inputs, since Liger overwrites them.
        trial = trials[contender] = Trial(getattr(case, contender), case.inputs())
        found = fingerprint(trial())
        expected = expected or found
        if not agree(found, expected, torch.bfloat16):
            raise BenchError(f"{name}: {contender}'s results are not eager torch's")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        trial()
        figures[contender] = {"mib": (torch.cuda.max_memory_allocated() - before) / 2**20}
    samples = defaultdict(list)
    for _ in range(ROUNDS):
        for contender, trial in trials.items():
            samples[contender, "wall"].append(wall_ms(trial))
            samples[contender, "device"].append(device_ms(trial))
    for (contender, clock), each in samples.items():
        figures[contender][clock] = median(each)
    return figures


def time_sizes(sizes: Sizes, device: str, copy: float | None) -> None:
    """`copy` is the bandwidth to compare with, for sizes far past the GPU's cache."""
    rows = [("", "", "ms with Python", "ms on the GPU", "extra MiB")]
    ratios = []
    for name, case in cases(sizes, torch.bfloat16, device).items():
        figures = measure(name, case)
        for contender, each in figures.items():
            rows.append(
                (
                    name,
                    contender,
                    f"{each['wall']:.3f}",
                    f"{each['device']:.3f}",
                    f"{each['mib']:.0f}",
                )
            )
        ours, liger = figures["paramd"], figures["liger"]
        for clock, label in (("wall", "with Python"), ("device", "on the GPU")):
            ratios.append(Ratio(f"{name}: speed / Liger's, {label}", liger[clock] / ours[clock], 1))
        if copy and case.moved_elements:
            gbps = 2e-6 * case.moved_elements / ours["device"]
            ratios.append(Ratio(f"{name}: bandwidth / a copy's {copy:.0f} GB/s", gbps / copy, 0.9))
    print_section(f"Kernels at {sizes.name}'s sizes, forward plus backward, bf16", rows, ratios)


def time_kernels(device: str) -> None:
    with torch.cuda.device(device):
        time_sizes(QWEN2_05B, device, None)
        time_sizes(LLAMA3_8B, device, copy_gbps(device))

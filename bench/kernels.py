"""The training kernels on the CPU, forward plus backward, beside eager torch and torch.compile.

Each contender has a process of its own, so that none inherits another's heap.
"""

import argparse
import json
import sys
import time
from collections import defaultdict
from dataclasses import asdict
from statistics import median
from typing import Any

import torch
import torch._dynamo  # Or the first case would be charged with its memory.

from bench import memory
from bench.kernel_cases import QWEN2_05B, Trial, agree, cases, cpu_multiplies, fingerprint
from bench.options import BenchError, Options, run_for_json
from bench.report import Ratio, print_section, spread

CONTENDERS = ["ops", "eager", "compile"]
DTYPES = ["float32", "bfloat16"]
HEAD = "linear_cross_entropy"
LEAST_SECONDS = 1.5  # And at least two samples.


def targets(case: str) -> dict[str, float | None]:
    if case == HEAD:
        return {"eager": 1.2}
    return (
        {"eager": None, "compile": None} if case == "layer_norm" else {"eager": 2, "compile": 1.5}
    )


def measure(contender: str, dtype: torch.dtype, only: list[str]) -> dict[str, Any]:
    results = {}
    for name, case in cases(QWEN2_05B, dtype, "cpu").items():
        if (only and name not in only) or contender not in ("ops", *targets(name)):
            continue
        if name == HEAD and not cpu_multiplies(dtype):
            continue
        function = case.paramd if contender == "ops" else case.eager
        torch.manual_seed(0)
        trial = Trial(
            torch.compile(function) if contender == "compile" else function, case.inputs()
        )
        with memory.own_peak() as peak:
            found = fingerprint(trial())
        if name == "layer_norm" and dtype is torch.bfloat16:
            del found[2:]  # torch's gradients of the weight and the bias are up to a third off.
        seconds: list[float] = []
        while len(seconds) < 2 or sum(seconds) < LEAST_SECONDS:
            start = time.perf_counter()
            trial()
            seconds.append(time.perf_counter() - start)
        results[name] = {
            "seconds": seconds,
            "extra_bytes": peak(),
            "found": [x.tolist() for x in found],
        }
        del trial
    return results


def run_dtype(dtype: str, options: Options) -> dict[str, Any] | None:
    milliseconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    extra_bytes: dict[str, int] = {}
    expected: dict[str, list[torch.Tensor]] = {}
    for contender in options.schedule(CONTENDERS):
        command = [sys.executable, "-m", "bench.kernels", contender, dtype]
        for name, result in run_for_json(command, options.cores).items():
            found = [torch.tensor(each) for each in result["found"]]
            if not agree(found, expected.setdefault(name, found), getattr(torch, dtype)):
                raise BenchError(
                    f"{name} in {dtype}: {contender} disagrees with the first contender"
                )
            milliseconds[name][contender] += [1000 * each for each in result["seconds"]]
            if name == HEAD:
                extra_bytes[contender] = result["extra_bytes"]
    if not milliseconds:
        return None

    rows = [["ms", *CONTENDERS]]
    ratios = []
    for name, samples in milliseconds.items():
        rows.append(
            [name, *(spread(samples[each], 1) if each in samples else "" for each in CONTENDERS)]
        )
        ratios += [
            Ratio(f"{name}: speed / {peer}", median(samples[peer]) / median(samples["ops"]), target)
            for peer, target in targets(name).items()
            if samples.keys() >= {"ops", peer}
        ]
    if extra_bytes:
        mebibytes = (str(extra_bytes.get(each, 0) >> 20 or "") for each in CONTENDERS)
        rows.append([f"{HEAD}, extra MiB", *mebibytes])
    if extra_bytes.keys() >= {"ops", "eager"}:
        share = extra_bytes["ops"] / extra_bytes["eager"]
        ratios.append(Ratio(f"{HEAD}: extra memory / eager", share, at_most=0.2))
    title = f"Kernels at {QWEN2_05B.name}'s sizes, forward plus backward, {dtype}"
    print_section(title, rows, ratios)
    if not cpu_multiplies(getattr(torch, dtype)):
        print(f"\n{HEAD}: skipped, since torch has no fast {dtype} product for this CPU")
    return {
        "milliseconds": milliseconds,
        "extra_bytes": extra_bytes,
        "ratios": [asdict(each) for each in ratios],
    }


def run(options: Options) -> dict[str, Any] | None:
    return {dtype: found for dtype in DTYPES if (found := run_dtype(dtype, options))} or None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Prints one contender's samples as JSON.")
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("dtype", choices=DTYPES)
    parser.add_argument("cases", nargs="*")
    arguments = parser.parse_args()
    print(
        json.dumps(measure(arguments.contender, getattr(torch, arguments.dtype), arguments.cases))
    )

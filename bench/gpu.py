"""The GPU's benchmarks, beside their peers. With --rehearse they run tiny, to check this code."""

import argparse
import gc
import math
import os
import sys
from collections.abc import Callable
from statistics import median

import torch

from bench import fused_step, optimizer
from bench.gpu_kernels import time_kernels
from bench.kernel_cases import QWEN2_05B, TINY
from bench.launch import Round, run_round
from bench.options import PROGRAMS, BenchError, Options, run_for_json
from bench.report import Ratio, print_section, spread
from bench.settings import Contender, Workload

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
LLAMA_3B = LLAMA_1B | {"hidden_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 24}
TINY_LLAMA = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}

_FSDP2 = {"reshard_after_forward": False, "layers_per_unit": 1, "prefetch": 0}
_ZERO3 = {"offload_optimizer": {"device": "cpu", "pin_memory": True}, "overlap_comm": True}
# paramd comes first, and then its peers, each with the speed that paramd should have over it.
Field = dict[str, tuple[Contender, float | None]]
ON_THE_GPU: Field = {
    "paramd": (Contender("paramd", {}, processes=1), None),
    "plain": (Contender("plain_with_masters", {}, processes=1), 0.97),
}
OFFLOADED: Field = {
    "paramd-offload": (Contender("paramd", {"offload_optimizer": True}, processes=1), None),
    "fsdp2-offload": (Contender("fsdp2", _FSDP2 | {"offload": True}, processes=1), 1.9),
    "zero3-offload": (Contender("zero3", _ZERO3, processes=1), 1.9),
}
# It compiles its kernels on first use, which not every host can.
OPTIONAL = "zero3-offload"
FUSED_BATCHES = [(1, 16), (1, 512), (4, 1024), (8, 2048)]


def time_update(device: str, mebi_elements: int, cores: int) -> None:
    ours, theirs = (
        optimizer.measure(name, cores, device, mebi_elements) for name in ("kernels", "torch-fused")
    )
    if not optimizer.agree(ours, theirs):
        raise BenchError("paramd and torch computed different updates")
    timed = slice(optimizer.WARM_UP_STEPS, None)
    update, copy = ours["update_gbps"][timed], ours["copy_gbps"][timed]
    our_ms, their_ms = ([1000 * s for s in side["seconds"][timed]] for side in (ours, theirs))
    print_section(
        f"Norm, clip, AdamW and bf16 cast of {mebi_elements}M elements",
        [
            ("paramd, ms", spread(our_ms)),
            ("torch's clip, fused AdamW and cast, ms", spread(their_ms)),
            ("the fused update alone, GB/s", spread(update, 0)),
            ("a copy on the device, GB/s", spread(copy, 0)),
        ],
        [
            Ratio("fused update / copy", median(update) / median(copy), at_least=0.85),
            Ratio("speed of paramd / torch", median(their_ms) / median(our_ms), at_least=1.3),
        ],
    )


def time_gather(device: str, mebibytes: int, cores: int) -> None:
    arguments = ["--transport=shm", f"--device={device}", f"--mebibytes={mebibytes}"]
    samples = run_for_json([str(PROGRAMS / "gather_bench"), *arguments], cores)
    plain, gather = samples["plain_gbps"], samples["gather_gbps"]
    print_section(
        f"Gather of {mebibytes} MiB from pinned host memory",
        [("", "GB/s"), ("a plain copy", spread(plain)), ("shm", spread(gather))],
        [Ratio("shm / a plain copy", median(gather) / median(plain), at_least=0.85)],
    )


def time_steps(field: Field, workload: Workload, cores: int) -> None:
    """Prints each contender as it ends, since the last may outlast the caller's patience."""
    tokens = workload.rows * workload.tokens_per_row
    ours = next(iter(field))
    results: dict[str, Round] = {}
    for name, (contender, target) in field.items():
        try:
            result = results[name] = run_round(contender, workload, Options([], 1, 5, {}, cores))
        except BenchError as error:
            if name != OPTIONAL:
                raise
            print(f"\n{name} did not run: {str(error).strip().splitlines()[-1]}")
            continue
        # Later steps drift apart in 16 bits.
        first, expected = ((each.losses[0], each.norms[0]) for each in (result, results[ours]))
        if not all(math.isclose(a, b, rel_tol=0.05) for a, b in zip(first, expected, strict=True)):
            raise BenchError(f"{name}'s first loss and norm are {first}, not {expected}")
        speeds = spread([tokens / seconds for seconds in result.seconds], 0)
        lead = median(result.seconds) / median(results[ours].seconds)
        print_section(
            f"{name}: {result.elements:,} parameters, {workload.dtype}, {tokens:,} tokens a step",
            [("tokens/s", speeds), ("losses", " ".join(f"{x:.3f}" for x in result.losses))],
            [Ratio(f"speed of {ours} / {name}", lead, at_least=target)] if target else [],
        )


def time_on_several(workload: Workload, count: int, cores: int) -> None:
    """Each of `count` devices has a trainer with the workload's rows, and a shard."""
    if count < 2:
        print("This host has one GPU.")
        return
    field: Field = {
        "paramd": (Contender("paramd", {}, processes=count), None),
        "fsdp2": (Contender("fsdp2", _FSDP2, processes=count), 1),
    }
    device = workload.device.partition(":")[0]
    time_steps(
        field, workload._replace(rows=count * workload.rows, shards=count, device=device), cores
    )


def sections(device: str, rehearse: bool) -> dict[str, Callable[[], object]]:
    cores = len(os.sched_getaffinity(0))
    if rehearse:
        tiny = Workload(TINY_LLAMA, 2, 16, 1, "bfloat16", device)
        offloaded = {name: each for name, each in OFFLOADED.items() if name != OPTIONAL}
        return {
            "step": lambda: time_steps(ON_THE_GPU, tiny, cores),
            "update": lambda: time_update(device, 1, cores),
            "gather": lambda: time_gather(device, 4, cores),
            "fused-step": lambda: fused_step.compare(TINY, device, [(2, 8)], 1),
            "offload": lambda: time_steps(offloaded, tiny, cores),
            "several-gpus": lambda: time_on_several(tiny, 2, cores),
        }
    workload = Workload(LLAMA_1B, 4, 2048, 1, "bfloat16", device)
    larger = workload._replace(llama=LLAMA_3B, rows=2)
    return {
        "step": lambda: time_steps(ON_THE_GPU, workload, cores),
        "update": lambda: time_update(device, 512, cores),
        "ops": lambda: time_kernels(device),
        "gather": lambda: time_gather(device, 1024, cores),
        "fused-step": lambda: fused_step.compare(QWEN2_05B, device, FUSED_BATCHES, 9),
        "offload": lambda: time_steps(OFFLOADED, larger, cores),
        "several-gpus": lambda: time_on_several(larger, torch.cuda.device_count(), cores),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--sections", nargs="+", choices=sections("", rehearse=False))
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if arguments.rehearse:
        print("A rehearsal: these figures mean nothing.")
    for name, section in sections(arguments.device, arguments.rehearse).items():
        if name in (arguments.sections or [name]):
            section()
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"bench: {error}")

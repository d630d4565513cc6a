"""The peers' side of the optimizer section: optimizer.cc's work, numbers and report."""

import argparse
import json
import time
from typing import Any

import torch

ADAMW: dict[str, Any] = {"lr": 1e-2, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
MAX_NORM = 1.0
PERIOD = 1024


def ramps(first: float, last: float, count: int) -> torch.Tensor:
    return torch.linspace(first, last, PERIOD).repeat(count // PERIOD)


def make_optimizer(name: str, master: torch.Tensor) -> Any:
    if name == "torch-fused":
        return torch.optim.AdamW([master], fused=True, **ADAMW)
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return DeepSpeedCPUAdam([master], adamw_mode=True, **ADAMW)


def separate_passes(optimizer: Any, master: torch.Tensor, weight: torch.Tensor) -> None:
    torch.nn.utils.clip_grad_norm_([master], MAX_NORM, foreach=True)
    optimizer.step()
    weight.copy_(master)


def scale_and_cast_in_cpuadam(optimizer: Any, master: torch.Tensor, weight: torch.Tensor) -> None:
    assert master.grad is not None
    norm = torch.nn.utils.get_total_norm([master.grad], foreach=True)
    scale = min(1.0, MAX_NORM / (norm.item() + 1e-6))
    if optimizer.copy_supported():
        copy = (len(weight), lambda _, start, count: weight[start : start + count], lambda *_: None)
        optimizer.step(grad_scale=scale, bf16_copy=copy)
    else:  # Its AVX2 kernel cannot cast.
        optimizer.step(grad_scale=scale)
        weight.copy_(master)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    for option in ("--mebi-elements", "--threads", "--steps"):
        parser.add_argument(option, type=int, required=True)
    parser.add_argument("--device", required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    device = torch.device(arguments.device)
    synchronize = torch.get_device_module(device).synchronize

    count = arguments.mebi_elements << 20  # One flat tensor, as in a ZeRO partition.
    master = ramps(-1, 1, count).to(device)
    master.grad = torch.empty_like(master)
    weight = torch.zeros_like(master, dtype=torch.bfloat16)
    optimizer = make_optimizer(arguments.name, master)
    step = scale_and_cast_in_cpuadam if arguments.name == "cpuadam-fused" else separate_passes

    seconds = []
    for _ in range(arguments.steps):
        master.grad.view(-1, PERIOD).copy_(ramps(0.01, -0.02, PERIOD))  # Clipping scales in place.
        synchronize(device)
        start = time.perf_counter()
        step(optimizer, master, weight)
        synchronize(device)
        seconds.append(time.perf_counter() - start)

    report = {
        "seconds": seconds,
        "last_weights": weight[-PERIOD:].tolist(),
        "last_first_moment": optimizer.state[master]["exp_avg"][-1].item(),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()

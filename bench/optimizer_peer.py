"""The peers' side of the optimizer section: optimizer.cc's work, numbers and report."""

import argparse
import json
import time
from collections.abc import Callable
from typing import Any

import torch

ADAMW: dict[str, Any] = {"lr": 1e-2, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
MAX_NORM = 1.0
PERIOD = 1024
TENSORS = 32


def ramps(first: float, last: float, count: int) -> torch.Tensor:
    return torch.linspace(first, last, PERIOD).repeat(count // PERIOD)


def make_optimizer(name: str, masters: list[torch.Tensor]) -> Any:
    if name == "torch-fused":
        return torch.optim.AdamW(masters, fused=True, **ADAMW)
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return DeepSpeedCPUAdam(masters, adamw_mode=True, **ADAMW)


def make_step(
    name: str, optimizer: Any, weights: dict[torch.Tensor, torch.Tensor]
) -> Callable[[], None]:
    gradients = [master.grad for master in weights if master.grad is not None]

    def norm() -> torch.Tensor:
        # Several times faster than clip_grad_norm_'s own norm, which uses one thread.
        return torch.stack([torch.dot(gradient, gradient) for gradient in gradients]).sum().sqrt()

    def separate_passes() -> None:
        torch.nn.utils.clip_grads_with_norm_(list(weights), MAX_NORM, norm())
        optimizer.step()
        for master, weight in weights.items():
            weight.copy_(master)

    def one_pass() -> None:
        def piece(master: torch.Tensor, start: int, count: int) -> torch.Tensor:
            return weights[master][start : start + count]

        scale = min(1.0, MAX_NORM / (norm().item() + 1e-6))
        if optimizer.copy_supported():
            optimizer.step(grad_scale=scale, bf16_copy=(1 << 30, piece, lambda *_: None))
        else:  # Its AVX2 kernel cannot cast.
            optimizer.step(grad_scale=scale)
            for master, weight in weights.items():
                weight.copy_(master)

    return one_pass if name == "cpuadam-fused" else separate_passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    for option in ("--mebi-elements", "--threads", "--steps"):
        parser.add_argument(option, type=int, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)

    count = (arguments.mebi_elements << 20) // TENSORS
    masters = [ramps(-1, 1, count) for _ in range(TENSORS)]
    weights = {master: torch.zeros(count, dtype=torch.bfloat16) for master in masters}
    gradient = ramps(0.01, -0.02, count)
    for master in masters:
        master.grad = torch.empty(count)
    optimizer = make_optimizer(arguments.name, masters)
    step = make_step(arguments.name, optimizer, weights)

    seconds = []
    for _ in range(arguments.steps):
        for master in masters:  # Clipping scaled them in place.
            assert master.grad is not None
            master.grad.copy_(gradient)
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)

    report = {
        "seconds": seconds,
        "last_weights": weights[masters[-1]][-PERIOD:].tolist(),
        "last_first_moment": optimizer.state[masters[-1]]["exp_avg"][-1].item(),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()

"""One training step, as each contender does it: AdamW with global-norm clipping, in fp32."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

ADAMW: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
MAX_GRAD_NORM = 1.0

# Takes this rank's tokens. Returns its loss, and the global gradient norm before clipping.
Step = Callable[[torch.Tensor], tuple[float, float]]


def _join_group() -> None:
    dist.init_process_group(
        "gloo",
        init_method=os.environ["BENCH_RENDEZVOUS"],
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )


def plain(model: nn.Module) -> Step:
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, fused=True, **ADAMW)

    def step(tokens: torch.Tensor) -> tuple[float, float]:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        norm = nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item(), norm.item()

    return step


def ddp(model: nn.Module, **settings: Any) -> Step:
    _join_group()
    return plain(nn.parallel.DistributedDataParallel(model, broadcast_buffers=False, **settings))


def fsdp2(model: Any, *, reshard_after_forward: bool, layers_per_unit: int, prefetch: int) -> Step:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    _join_group()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    layers = list(model.model.layers)
    units = [layers[i : i + layers_per_unit] for i in range(0, len(layers), layers_per_unit)]
    for unit in units:
        fully_shard(unit, mesh=mesh, reshard_after_forward=reshard_after_forward)
    # The root holds the tied embedding, which backward needs first.
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    if prefetch:
        heads = [unit[0] for unit in units]
        for i, head in enumerate(heads):
            head.set_modules_to_forward_prefetch(heads[i + 1 :][:prefetch])
            head.set_modules_to_backward_prefetch(heads[:i][::-1][:prefetch])
    return plain(model)


def zero3(model: nn.Module, **settings: Any) -> Step:
    import deepspeed

    _join_group()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": MAX_GRAD_NORM,
        "optimizer": {"type": "AdamW", "params": ADAMW},  # CPUAdam's kernel, offloaded or not.
        "zero_optimization": {"stage": 3, **settings},
    }
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )

    def step(tokens: torch.Tensor) -> tuple[float, float]:
        loss = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        return loss.item(), float(engine.get_global_grad_norm())

    return step


def paramd(model: nn.Module, **settings: Any) -> Step:
    from paramd import attach

    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    job = attach(model, optimizer, name="bench", max_grad_norm=MAX_GRAD_NORM, **settings)

    def step(tokens: torch.Tensor) -> tuple[float, float]:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert job.last is not None
        return loss.item(), job.last.grad_norm

    return step

"""One training step, as each contender does it: AdamW with global-norm clipping.

Each is given a float32 model on its device, and the dtype to compute in.
"""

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


def _join_group(model: Any) -> None:
    dist.init_process_group(
        "gloo" if model.device.type == "cpu" else "cpu:gloo,cuda:nccl",
        init_method=os.environ["BENCH_RENDEZVOUS"],
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )


def _torch_step(model: nn.Module) -> Step:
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


def plain(model: nn.Module, dtype: torch.dtype) -> Step:
    """In 16 bits it keeps no masters, which makes it less exact than the others, and faster."""
    return _torch_step(model.to(dtype))


def ddp(model: nn.Module, dtype: torch.dtype, **settings: Any) -> Step:
    _join_group(model)
    return plain(
        nn.parallel.DistributedDataParallel(model, broadcast_buffers=False, **settings), dtype
    )


def fsdp2(
    model: Any,
    dtype: torch.dtype,
    *,
    reshard_after_forward: bool,
    layers_per_unit: int,
    prefetch: int,
    offload: bool = False,
) -> Step:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    _join_group(model)
    shared: dict[str, Any] = {"mesh": init_device_mesh(model.device.type, (dist.get_world_size(),))}
    if dtype is not torch.float32:
        shared["mp_policy"] = MixedPrecisionPolicy(param_dtype=dtype)
    if offload:
        shared["offload_policy"] = CPUOffloadPolicy(pin_memory=model.device.type == "cuda")
    layers = list(model.model.layers)
    units = [layers[i : i + layers_per_unit] for i in range(0, len(layers), layers_per_unit)]
    for unit in units:
        fully_shard(unit, reshard_after_forward=reshard_after_forward, **shared)
    # The root holds the tied embedding, which backward needs first.
    fully_shard(model, reshard_after_forward=False, **shared)
    if prefetch:
        heads = [unit[0] for unit in units]
        for i, head in enumerate(heads):
            head.set_modules_to_forward_prefetch(heads[i + 1 :][:prefetch])
            head.set_modules_to_backward_prefetch(heads[:i][::-1][:prefetch])
    return _torch_step(model)


def zero3(model: nn.Module, dtype: torch.dtype, **settings: Any) -> Step:
    import deepspeed

    _join_group(model)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": MAX_GRAD_NORM,
        "bf16": {"enabled": dtype is torch.bfloat16},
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


def paramd(model: nn.Module, dtype: torch.dtype, **settings: Any) -> Step:
    from paramd import attach

    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    job = attach(
        model, optimizer, name="bench", dtype=dtype, max_grad_norm=MAX_GRAD_NORM, **settings
    )

    def step(tokens: torch.Tensor) -> tuple[float, float]:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert job.last is not None
        return loss.item(), job.last.grad_norm

    return step

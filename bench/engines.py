"""A training step (AdamW with global-norm clipping) and a checkpoint, as each contender does them.

Each is given a float32 model on its device, and the dtype to compute in.
"""

import functools
import itertools
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.checkpoint.state_dict_saver import async_save

from bench.options import BenchError, paramctl

ADAMW: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
MUON: dict[str, Any] = {"lr": 1e-3, "momentum": 0.95, "weight_decay": 0.01}
MAX_GRAD_NORM = 1.0
# It fills up a row that is shorter than the batch. Such a row must be a micro-batch of its own.
PADDING = -1

# Takes this rank's tokens. Returns its loss, and the global gradient norm before clipping.
Step = Callable[[torch.Tensor], tuple[float, float]]
# Begins a checkpoint in a new folder, on every rank. Returns a call that waits for its end.
Save = Callable[[Path], Callable[[], object]]
# Is told before each micro-batch whether it is the step's last.
Announce = Callable[[bool], None]


class Engine(NamedTuple):
    step: Step
    save: Save
    handle: Any = None  # paramd's job, or DeepSpeed's engine.
    shares_rows: bool = False  # Its step takes the whole batch, which the trainers deal out.


def _join_group(model: Any) -> None:
    dist.init_process_group(
        "gloo" if model.device.type == "cpu" else "cpu:gloo,cuda:nccl",
        init_method=os.environ["BENCH_RENDEZVOUS"],
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )


def _backward(
    model: nn.Module, tokens: torch.Tensor, micro_batches: int, announce: Announce | None = None
) -> torch.Tensor:
    """Returns the mean loss. Too few rows make fewer micro-batches."""
    losses, chunks = [], tokens.chunk(micro_batches)
    for index, rows in enumerate(chunks, 1):
        if announce:
            announce(index == len(chunks))
        rows = rows[:, rows[0] != PADDING] if len(rows) == 1 else rows
        loss = model(input_ids=rows, labels=rows).loss / len(chunks)
        loss.backward()
        losses.append(loss.detach())
    return torch.stack(losses).sum()


def _torch_engine(
    model: nn.Module, micro_batches: int = 1, announce: Announce | None = None
) -> Engine:
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, fused=True, **ADAMW)

    def step(tokens: torch.Tensor) -> tuple[float, float]:
        loss = _backward(model, tokens, micro_batches, announce)
        norm = nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item(), norm.item()

    def save(folder: Path) -> Callable[[], object]:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        future: Any = async_save(state, checkpoint_id=folder, process_group=checkpoint_group())
        return lambda: future.result()

    # The checkpoint's thread must not share a group with the steps.
    checkpoint_group: Callable[[], Any] = functools.cache(lambda: dist.new_group(backend="gloo"))
    return Engine(step, save)


def plain(model: nn.Module, dtype: torch.dtype) -> Engine:
    """In 16 bits it keeps no masters, which makes it less exact than the others, and faster."""
    return _torch_engine(model.to(dtype))


def plain_with_masters(model: nn.Module, dtype: torch.dtype) -> Engine:
    """Computes in `dtype` and updates float32 masters, as the sharded contenders do."""
    masters = [each.detach().clone() for each in model.parameters()]
    gradients = [torch.empty_like(master) for master in masters]
    weights: list[torch.Tensor] = list(model.to(dtype).parameters())
    for master, gradient in zip(masters, gradients, strict=True):
        master.grad = gradient
    optimizer = torch.optim.AdamW(masters, fused=True, **ADAMW)

    def step(tokens: torch.Tensor) -> tuple[float, float]:
        loss = _backward(model, tokens, 1)
        with torch.no_grad():
            torch._foreach_copy_(gradients, [x.grad for x in weights if x.grad is not None])
            norm = nn.utils.clip_grad_norm_(masters, MAX_GRAD_NORM, foreach=True)
            optimizer.step()
            torch._foreach_copy_(weights, masters)
        model.zero_grad()
        return loss.item(), norm.item()

    return _torch_engine(model)._replace(step=step)


def ddp(model: nn.Module, dtype: torch.dtype, **settings: Any) -> Engine:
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
    micro_batches: int = 1,
    replicas: int = 1,
) -> Engine:
    """With `replicas` it is hybrid sharding: so many runs of ranks each hold the whole model."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    _join_group(model)
    mesh = init_device_mesh(
        model.device.type,
        (replicas, dist.get_world_size() // replicas),
        mesh_dim_names=("replicate", "shard"),
    )
    shared: dict[str, Any] = {"mesh": mesh if replicas > 1 else mesh["shard"]}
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

    def hold_until(is_last: bool) -> None:
        model.set_reshard_after_backward(is_last)
        model.set_requires_gradient_sync(is_last)

    return _torch_engine(model, micro_batches, None if reshard_after_forward else hold_until)


def zero3(
    model: nn.Module,
    dtype: torch.dtype,
    writer: dict[str, Any] | None = None,
    config: dict[str, Any] | None = None,
    **settings: Any,
) -> Engine:
    import deepspeed

    _join_group(model)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": MAX_GRAD_NORM,
        "bf16": {"enabled": dtype is torch.bfloat16},
        "optimizer": {"type": "AdamW", "params": ADAMW},  # CPUAdam's kernel, offloaded or not.
        "zero_optimization": {"stage": 3, **settings},
        "checkpoint": {"writer": writer},
    } | (config or {})
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )

    def step(tokens: torch.Tensor) -> tuple[float, float]:
        loss = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        return loss.item(), float(engine.get_global_grad_norm())

    def save(folder: Path) -> Callable[[], object]:
        def sync(saved_at: int) -> None:
            while engine.global_steps == saved_at:  # A step waits for a decoupled writer.
                time.sleep(0.05)
            os.sync()

        # DeepSpeed syncs nothing, so Linux would write its files during later, untimed steps.
        engine.save_checkpoint(folder)
        syncer = threading.Thread(target=sync, args=(engine.global_steps,))
        syncer.start()
        return syncer.join

    return Engine(step, save, engine)


def _await_snapshot(name: str) -> None:
    while (job := paramctl("job", "list")["jobs"][0])["head"] != name:
        if job["snapshot_error"]:
            raise BenchError(job["snapshot_error"])
        time.sleep(0.05)


def paramd(
    model: nn.Module,
    dtype: torch.dtype,
    micro_batches: int = 1,
    loop_clips: bool = False,
    **settings: Any,
) -> Engine:
    from paramd import attach

    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    limit = None if loop_clips else MAX_GRAD_NORM
    job = attach(model, optimizer, name="bench", dtype=dtype, max_grad_norm=limit, **settings)

    def step(tokens: torch.Tensor) -> tuple[float, float]:
        loss = _backward(model, tokens, micro_batches)
        if loop_clips:
            nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        assert job.last is not None
        return loss.item(), job.last.grad_norm

    def save(folder: Path) -> Callable[[], object]:
        job.snapshot(folder.name, wait=False)
        return lambda: _await_snapshot(folder.name)

    return Engine(step, save, job)


def plain_compiled(model: nn.Module, dtype: torch.dtype) -> Engine:
    model.compile()
    return plain(model, dtype)


def paramd_compiled(model: nn.Module, dtype: torch.dtype, **settings: Any) -> Engine:
    model.compile()
    return paramd(model, dtype, **settings)


def paramd_slots(model: nn.Module, dtype: torch.dtype, **settings: Any) -> Engine:
    """Each row is a slot, which goes to whichever trainer is free."""
    engine = paramd(model, dtype, **settings)
    job, steps = engine.handle, itertools.count(1)

    def step(tokens: torch.Tensor) -> tuple[float, float]:
        slots = job.slots(len(tokens), next(steps))
        loss = sum(_backward(model, tokens[slot.index, None], 1).item() for slot in slots)
        return loss * int(os.environ["WORLD_SIZE"]) / len(tokens), job.last.grad_norm

    return engine._replace(step=step, shares_rows=True)


def _muon_and_adamw(model: Any) -> list[torch.optim.Optimizer]:
    """Muon takes the blocks' matrices and AdamW the rest, as in DeepSpeed."""
    matrices = {each for each in model.model.layers.parameters() if each.dim() == 2}
    others = [each for each in model.parameters() if each not in matrices]
    return [
        torch.optim.Muon([each for each in model.parameters() if each in matrices], **MUON),
        torch.optim.AdamW(others, fused=True, **ADAMW),
    ]


def _unclipped_engine(model: nn.Module, optimizers: list[torch.optim.Optimizer]) -> Engine:
    def step(tokens: torch.Tensor) -> tuple[float, float]:
        loss = _backward(model, tokens, 1)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.item(), 0

    return _torch_engine(model)._replace(step=step)


def plain_muon(model: nn.Module, dtype: torch.dtype) -> Engine:
    return _unclipped_engine(model.to(dtype), _muon_and_adamw(model))


def paramd_muon(model: nn.Module, dtype: torch.dtype) -> Engine:
    from paramd import attach

    optimizers = _muon_and_adamw(model)
    job = attach(model, optimizers, name="bench", dtype=dtype)
    return _unclipped_engine(model, optimizers)._replace(handle=job)


def zero3_muon(model: nn.Module, dtype: torch.dtype, ns_method: str) -> Engine:
    params = ADAMW | MUON | {"muon_lr": MUON["lr"], "adam_lr": ADAMW["lr"], "ns_method": ns_method}
    config = {"gradient_clipping": 0, "optimizer": {"type": "Muon", "params": params}}
    engine = zero3(model, dtype, config=config, reduce_scatter=False)
    return engine._replace(step=lambda tokens: (engine.step(tokens)[0], 0))

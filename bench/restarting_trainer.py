"""One rank that a launcher restarts after a kill. Its report gets a JSON line after each step."""

import argparse
import itertools
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from bench import engines
from bench.settings import Workload
from bench.trainer import global_batch, new_model

Batches = Callable[[int], torch.Tensor]
# A finished step's number, its loss, and the seconds of the checkpoint after it.
Steps = Iterator[tuple[int, float, float]]


def on_paramd(model: Any, batch: Batches, settings: dict[str, Any]) -> Steps:
    from paramd import StepAborted

    engine = engines.paramd(model, torch.float32, resume=True, **settings)
    while True:
        step = engine.handle.step
        try:
            loss, _ = engine.step(batch(step))
        except StepAborted:
            continue
        yield step + 1, loss, 0


def on_zero3(
    model: Any, batch: Batches, settings: dict[str, Any], folder: Path, save_every: int
) -> Steps:
    """Checkpoints are not synced, since a killed process leaves them in the page cache."""
    # A restart must not meet the killed ranks' rendezvous, or their shared memory.
    launch = os.environ["TORCHELASTIC_RESTART_COUNT"]
    os.environ["BENCH_RENDEZVOUS"] = f"file://{folder}/rendezvous-{launch}"
    os.environ["MASTER_PORT"] += f"_{launch}"
    engine = engines.zero3(model, torch.float32, **settings)
    latest = folder / "latest-step"
    saved = int(latest.read_text()) if latest.exists() else 0
    if saved:
        engine.handle.load_checkpoint(folder, tag=str(saved))
    for step in itertools.count(saved + 1):
        loss, _ = engine.step(batch(step - 1))
        start = time.monotonic()
        if step - saved >= save_every:
            engine.handle.save_checkpoint(folder, tag=str(step), save_latest=False)
            dist.barrier()
            if dist.get_rank() == 0:
                latest.with_suffix(".new").write_text(str(step))
                latest.with_suffix(".new").replace(latest)
                shutil.rmtree(folder / str(saved), ignore_errors=True)
            saved = step
        yield step, loss, time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["paramd", "zero3"], required=True)
    parser.add_argument("--settings", type=json.loads, required=True)
    parser.add_argument("--workload", type=json.loads, required=True)
    parser.add_argument("--save-every", type=int, required=True, help="steps, for ZeRO-3")
    parser.add_argument("--folder", type=Path, required=True)
    arguments = parser.parse_args()
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    workload = Workload(*arguments.workload)

    def batch(step: int) -> torch.Tensor:
        return global_batch(workload, step).chunk(world_size)[rank]

    common = (new_model(workload), batch, arguments.settings)
    if arguments.engine == "paramd":
        steps = on_paramd(*common)
    else:
        steps = on_zero3(*common, arguments.folder, arguments.save_every)
    with (arguments.folder / f"rank{rank}.jsonl").open("a", buffering=1) as report:
        for step, loss, saving in steps:
            record = {"step": step, "end": time.monotonic(), "loss": loss, "saving": saving}
            report.write(json.dumps(record | {"pid": os.getpid()}) + "\n")


if __name__ == "__main__":
    main()

"""A ZeRO-3 user's script, which runs unchanged under torchrun and under paramd-run."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import accelerate
import torch
import transformers

from bench.settings import WORKLOAD
from bench.trainer import global_batch


@dataclass
class Options:
    model: str


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.monotonic())


def main() -> None:
    # Accelerate knows no backend for DeepSpeed on CPUs, and would make every rank the only one.
    backend = ("gloo", accelerate.DistributedType.MULTI_CPU)
    accelerate.PartialState._prepare_backend = lambda *_: backend

    kinds: Any = [transformers.TrainingArguments, Options]
    args, options = transformers.HfArgumentParser(kinds).parse_args_into_dataclasses()
    rows = torch.cat([global_batch(WORKLOAD, step) for step in range(args.max_steps)])
    clock = Clock()
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(options.model),
        args,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        callbacks=[clock],
    )
    trainer.train()
    if args.should_save:
        report = {"ends": clock.ends, "log": trainer.state.log_history[: args.max_steps]}
        Path(args.output_dir, "report.json").write_text(json.dumps(report))
    torch.distributed.destroy_process_group()  # Or gloo may abort the process as it exits.


if __name__ == "__main__":
    main()

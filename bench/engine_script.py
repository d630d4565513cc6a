"""The training of user_script.py, as a loop that calls deepspeed.initialize itself."""

import argparse
import json
import time
from pathlib import Path

import deepspeed
import torch
import transformers

from bench.engines import MAX_GRAD_NORM
from bench.settings import WORKLOAD
from bench.trainer import global_batch


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("deepspeed", "model", "output_dir"):
        parser.add_argument(f"--{name}", type=Path)
    for name in ("max_steps", "per_device_train_batch_size"):
        parser.add_argument(f"--{name}", type=int)
    for name in ("learning_rate", "weight_decay"):
        parser.add_argument(f"--{name}", type=float)
    args, _ = parser.parse_known_args()
    config = json.loads(args.deepspeed.read_text())
    config["optimizer"]["params"] = {"lr": args.learning_rate, "weight_decay": args.weight_decay}
    config["train_micro_batch_size_per_gpu"] = args.per_device_train_batch_size
    config["gradient_clipping"] = MAX_GRAD_NORM

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model).train()
    engine, *_ = deepspeed.initialize(model=model, config=config)
    ends, log = [], []
    for step in range(args.max_steps):
        rows = global_batch(WORKLOAD, step).chunk(engine.world_size)[engine.global_rank]
        loss = engine(input_ids=rows, labels=rows).loss
        engine.backward(loss)
        engine.step()
        ends.append(time.monotonic())
        log.append({"loss": loss.item()})
    if engine.global_rank == 0:
        args.output_dir.mkdir(exist_ok=True)
        (args.output_dir / "report.json").write_text(json.dumps({"ends": ends, "log": log}))
    torch.distributed.destroy_process_group()  # Or gloo may abort the process as it exits.


if __name__ == "__main__":
    main()

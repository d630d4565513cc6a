"""Fine-tunes a pretrained language model with two shard daemons and two trainer processes.

`train` is an ordinary PyTorch loop but for `paramd.attach`. The rest prepares the text, watches the
run as an operator would, and checks the export with plain Transformers.
"""

import argparse
import multiprocessing
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch.multiprocessing.spawn import ProcessException, start_processes
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import paramd

JOB = "demo"
SHARDS = 2
TRAINERS = 2
ROWS_PER_TRAINER = 2
ROWS_PER_STEP = TRAINERS * ROWS_PER_TRAINER
TOKENS_PER_ROW = 128
MAX_HELD_OUT_ROWS = 32
MAX_EPOCHS = 2  # More would only memorize a short text.

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()


class DemoError(Exception):
    pass


@dataclass(frozen=True)
class Run:
    model: str
    batches: torch.Tensor  # Token ids by step, trainer, row and position.
    address: str
    export: Path


def train(rank: int, run: Run, losses: "SimpleQueue[float]") -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // TRAINERS))
    torch.manual_seed(rank)
    model = load_model(run.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    with paramd.attach(
        model,
        optimizer,
        name=JOB,
        address=run.address,
        rank=rank,
        world_size=TRAINERS,
        max_grad_norm=1.0,
    ) as job:
        for batch in run.batches[:, rank]:
            loss = model(input_ids=batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if rank == 0:
                losses.put(loss.item())
        if rank == 0:
            job.export(run.export)


def load_model(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def read_text(path: Path | None) -> str:
    if path is None:
        # Topics repeat one another, which would leak training text into the held-out part.
        paragraphs = "\n\n".join(topics.values()).split("\n\n")
        return "\n\n".join(dict.fromkeys(paragraphs))
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DemoError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise DemoError(f"{path} is not UTF-8 (at byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise DemoError(f"{path} has NUL bytes, as UTF-16 does; save it as UTF-8")
    return text


def split(tokens: list[int], max_steps: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns shuffled batches, and held-out rows from the end of the text."""
    needed = (ROWS_PER_STEP + 1) * TOKENS_PER_ROW
    if len(tokens) < needed:
        raise DemoError(f"the text is too short: it has {len(tokens)} tokens, and needs {needed}")
    rows = torch.tensor(tokens).unfold(0, TOKENS_PER_ROW, TOKENS_PER_ROW)
    training = len(rows) - min(max(1, len(rows) // 10), MAX_HELD_OUT_ROWS)
    generator = torch.Generator().manual_seed(0)
    order = torch.cat([torch.randperm(training, generator=generator) for _ in range(MAX_EPOCHS)])
    steps = min(max_steps, len(order) // ROWS_PER_STEP)
    batches = rows[order[: steps * ROWS_PER_STEP]].view(steps, TRAINERS, ROWS_PER_TRAINER, -1)
    return batches, rows[training:]


@torch.no_grad()
def mean_loss(model_name: str, rows: torch.Tensor) -> float:
    model = load_model(model_name)
    return float(sum(model(input_ids=row, labels=row).loss for row in rows.split(1)) / len(rows))


def take_snapshot(address: str) -> None:
    paramctl = str(Path(sysconfig.get_path("scripts")) / "paramctl")
    arguments = ["--address", address, "snapshot", "create", JOB, "midway"]
    tqdm.write(f"$ paramctl {' '.join(arguments)}")
    result = subprocess.run([paramctl, *arguments], capture_output=True, text=True)
    if result.returncode != 0:
        raise DemoError(result.stderr.strip())
    tqdm.write(result.stdout.strip())


def supervise(run: Run) -> None:
    """Runs the trainers to their end. If one fails, the others are stopped."""
    losses: SimpleQueue[float] = multiprocessing.get_context("spawn").SimpleQueue()
    trainers = start_processes(train, (run, losses), nprocs=TRAINERS, join=False)
    try:
        with tqdm(total=len(run.batches), desc="Training", unit="step") as progress:
            while not (trainers.join(timeout=0.1) and losses.empty()):
                while not losses.empty():
                    progress.set_postfix(loss=f"{losses.get():.3f}", refresh=False)
                    progress.update()
                    if progress.n == (len(run.batches) + 1) // 2:
                        take_snapshot(run.address)
    except ProcessException as error:
        raise DemoError(f"trainer {error.error_index} failed: {error}") from None
    finally:
        for process in trainers.processes:
            process.kill()
            process.join()


def demo(model: str, text_file: Path | None, max_steps: int, out: Path) -> None:
    text = read_text(text_file)
    try:
        tokenizer = AutoTokenizer.from_pretrained(model)
        batches, held_out = split(tokenizer(text, verbose=False)["input_ids"], max_steps)
        before = mean_loss(model, held_out)
    except (OSError, ValueError) as error:
        raise DemoError(f"cannot use {model} as a causal language model: {error}") from None
    print(f"Fine-tuning {model} on {batches.numel():,} tokens; {held_out.numel():,} are held out")

    export, data_dir = out / "export", out / "cluster"
    shutil.rmtree(data_dir, ignore_errors=True)  # Or the daemons would bring the last run back.
    with paramd.LocalCluster(shards=SHARDS, data_dir=data_dir) as cluster:
        print(f"{SHARDS} shards are up at {cluster.address}; starting {TRAINERS} trainers")
        supervise(Run(model, batches, cluster.address, export))
    tokenizer.save_pretrained(export)

    print(f"Exported to {export}; the snapshots and the daemons' logs are in {data_dir}")
    print(f"Held-out loss before: {before:.4f}")
    print(f"Held-out loss after:  {mean_loss(str(export), held_out):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="hub name or folder")
    parser.add_argument("--text", type=Path, help="UTF-8 file (default: Python's help topics)")
    parser.add_argument("--steps", type=int, default=40, help="fewer are run on a short text")
    parser.add_argument("--out", type=Path, default=Path("out/demo"))
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        demo(arguments.model, arguments.text, arguments.steps, arguments.out)
    except (DemoError, paramd.Error, OSError) as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

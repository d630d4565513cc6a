"""Unchanged scripts with one DeepSpeed config, under paramd-run and under DeepSpeed."""

import json
import math
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from bench.launch import WARM_UP_STEPS, remove_deepspeed_buffers
from bench.options import ROOT, BenchError, Options, child_environment
from bench.report import Ratio, print_section, spread
from bench.settings import CONTENDERS as STEP_CONTENDERS
from bench.settings import TRAINERS, WORKLOAD
from bench.step import LOSS_TOLERANCE

OURS, PEER = "paramd-run", "deepspeed"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
CONTENDERS = {
    OURS: [str(Path(sys.executable).with_name("paramd-run")), f"--shards={WORKLOAD.shards}"],
    PEER: TORCHRUN,
    "deepspeed-huge-pages": ["env", "THP_MEM_ALLOC_ENABLE=1", *TORCHRUN],  # As paramd-run sets it.
}
CONFIG = {
    "zero_optimization": {"stage": 3, **STEP_CONTENDERS["zero3"].settings},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto"}},
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_clipping": "auto",
}
ARGUMENTS = (
    "--per_device_train_batch_size=1 --learning_rate=1e-4 --weight_decay=0.01 --logging_steps=1 "
    "--lr_scheduler_type=constant --save_strategy=no --dataloader_pin_memory=false"
)
TRAINER_SCRIPT, ENGINE_SCRIPT = "bench.user_script", "bench.engine_script"
SAVE_MODEL = "import sys; from bench import trainer, settings; "
SAVE_MODEL += "trainer.new_model(settings.WORKLOAD).save_pretrained(sys.argv[1])"


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def call(command: list[str], folder: Path, threads: int) -> None:
    environment = child_environment(threads) | {"PYTHONPATH": str(ROOT)}
    environment |= {"CROSS_RANK": "0", "CROSS_SIZE": "1"}  # As DeepSpeed's launcher says.
    environment |= {"LOCAL_SIZE": str(TRAINERS)}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode != 0:
        raise BenchError(f"{' '.join(command)} failed:\n{result.stdout}{result.stderr}")


def run_round(
    name: str, script: str, folder: Path, options: Options
) -> tuple[list[float], list[float]]:
    """The timed steps' seconds, and every step's loss."""
    port = free_port()
    command = [*CONTENDERS[name], f"--nproc-per-node={TRAINERS}", f"--master-port={port}"]
    command += ["-m", script, "--deepspeed=ds.json", "--model=model"]
    command += ["--output_dir=out", f"--max_steps={WARM_UP_STEPS + 2 * options.steps}"]
    try:
        call([*command, *ARGUMENTS.split()], folder, max(1, options.cores // TRAINERS))
    finally:
        remove_deepspeed_buffers(port)
    report = json.loads((folder / "out" / "report.json").read_text())
    seconds = [end - start for start, end in pairwise(report["ends"][WARM_UP_STEPS - 1 :])]
    return seconds, [entry["loss"] for entry in report["log"]]


def run(options: Options, script: str = TRAINER_SCRIPT) -> dict[str, Any] | None:
    if options.only and not CONTENDERS.keys() & options.only:
        return None
    seconds: dict[str, list[float]] = defaultdict(list)
    losses: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "ds.json").write_text(json.dumps(CONFIG))
        call([sys.executable, "-c", SAVE_MODEL, "model"], folder, options.cores)
        for contender in options.schedule(CONTENDERS):
            timed, losses[contender] = run_round(contender, script, folder, options)
            seconds[contender] += timed

    ratios = []
    for peer in [name for name in seconds if name != OURS and OURS in seconds]:
        pairs = zip(losses[OURS], losses[peer], strict=True)
        if not all(math.isclose(ours, theirs, rel_tol=LOSS_TOLERANCE) for ours, theirs in pairs):
            raise BenchError(f"the losses disagree: {losses}")
        speed = median(seconds[peer]) / median(seconds[OURS])
        ratios.append(Ratio(f"speed of {OURS} / {peer}", speed, at_least=1.8))
    rows = [("", "s/step", "last loss")]
    rows += [(name, spread(each), f"{losses[name][-1]:.5f}") for name, each in seconds.items()]
    print_section(f"{script} and one config, with the 135M Llama", rows, ratios)
    return {"seconds": seconds, "losses": losses, "ratios": list(map(asdict, ratios))}

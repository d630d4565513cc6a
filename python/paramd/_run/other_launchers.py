"""The options of `deepspeed` and `accelerate launch` that have a meaning here."""

from __future__ import annotations

import argparse
import os
import re
import socket
from typing import Any

from paramd._run.accelerate_config import gpu_ids

# Each is another name for one of torchrun's options, which is known by its attribute.
_ALIASES = {
    "num_machines": "nnodes",
    "num_nodes": "nnodes",
    "machine_rank": "node_rank",
    "main_process_ip": "master_addr",
    "main_process_port": "master_port",
}
_VARIABLES = {
    "deepspeed_config_file": "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "gradient_accumulation_steps": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "gradient_clipping": "ACCELERATE_GRADIENT_CLIPPING",
    "mixed_precision": "ACCELERATE_MIXED_PRECISION",
    "zero_stage": "ACCELERATE_DEEPSPEED_ZERO_STAGE",
}
_CHOICES = {"mixed_precision": ("no", "bf16", "fp16"), "zero_stage": tuple("0123")}


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("as in `deepspeed` and `accelerate launch`")

    def add(name: str, text: str, **how: Any) -> None:
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        group.add_argument(*spellings, help=text, **how)

    def add_alias(name: str, other: str, kind: Any) -> None:
        text = f"The same as --{other.replace('_', '-')}."
        add(name, text, dest=other, type=kind, default=argparse.SUPPRESS, metavar="VALUE")

    add_alias("num_gpus", "nproc_per_node", lambda text: "gpu" if text == "-1" else text)
    for name, other in _ALIASES.items():
        add_alias(name, other, int if other in ("node_rank", "master_port") else str)
    add("num_processes", "The workers of all nodes together.", type=int, metavar="N")
    add("include", "The GPUs to use, with a worker on each.", metavar="localhost:0,1")
    add("gpu_ids", "The GPUs to use.", metavar="0,1")
    add("use_deepspeed", "Gives the script a DeepSpeed plugin.", action="store_true")
    for name, variable in _VARIABLES.items():
        add(name, f"Sets ${variable}.", choices=_CHOICES.get(name))
    add("multi_gpu", "Starts a worker for each GPU, unless told how many.", action="store_true")
    add("no_local_rank", "Has no effect.", action="store_true")


def follow(args: argparse.Namespace, nodes: int) -> None:
    """Sets the workers' variables and their number. A bad value raises ValueError."""
    given = {x: value for name, x in _VARIABLES.items() if (value := getattr(args, name))}
    os.environ.update(given | ({"ACCELERATE_USE_DEEPSPEED": "true"} if args.use_deepspeed else {}))
    workers = None
    if args.include is not None:
        match = re.fullmatch(r"([\w.-]+)(?::(\d+(,\d+)*))?", args.include)
        if match is None or match[1] not in ("localhost", "127.0.0.1", socket.gethostname()):
            raise ValueError(
                f"--include must name this machine, as localhost:0,1 does, not {args.include!r}; "
                "for several nodes, start paramd-run on each"
            )
        args.gpu_ids, workers = match[2], str(match[2].count(",") + 1) if match[2] else "gpu"
    if args.gpu_ids not in (None, "all"):
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu_ids(args.gpu_ids)
    if args.num_processes is not None:
        if args.num_processes < 1 or args.num_processes % nodes:
            raise ValueError(
                f"{args.num_processes} processes cannot be divided among {nodes} nodes"
            )
        workers = str(args.num_processes // nodes)
    if workers is not None:
        if args.nproc_per_node not in (None, workers):
            raise ValueError(
                f"the options ask for both {args.nproc_per_node} and {workers} workers"
            )
        args.nproc_per_node = workers
    elif args.multi_gpu and args.nproc_per_node is None and args.config_file is None:
        args.nproc_per_node = "gpu"

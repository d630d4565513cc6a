"""Parses the command line, which has torchrun's options and the cluster's."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import shutil
import sys
import sysconfig
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from torch.distributed import run as torchrun
from torch.distributed.launcher.api import LaunchConfig

from paramd._frameworks.names import MAX_RUN_NAME_BYTES
from paramd._native import MAX_SHARDS, parse_size
from paramd._run import accelerate_config, other_launchers
from paramd._run.messages import RunError

_DEFAULT_RESTARTS = 3
_USAGE_STATUS = 2


@dataclass(frozen=True)
class Options:
    config: LaunchConfig
    command: list[str]  # What each worker runs.
    address: str | None
    job_name: str | None
    data_dir: Path | None
    shards: int | None
    shard_devices: list[str]
    shard_args: list[str]
    has_given_restarts: bool
    words: list[str]  # The launcher's own arguments, as the user gave them.

    def command_to_go_on(self, job_name: str, data_dir: Path | None) -> str:
        added = []
        if data_dir is not None and self.data_dir is None:
            added += ["--data-dir", str(data_dir)]
        if self.job_name is None:
            added += [f"--job-name={job_name}"] if job_name[0] == "-" else ["--job-name", job_name]
        return shlex.join([*_program(), *added, *self.words])


def command_to_export(job: str, data_dir: Path, snapshot_dir: str | None) -> str:
    """The command reads the job's head, so it needs no cluster."""
    installed = str(Path(sysconfig.get_path("scripts"), "paramctl"))
    paramctl = "paramctl" if shutil.which("paramctl") else installed
    source = f"--snapshot-dir={snapshot_dir or data_dir}"
    return shlex.join([paramctl, "export", source, "--", job, "exported"])


def parse(words: Sequence[str]) -> Options:
    """Raises RunError for a bad command line. Like torchrun, it may set variables."""
    args = _parse_up_to_script(_parser(), words)
    _choose_cluster(args)
    _check_script(args)
    has_given_restarts = args.max_restarts is not None
    if not has_given_restarts:
        args.max_restarts = _DEFAULT_RESTARTS
    try:
        _check_counts(args)
        _pass_on_cache(args)
        _follow_other_launchers(args)
        _choose_rendezvous(args)
        config, program, arguments = torchrun.config_from_args(args)
    except (AssertionError, OSError, RuntimeError, ValueError) as error:
        _refuse(str(error))
    if config.nproc_per_node < 1:
        _refuse(f"--nproc-per-node must be at least 1, not {config.nproc_per_node}")
    assert isinstance(program, str)
    return Options(
        config=config,
        command=[program, *arguments],
        address=args.address,
        job_name=args.job_name,
        data_dir=args.data_dir,
        shards=args.shards,
        shard_devices=args.shard_device,
        shard_args=args.shard_args,
        has_given_restarts=has_given_restarts,
        words=list(words),
    )


def _parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = torchrun.get_args_parser()
    parser.prog = "paramd-run"
    parser.usage = "%(prog)s [--shards M | --address A] [torchrun's options] script.py ..."
    parser.description = "Runs an unchanged training script with its state in paramd's shards."
    parser.error = _refuse  # type: ignore[method-assign]
    for name in ("max_restarts", "master_port", "nproc_per_node"):
        if f"PET_{name.upper()}" not in os.environ:
            parser.set_defaults(**{name: None})
    for action in parser._actions:
        action.required = False  # The search for the script parses lines that lack it.

    group = parser.add_argument_group("paramd")

    def add(name: str, metavar: str, text: str, **how: Any) -> None:
        spellings = dict.fromkeys([name, "--" + name[2:].replace("-", "_")])
        group.add_argument(*spellings, metavar=metavar, help=text, **how)

    add("--shards", "M", "Start so many shards on this node.", type=int)
    add("--address", "HOST:PORT", "Use a running cluster (default: $PARAMD_ADDRESS).")
    text = "The run's name (default: a new one). An earlier run's name continues that run."
    add("--job-name", "NAME", text, type=_job_name)
    text = "Where the shards keep their jobs (default: a new folder, kept while it is needed)."
    add("--data-dir", "DIR", text, type=_folder)
    text = "cpu or cuda:N, or one for each shard with commas (default: the workers' GPUs)."
    add("--shard-device", "DEVICES", text, type=_devices, default=[])
    text = "More options for every daemon, as in --shard-args='--memory-limit 16GiB'."
    add("--shard-args", "OPTIONS", text, type=_shell_words, action="extend", default=[])
    text = "Each worker's room for weights, such as 4GiB (default: $PARAMD_CACHE, or by the model)."
    add("--cache", "SIZE", text)
    text = "The file of `accelerate launch`: its processes, precision and DeepSpeed settings."
    add("--config-file", "FILE", text)
    other_launchers.add_options(parser)
    return parser


def _parse_up_to_script(
    parser: argparse.ArgumentParser, words: Sequence[str]
) -> argparse.Namespace:
    """argparse must not see the script's words: it drops "--" and trips over the likes of "--n"."""
    for end, word in enumerate(words, 1):
        if word.startswith("-") and end < len(words):
            continue
        args = parser.parse_args(words[:end])
        if args.training_script is not None:
            args.training_script_args = list(words[end:])
            return args
    raise RunError("name the script to run; --help lists the options", _USAGE_STATUS)


def _choose_cluster(args: argparse.Namespace) -> None:
    source, remedy = "--address", "give one or the other"
    if args.address is None and args.shards is None:
        args.address = os.environ.get("PARAMD_ADDRESS") or None
        source, remedy = "PARAMD_ADDRESS", "add --shards to start some all the same"
    if args.address is None:
        fewest = int(args.nnodes in ("1", "1:1"))  # Other nodes may have them all.
        if args.shards is not None and not fewest <= args.shards <= MAX_SHARDS:
            _refuse(f"--shards must be {fewest} to {MAX_SHARDS}, not {args.shards}")
        if args.shards is not None and len(args.shard_device) not in (0, 1, args.shards):
            _refuse(
                f"--shard-device names {len(args.shard_device)} devices, "
                f"but --shards is {args.shards}"
            )
        return
    if not (match := re.fullmatch(r"\S+:([0-9]{1,5})", args.address)) or int(match[1]) > 65535:
        _refuse(f"{source} must be HOST:PORT, not {args.address!r}")
    for name in ("shards", "data_dir", "shard_device", "shard_args"):
        if getattr(args, name) not in (None, []):
            _refuse(
                f"--{name.replace('_', '-')} is for shards that paramd-run starts, "
                f"but {source} names a running cluster; {remedy}"
            )


def _check_script(args: argparse.Namespace) -> None:
    if args.run_path:
        # Every worker is a fresh interpreter, which is where the import hooks are set.
        args.run_path = args.no_python = args.module = False
    if args.module:
        return
    if args.no_python and shutil.which(args.training_script) is None:
        _refuse(f"there is no program {args.training_script!r} that can be executed")
    if not args.no_python and not os.path.exists(args.training_script):
        _refuse(f"there is no script {args.training_script!r}")


def _check_counts(args: argparse.Namespace) -> None:
    if not re.fullmatch(r"[0-9]+(:[0-9]+)?", args.nnodes):
        _refuse(f"--nnodes must be a number or MIN:MAX, not {args.nnodes!r}")
    if not args.monitor_interval > 0:
        _refuse(f"--monitor-interval must be above 0, not {args.monitor_interval}")
    _, nodes = torchrun.parse_min_max_nnodes(args.nnodes)
    if args.rdzv_backend == "static" and nodes > 0 and not 0 <= args.node_rank < nodes:
        _refuse(f"--node-rank is {args.node_rank}, but --nnodes is {args.nnodes}")


def _pass_on_cache(args: argparse.Namespace) -> None:
    if args.cache is not None:
        os.environ["PARAMD_CACHE"] = str(parse_size("--cache", args.cache))
    elif text := os.environ.get("PARAMD_CACHE"):
        parse_size("$PARAMD_CACHE", text)


def _follow_other_launchers(args: argparse.Namespace) -> None:
    """As in Accelerate, the command line wins over the file."""
    ranks = None
    if args.config_file is not None:
        try:
            nodes, ranks, variables = accelerate_config.read(args.config_file)
        except ValueError as error:
            _refuse(f"--config-file {args.config_file}: {error}")
        if nodes > 1 and args.nnodes in ("1", "1:1"):
            _refuse(
                f"--config-file {args.config_file} is for {nodes} machines; add --nnodes {nodes} "
                "and torchrun's rendezvous options"
            )
        os.environ.update(variables)
    other_launchers.follow(args, max(1, torchrun.parse_min_max_nnodes(args.nnodes)[1]))
    if args.nproc_per_node is None:
        args.nproc_per_node = str(ranks or 1)


def _choose_rendezvous(args: argparse.Namespace) -> None:
    is_alone = torchrun.parse_min_max_nnodes(args.nnodes)[1] == 1
    if args.standalone and not is_alone:
        _refuse(f"--standalone is for one node, but --nnodes is {args.nnodes}")
    is_unset = args.rdzv_backend == "static" and not args.rdzv_endpoint and args.master_port is None
    if args.standalone or (is_alone and is_unset):
        args.rdzv_backend, args.rdzv_endpoint, args.node_rank = "static", "127.0.0.1:0", 0
        if args.rdzv_id == "none":
            args.rdzv_id = str(uuid.uuid4())
    if args.master_port is None:
        args.master_port = 29500


def _job_name(text: str) -> str:
    if not text.isprintable() or not 0 < len(text.encode()) <= MAX_RUN_NAME_BYTES:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not 1 to {MAX_RUN_NAME_BYTES} bytes of printable UTF-8"
        )
    return text


def _folder(text: str) -> Path:
    if not text or (os.path.exists(text) and not os.path.isdir(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder")
    return Path(text)


def _devices(text: str) -> list[str]:
    devices = [device.strip() for device in text.split(",")]
    for device in devices:
        if not re.fullmatch(r"cpu|cuda:[0-9]+", device):
            raise argparse.ArgumentTypeError(f"{device!r} is neither cpu nor cuda:N")
    if "cpu" in devices and len(set(devices)) > 1:
        raise argparse.ArgumentTypeError("the shards must be all on the CPU or all on GPUs")
    return devices


def _shell_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"cannot split {text!r}: {error}") from None


def _program() -> list[str]:
    if Path(sys.argv[0]).name != "paramd-run":
        return [sys.executable, "-m", "paramd._run"]
    return ["paramd-run" if shutil.which("paramd-run") == sys.argv[0] else sys.argv[0]]


def _refuse(message: str) -> NoReturn:
    raise RunError(message, _USAGE_STATUS)

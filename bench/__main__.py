"""Runs paramd beside its peers in interleaved rounds, and prints medians with their range."""

import argparse
import json
import os
import platform
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from bench import (
    baseline,
    clipping,
    compiled,
    elastic,
    fused_step,
    gather,
    kernels,
    kills,
    loading,
    lora,
    muon,
    network,
    optimizer,
    s3,
    scale,
    script,
    snapshot,
    standby,
    step,
    tls,
    uneven,
)
from bench.options import ROOT, BenchError, Options
from bench.settings import (
    BASELINE_CONTENDERS,
    CHECKPOINTERS,
    CLIPPING_CONTENDERS,
    COMPILED_CONTENDERS,
    CONTENDERS,
    LORA_CONTENDERS,
    MUON_CONTENDERS,
    NETWORK_CONTENDERS,
    STANDBY_CONTENDERS,
    UNEVEN_CONTENDERS,
)

SECTIONS = {
    "step": step.run,
    "lora": lora.run,
    "compiled": compiled.run,
    "uneven": uneven.run,
    "clipping": clipping.run,
    "muon": muon.run,
    "tls": tls.run,
    "network": network.run,
    "scale": scale.run,
    "script": script.run,
    "engine": lambda options: script.run(options, script.ENGINE_SCRIPT),
    "loading": loading.run,
    "optimizer": optimizer.run,
    "gather": gather.run,
    "snapshot": snapshot.run,
    "s3": s3.run,
    "elastic": elastic.run,
    "baseline": baseline.run,
    "standby": standby.run,
    "kills": kills.run,
    "ops": kernels.run,
    "fused-step": fused_step.run,
}
ALLOCATOR_VARIABLES = ("MALLOC_", "GLIBC_TUNABLES", "LD_PRELOAD", "THP_MEM_ALLOC_ENABLE")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def setting(text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    return key, json.loads(value)


def parse_arguments() -> argparse.Namespace:
    contenders = [*CONTENDERS, *optimizer.CONTENDERS, *kernels.CONTENDERS]
    contenders += [*CHECKPOINTERS, *elastic.CONTENDERS, *script.CONTENDERS, *LORA_CONTENDERS]
    contenders += ["paramd-tls", *NETWORK_CONTENDERS, *scale.CASES, *COMPILED_CONTENDERS]
    contenders += [*BASELINE_CONTENDERS, *STANDBY_CONTENDERS, *kills.CONTENDERS, *UNEVEN_CONTENDERS]
    contenders += [*CLIPPING_CONTENDERS, *MUON_CONTENDERS]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument(
        "--only",
        nargs="+",
        choices=contenders,
        default=[],
        metavar="NAME",
        help=f"run just these contenders: {', '.join(contenders)}",
    )
    parser.add_argument("--rounds", type=positive, default=2)
    parser.add_argument("--steps", type=positive, default=3, help="timed training steps a round")
    parser.add_argument("--kills", type=positive, default=Options.kills, help="of each contender")
    parser.add_argument("--seconds-per-kill", type=positive, default=Options.seconds_per_kill)
    parser.add_argument(
        "--set",
        type=setting,
        action="append",
        default=[],
        metavar="KEY=JSON",
        help="override a setting of bench/settings.py in the chosen contenders",
    )
    parser.add_argument("--json", type=Path, default=ROOT / "out" / "bench.json")
    arguments = parser.parse_args()
    if arguments.set and not arguments.only:
        parser.error("--set needs --only, since each contender has its own settings")
    return arguments


def describe_machine(cores: int) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in cpuinfo if line.startswith("model name"))
    versions = {package.name: package.version for package in metadata.distributions()}
    return {
        "cpu": next(models, platform.machine()),
        "cores": cores,
        "load": round(os.getloadavg()[0], 2),
        **{name: versions.get(name) for name in ("paramd", "torch", "transformers", "deepspeed")},
        # Every contender inherits these.
        "allocator": {k: v for k, v in os.environ.items() if k.startswith(ALLOCATOR_VARIABLES)},
    }


def main() -> None:
    arguments = parse_arguments()
    options = Options(
        only=arguments.only,
        rounds=arguments.rounds,
        steps=arguments.steps,
        overrides=dict(arguments.set),
        cores=len(os.sched_getaffinity(0)),
        kills=arguments.kills,
        seconds_per_kill=arguments.seconds_per_kill,
    )
    results = {"machine": describe_machine(options.cores)}
    print(", ".join(f"{key}: {value or 'none'}" for key, value in results["machine"].items()))
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    for name in arguments.sections:
        if section := SECTIONS[name](options):
            results[name] = section
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    print(f"\nAll samples are in {arguments.json}")


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"bench: {error}")

"""A step of several micro-batches between hosts, beside FSDP2 and `paramctl plan`'s estimate."""

import sys
from statistics import median
from typing import Any

from bench import hosts
from bench.launch import Round
from bench.options import Options, paramctl
from bench.report import Ratio, print_section, spread
from bench.settings import (
    LINKS,
    MICRO_BATCHES,
    NETWORK_CONTENDERS,
    NETWORK_WORKLOAD,
    TRAINERS,
    Contender,
)
from bench.step import measure, record, step_seconds

ONE_HOST = "net-one-host"
# On the same hosts, and holding as much.
PEERS = {"net-paramd": "net-fsdp2", "net-paramd-lean": "net-fsdp2-lean"}


def estimate(contender: Contender, unhindered: list[Round]) -> float:
    """A trainer's speed is taken from its steps on one host."""
    assert contender.link is not None
    elements, tokens = unhindered[0].elements, NETWORK_WORKLOAD.tokens_per_row
    flags = {
        "parameters": elements,
        "dtype": NETWORK_WORKLOAD.dtype,
        "shards": NETWORK_WORKLOAD.shards,
        "trainers": TRAINERS,
        "tokens": tokens,
        "micro-batches": MICRO_BATCHES,
        "tflops": 6e-12 * elements * tokens * MICRO_BATCHES / median(step_seconds(unhindered)),
        "link-gbps": contender.link.gbps,
        "cache": contender.settings["cache_bytes"],
    }
    words = [f"--{flag}={value}" for flag, value in flags.items()]
    plan = paramctl("plan", *words, *([] if contender.shards_apart else ["--colocated"]))
    return float(plan["step"]["seconds"])


def run_on(link: hosts.Link, options: Options) -> dict[str, Any] | None:
    contenders = {
        name: contender if name == ONE_HOST else contender._replace(link=link)
        for name, contender in NETWORK_CONTENDERS.items()
    }
    results, settings = measure(contenders, NETWORK_WORKLOAD, options)
    if not results:
        return None
    seconds = {name: median(step_seconds(rounds)) for name, rounds in results.items()}
    ratios = []
    for name in (name for name in results if name.startswith("net-paramd")):
        if (peer := PEERS.get(name, "")) in results:
            ratios.append(Ratio(f"speed of {name} / {peer}", seconds[peer] / seconds[name]))
        if ONE_HOST in results:
            contender = contenders[name]._replace(settings=settings[name])
            planned = estimate(contender, results[ONE_HOST])
            ratios.append(Ratio(f"time of {name}, planned / measured", planned / seconds[name]))
    rows = [("", "s/step", "MB a step on a trainer's link, both ways")]
    for name, rounds in results.items():
        megabytes = median(each.link_bytes for each in rounds) / 1e6
        rows.append((name, spread(step_seconds(rounds)), f"{megabytes:.0f}"))
    print_section(f"{MICRO_BATCHES} micro-batches a step, over {link}", rows, ratios)
    return record(results, settings, ratios)


def run(options: Options) -> dict[str, Any] | None:
    if options.only and not NETWORK_CONTENDERS.keys() & options.only:
        return None
    if reason := hosts.why_unavailable():
        print(f"network: skipped, since it cannot make hosts: {reason}", file=sys.stderr)
        return None
    return {str(link): run_on(link, options) for link in LINKS}

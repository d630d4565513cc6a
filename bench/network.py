"""A step of several micro-batches between hosts, beside FSDP2 and `paramctl plan`'s estimate."""

import sys
from collections.abc import Iterator
from statistics import median
from typing import Any

from bench import hosts
from bench.launch import Round
from bench.options import Options, paramctl
from bench.report import Ratio, print_section, spread
from bench.settings import (
    HOST_TRAINERS,
    HOSTS,
    LINKS,
    MICRO_BATCHES,
    NETWORK_CONTENDERS,
    NETWORK_WORKLOAD,
)
from bench.step import Results, measure, record, step_seconds

ONE_HOST = "net-one-host"
# For each float32 parameter and step, both ways together.
BYTE_TARGETS = {"net-paramd": 12, "net-no-standbys": 8}
HEADERS = 1.02  # What TCP and gRPC may add to those.


def estimate(link: hosts.Link, unhindered: list[Round]) -> float:
    """A trainer's speed is taken from its steps on one host."""
    elements, tokens = unhindered[0].elements, NETWORK_WORKLOAD.tokens_per_row
    flags = {
        "parameters": elements,
        "dtype": NETWORK_WORKLOAD.dtype,
        "hosts": HOSTS,
        "shards": NETWORK_WORKLOAD.shards,
        "trainers": HOSTS * HOST_TRAINERS,
        "tokens": tokens,
        "micro-batches": MICRO_BATCHES,
        "tflops": 6e-12 * elements * tokens * MICRO_BATCHES / median(step_seconds(unhindered)),
        "link-gbps": link.gbps,
    }
    plan = paramctl("plan", *(f"--{flag}={value}" for flag, value in flags.items()))
    return float(plan["step"]["seconds"])


def bytes_per_parameter(rounds: list[Round]) -> float:
    return median(each.link_bytes / each.elements for each in rounds)


def ratios(link: hosts.Link, results: Results) -> Iterator[Ratio]:
    seconds = {name: median(step_seconds(rounds)) for name, rounds in results.items()}
    for name in (name for name in BYTE_TARGETS if name in results):
        target = BYTE_TARGETS[name]
        moved = bytes_per_parameter(results[name])
        yield Ratio(f"bytes a parameter, {name}", moved, at_most=HEADERS * target)
        if "net-fsdp2" in results:
            yield Ratio(f"speed of {name} / net-fsdp2", seconds["net-fsdp2"] / seconds[name], 1)
        if ONE_HOST in results:
            each_way = 8e-9 * (target / 2) * results[name][0].elements / link.gbps
            allowed = max(each_way, seconds[ONE_HOST])
            what = f"speed of {name} / what the link or the arithmetic allows"
            yield Ratio(what, allowed / seconds[name], 0.9 if link == LINKS[0] else None)
    if {ONE_HOST, "net-paramd"} <= results.keys():
        planned = estimate(link, results[ONE_HOST])
        yield Ratio("time of net-paramd, planned / measured", planned / seconds["net-paramd"])


def run_on(link: hosts.Link, options: Options) -> dict[str, Any] | None:
    contenders = {
        name: contender if name == ONE_HOST else contender._replace(link=link)
        for name, contender in NETWORK_CONTENDERS.items()
    }
    results, settings = measure(contenders, NETWORK_WORKLOAD, options)
    if not results:
        return None
    rows = [("", "s/step", "bytes a parameter between the hosts, both ways")]
    for name, rounds in results.items():
        rows.append((name, spread(step_seconds(rounds)), f"{bytes_per_parameter(rounds):.2f}"))
    title = f"{HOSTS} hosts of {HOST_TRAINERS} trainers, {MICRO_BATCHES} micro-batches, over {link}"
    comparisons = list(ratios(link, results))
    print_section(title, rows, comparisons)
    return record(results, settings, comparisons)


def run(options: Options) -> dict[str, Any] | None:
    if options.only and not NETWORK_CONTENDERS.keys() & options.only:
        return None
    if reason := hosts.why_unavailable():
        print(f"network: skipped, since it cannot make hosts: {reason}", file=sys.stderr)
        return None
    return {str(link): run_on(link, options) for link in LINKS}

"""A large gather over the grpc transport, beside raw TCP. gather.cc interleaves the rounds."""

from dataclasses import asdict
from statistics import median
from typing import Any

from bench.options import PROGRAMS, Options, run_for_json
from bench.report import Ratio, print_section, spread


def run(options: Options) -> dict[str, Any] | None:
    if options.only:
        return None
    samples = run_for_json([str(PROGRAMS / "gather_bench")], options.cores)
    tcp, grpc = samples["plain_gbps"], samples["gather_gbps"]
    ratio = Ratio("grpc / raw TCP", median(grpc) / median(tcp), at_least=0.85)
    rows = [("", "GB/s"), ("raw TCP", spread(tcp)), ("grpc", spread(grpc))]
    print_section("Large gather on loopback", rows, [ratio])
    return {"samples": samples, "ratios": [asdict(ratio)]}

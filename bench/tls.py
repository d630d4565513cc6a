"""The step of bench/step.py over gRPC, with TLS and a token beside without."""

from dataclasses import replace
from statistics import median
from typing import Any

from bench.options import Options
from bench.report import Ratio, print_section
from bench.settings import TLS_CONTENDERS, WORKLOAD
from bench.step import measure, record, step_seconds, table


def run(options: Options) -> dict[str, Any] | None:
    if options.only and "paramd-tls" not in options.only:
        return None
    results, settings = measure(TLS_CONTENDERS, WORKLOAD, replace(options, only=[]))
    secured, plain = (median(step_seconds(results[name])) for name in TLS_CONTENDERS)
    ratios = [Ratio("time of a step with TLS / without", secured / plain, at_most=1.2)]
    print_section("135M Llama over gRPC", table(results), ratios)
    return record(results, settings, ratios)

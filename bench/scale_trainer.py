"""One rank that trains a bag of tiny tensors. Appends a JSON line to its report at each mark."""

import argparse
import json
import sys
import time
from pathlib import Path

import torch
from torch import nn

import paramd
from bench.engines import ADAMW


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, required=True)
    parser.add_argument("--transport", required=True)
    parser.add_argument("--marks", type=json.loads, required=True, help="the steps to report at")
    parser.add_argument("--snapshot-every", type=int, default=0, help="steps")
    parser.add_argument("--report", type=Path, required=True)
    arguments = parser.parse_args()

    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(arguments.tensors)))
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    rows = torch.ones(1, 16)
    with arguments.report.open("a", buffering=1) as report:

        def mark() -> None:
            report.write(json.dumps({"end": time.monotonic()}) + "\n")

        mark()
        job = paramd.attach(
            model,
            optimizer,
            name="bench",
            transport=arguments.transport,
            snapshot_every_steps=arguments.snapshot_every,
        )
        mark()
        for until in arguments.marks:
            while job.step < until:
                torch.cat([layer(rows) for layer in model]).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            mark()
    sys.stdin.read()  # Stays, with its memory, until it has been measured.


if __name__ == "__main__":
    main()

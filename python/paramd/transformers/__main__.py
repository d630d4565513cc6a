"""`python -m paramd.transformers to-plain CHECKPOINT NEW_FOLDER`: the way back from paramd."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from paramd._native import Error
from paramd.transformers._to_plain import convert


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m paramd.transformers")
    text = "Copies a checkpoint so that a plain Trainer resumes from it, optimizer included."
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "to-plain", help=text, description=text
    )
    command.add_argument("source", metavar="CHECKPOINT", type=Path)
    command.add_argument("target", metavar="NEW_FOLDER", type=Path)
    parsed = parser.parse_args(arguments)
    try:
        convert(parsed.source, parsed.target)
    except (Error, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""`python -m paramd.deepspeed check FILE`: what a DeepSpeed config means in paramd, as JSON."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from paramd._native import Error
from paramd.deepspeed._config import Config
from paramd.deepspeed._review import Review
from paramd.deepspeed._source import name_of, read


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m paramd.deepspeed")
    check = parser.add_subparsers(dest="command", required=True).add_parser(
        "check",
        help="say what each key of a DeepSpeed config means in paramd",
        description="Prints each key's verdict as JSON. Exits with 1 if a key is refused or the "
        "file is unreadable.",
    )
    check.add_argument("file", metavar="FILE", help="a DeepSpeed config")
    file = parser.parse_args(arguments).file

    report: dict[str, Any] = {"ok": False}
    try:
        review = Review(read(file))
        report["values"] = review.values
        report["keys"] = [finding._asdict() for finding in review.findings]
        report = {"stage": Config.from_review(name_of(file), review).stage, **report, "ok": True}
    except Error as error:
        report["error"] = str(error)
        print(error, file=sys.stderr)
    print(json.dumps(report, indent=2))
    return 0 if report["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())

"""Checks the rows whose owners begin with one of its arguments, in any environment."""

import importlib
import sys

from paramd import _upstream
from paramd._upstream.table import TABLE

ROWS = [row for rows in TABLE.values() for row in rows]


def check_rows(rows):
    for row in rows:
        importlib.import_module(row.owner.partition(":")[0])
    _upstream._check(rows)


if __name__ == "__main__":
    check_rows([row for row in ROWS if row.owner.startswith(tuple(sys.argv[1:]))])

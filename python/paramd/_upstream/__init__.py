"""Checks that other libraries have the names which table.py lists.

An owner is written "module" or "module:Class". Nothing here imports an owner's module.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterable
from types import CodeType
from typing import Any

import torch

from paramd._native import Error
from paramd._upstream.table import TABLE, TESTED, Patched, Used


def check(part: str) -> None:
    """Raises Error if a library lacks a name that this part of paramd needs."""
    _check(TABLE[part])


def check_patched(owner: str) -> None:
    """Raises Error if the owner lacks a name that paramd patches in it."""
    _check(x for rows in TABLE.values() for x in rows if type(x) is Patched and x.owner == owner)


def find(owner: str) -> Any:
    """Returns None if the owner does not exist, or if its module has not been imported."""
    module, _, path = owner.partition(":")
    names = filter(None, path.split("."))
    return functools.reduce(lambda x, name: getattr(x, name, None), names, sys.modules.get(module))


def _check(rows: Iterable[Used]) -> None:
    for row in rows:
        if not (missing := _missing_names(row)):
            continue
        package = re.split("[.:]", row.owner)[0]
        library, tested = TESTED[package]
        version = _version_of(package)
        if _numbers(version) >= _numbers(row.since):
            raise Error(
                f"paramd needs {row.owner.replace(':', '.')}.{missing[0]}, which {library} "
                f"{version} does not have. Install a version that paramd is tested with: "
                f"{library} {' or '.join(tested)}"
            )


def _missing_names(row: Used) -> list[str]:
    module, names = row.owner.partition(":")[0], row.names.split()
    if (owner := find(row.owner)) is None:
        is_missing = module in sys.modules or _is_removed(module)
        return [name.lstrip(".") for name in names if is_missing]
    in_code = names_in_methods(owner) if "." in row.names else set()
    return [
        name.lstrip(".")
        for name in names
        if not (name[1:] in in_code if name.startswith(".") else hasattr(owner, name))
    ]


def _is_removed(module: str) -> bool:
    """Tells a module that its package has lost from one that the script has not imported."""
    if not (parent := module.rpartition(".")[0]):
        return False
    return not importlib.util.find_spec(module) if parent in sys.modules else _is_removed(parent)


def names_in_methods(owner: type) -> set[object]:
    """The attributes and constants that a class's methods name, apart from paramd's methods."""
    members = (x for base in owner.__mro__ for x in vars(base).values())
    functions = (inspect.unwrap(x.fget if isinstance(x, property) else x) for x in members)  # type: ignore[arg-type]
    codes = [
        function.__code__
        for function in functions
        if inspect.isfunction(function) and not str(function.__module__).startswith("paramd.")
    ]
    names: set[object] = set()
    for code in codes:  # The list grows by the nested functions.
        names.update(code.co_names, (x for x in code.co_consts if isinstance(x, str)))
        codes += [x for x in code.co_consts if isinstance(x, CodeType)]
    return names


def _version_of(package: str) -> str:
    if package == "argparse":
        return sys.version.split()[0]
    return getattr(sys.modules[package], "__version__", "here")


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


# The rest of the package imports some of torch's private names, so this check comes first.
check("paramd")
if torch.version.cuda:
    check("CUDA kernels")

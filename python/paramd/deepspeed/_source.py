"""Reads a config from a dict, a file, or a string that holds its text."""

from __future__ import annotations

import base64
import copy
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import hjson

from paramd._native import Error

Source = Mapping[str, Any] | str | os.PathLike[str]

_STRAY_QUOTE = re.compile('["\u2018\u2019\u201c\u201d\u201e]')


def name_of(source: Source | None) -> str:
    """What messages call the source."""
    if isinstance(source, str | os.PathLike) and _inline_text(source) is None:
        return os.fspath(source)
    return "the DeepSpeed config"


def read(source: Source) -> dict[str, Any]:
    """Returns the config as nested dicts, which the caller may change."""
    if isinstance(source, Mapping):
        return {
            str(name): read(value) if isinstance(value, Mapping) else copy.copy(value)
            for name, value in source.items()
        }
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a DeepSpeed config is a dict or a path, not {type(source).__name__}")
    name = name_of(source)
    try:
        text = _inline_text(source) or Path(source).read_text("utf-8-sig")
        root = hjson.loads(text, object_pairs_hook=_checked_block)
    except OSError as error:
        raise Error(f"cannot read the DeepSpeed config {name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Error(
            f"{name} is not UTF-8 text; save it as UTF-8 (in PowerShell, with -Encoding utf8)"
        ) from None
    except hjson.HjsonDecodeError as error:
        raise Error(f"{name}:{_explain(error)}") from None
    except IndexError:
        raise Error(f"{name}: a /* comment or a ''' string is never closed") from None
    except (ValueError, OverflowError, RecursionError) as error:
        raise Error(f"{name}: {error}") from None
    if not isinstance(root, dict) or not root:
        raise Error(f'{name} has no keys; a DeepSpeed config has the form {{"key": value, ...}}')
    return root


def is_comment(name: str) -> bool:
    """JSON has no comments, so people write them as keys with such names."""
    return name.startswith(("_", "#", "//")) or name in ("comment", "comments")


def _inline_text(source: str | os.PathLike[str]) -> str | None:
    """The config that a string holds, plainly or in base64. None for a path, even a wrong one."""
    if not isinstance(source, str) or os.path.exists(source):
        return None
    if source.lstrip().startswith("{"):
        return source
    try:
        text = base64.b64decode("".join(source.split()) + "==", b"-_").decode()
    except ValueError:
        return None
    return text if ":" in text or "{" in text else None


def _checked_block(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    block: dict[str, Any] = {}
    for name, value in pairs:
        first = block.setdefault(name, value)
        if is_comment(name):
            continue
        if first != value:
            raise ValueError(f"{name} is given twice, as {first!r} and as {value!r}; keep one")
        # Hjson allows keys without quotes, so it takes such characters for a part of the name.
        if _STRAY_QUOTE.search(name) or not name.isprintable():
            raise ValueError(
                f"the key {name!r} has a curly or unpaired quote, or an invisible character; "
                "retype it with straight quotes and plain spaces"
            )
    return block


def _explain(error: hjson.HjsonDecodeError) -> str:
    """The line's number, the likely cause, and the line itself."""
    problem, before = error.msg, error.doc[: error.pos]
    if problem.startswith(("Invalid control character", "Unterminated string")):
        problem, before = "a string lacks its closing quote, or holds a tab", before[:-1]
    elif error.pos >= len(error.doc.rstrip()):
        problem = "the text ends too soon; a closing bracket is missing, or a word lacks its quotes"
        before = before.rstrip()
    elif problem == "Extra data":
        problem = "there is text outside the outermost braces, or one closing brace too many"
    elif problem.startswith("Found a punctuator"):
        problem = "a value is missing, or an earlier word lacks its quotes"
    index = before.count("\n")
    line = error.doc.split("\n")[index].strip(" \t")[:80]
    return f"{index + 1}: {problem}, in {line!r}. Write the config as JSON, in UTF-8"

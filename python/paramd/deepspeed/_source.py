"""Turns a dict, a file or base64 into a tree of keys that know their lines."""

from __future__ import annotations

import base64
import bisect
import io
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import hjson
from hjson import decoder as hjson_parts

from paramd._native import Error

Source = Mapping[str, Any] | str | os.PathLike[str]

# In Hjson a string without quotes runs to the end of its line, so `lr: auto,` would be "auto,".
# Here one word ends where it would in JSON, unless prose follows the comma.
_WORD = re.compile(
    r"""[^\s,{}\[\]]+?(?=
        [ \t]*[}\]] | [ \t]*\# | [ \t]+/[/*]
        | [ \t]*,[ \t]*(?:$ | ["'\#}\]\d.+-] | /[/*] | \w+[ \t]*:))""",
    re.VERBOSE | re.MULTILINE,
)
_SWALLOWED_KEY = re.compile(r"""(?:[\s,]\w+|["'])\s*:""")
_STRAY_QUOTE = re.compile('["\u2018\u2019\u201c\u201d\u201e]')


class Entry(NamedTuple):
    name: str
    value: Any
    line: int | None


@dataclass(frozen=True)
class Node:
    """The keys between a pair of braces, in order, with any repeats."""

    entries: tuple[Entry, ...]

    def get(self, name: str) -> Any:
        return next((entry.value for entry in self.entries if entry.name == name), None)

    def __bool__(self) -> bool:
        return bool(self.entries)

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{name!r}: {value!r}" for name, value, _ in self.entries) + "}"


def read(source: Source) -> tuple[str, Node]:
    """What to call the source in messages, and its keys."""
    if isinstance(source, Mapping):
        return "the DeepSpeed config", _from_mapping(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a DeepSpeed config is a dict or a path, not {type(source).__name__}")
    if isinstance(source, str) and not os.path.exists(source) and (data := _inline(source)):
        name = "the inline DeepSpeed config"
    else:
        name = os.fspath(source)
        try:
            data = Path(name).read_bytes()
        except OSError as error:
            raise Error(f"cannot read the DeepSpeed config {name}: {error.strerror}") from None
    # Keys and the values that count are ASCII, so a comment in a legacy encoding does no harm.
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()
    return name, _parse(name, text.replace("\N{NO-BREAK SPACE}", " "))


def _from_mapping(mapping: Mapping[Any, Any]) -> Node:
    return Node(
        tuple(
            Entry(str(name), _from_mapping(value) if isinstance(value, Mapping) else value, None)
            for name, value in mapping.items()
        )
    )


def _inline(source: str) -> bytes | None:
    """The config that a string holds, as itself or in base64. None for a mistyped path."""
    if source.lstrip().startswith("{"):
        return source.encode()
    try:
        text = base64.b64decode("".join(source.split()) + "==", b"-_").decode()
    except ValueError:
        return None
    return text.encode() if ":" in text or "{" in text else None


def _parse(name: str, text: str) -> Node:
    parser = _Parser(text)
    try:
        root = parser.parse()
    except hjson.HjsonDecodeError as error:
        problem, line = error.msg, error.lineno
        if problem.startswith(("Invalid control character", "Unterminated string")):
            problem = "a string lacks its closing quote, or holds a tab"
            line = text.count("\n", 0, error.pos - 1) + 1
        elif error.pos >= len(text.rstrip()):
            problem = "the text ends too soon; is a closing bracket missing?"
        elif problem == "Extra data":
            problem = "there is text outside the outermost braces, or one closing brace too many"
        raise Error(f"{name}:{line}: {problem}") from None
    except IndexError:
        raise Error(f"{name}: a /* comment or a ''' string is never closed") from None
    except RecursionError:
        raise Error(f"{name}: brackets are nested too deeply") from None
    if root == {}:
        raise Error(f"{name} is empty")
    if not isinstance(root, Node):
        raise Error(f'{name}:1: a DeepSpeed config has the form {{"key": value, ...}}')
    return root


class _Parser:
    """Hjson's decoder, with its steps for objects and for bare values wrapped."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._line_ends = [match.start() for match in re.finditer("\n", text)]

    def parse(self) -> Any:
        decoder = hjson.HjsonDecoder()
        decoder.parse_object = self._object
        decoder.parse_tfnns = self._bare_value
        decoder.scan_once, decoder.scan_object_once = hjson_parts.make_scanner(decoder)
        return decoder.decode(self._text)

    def _object(
        self,
        state: tuple[str, int],
        encoding: str,
        strict: bool,
        scan: Callable[[str, int], Any],
        _object_hook: None,
        _pairs_hook: None,
        *rest: Any,
    ) -> tuple[Node, int]:
        colons: list[int] = []

        def scan_value(text: str, start: int) -> Any:
            colons.append(text.rfind(":", 0, start))
            return scan(text, start)

        pairs, end = hjson_parts.JSONObject(state, encoding, strict, scan_value, None, list, *rest)
        entries = []
        for (key, value), colon in zip(pairs, colons, strict=True):
            if _STRAY_QUOTE.search(key):
                raise self._error(f"the key {key} needs a pair of straight quotes", colon)
            entries.append(Entry(key, value, bisect.bisect(self._line_ends, colon) + 1))
        return Node(tuple(entries)), end

    def _bare_value(self, decoder: Any, text: str, start: int) -> tuple[Any, int]:
        try:
            value, end = hjson_parts.scantfnns(decoder, text, start)
        except (OverflowError, ValueError) as error:
            if isinstance(error, hjson.HjsonDecodeError):
                raise self._error("a value is missing", start) from None
            raise self._error("this number is too large", start) from None
        if not isinstance(value, str):
            return value, end
        if word := _WORD.match(text, start):
            value, end = word.group(), word.end()
        if _SWALLOWED_KEY.search(value):
            raise self._error(f"a comma, a brace or quotes are missing in: {value}", start)
        return None if value == "None" else value, end

    def _error(self, problem: str, position: int) -> Exception:
        error: Exception = hjson.HjsonDecodeError(problem, self._text, position)
        return error

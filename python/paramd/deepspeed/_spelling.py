"""Guesses which key an unknown one was meant to be."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from paramd.deepspeed._keys import RULES, SYNONYMS

# These names say nothing about which block they belong in.
_COMMON_NAMES = ("device", "dtype", "enabled", "ratio", "stages")
_HOMES = {
    name: path
    for path in sorted(RULES, key=lambda path: -path.count("."))
    if (name := path.rpartition(".")[2]) not in _COMMON_NAMES
} | SYNONYMS


def nearest(name: str, choices: Iterable[str]) -> str | None:
    by_letters = {_letters(choice): choice for choice in choices}
    letters = _letters(name)
    # One wrong letter in four is a slip. In a longer name, that share makes another word.
    cutoff = 0.75 if len(letters) <= 4 else 0.8
    matches = difflib.get_close_matches(letters, by_letters, n=1, cutoff=cutoff)
    return by_letters[matches[0]] if matches else None


def intended_path(prefix: str, name: str, siblings: Iterable[str]) -> str | None:
    """Finds a key with this name in another block, or else a sibling that is spelt alike."""
    if prefix + name in RULES and "." in name:
        return prefix + name
    if name in _HOMES:
        return prefix + name if prefix + name in RULES else _HOMES[name]
    sibling = nearest(name, siblings)
    return None if sibling is None else prefix + sibling


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))

"""Tells from the parameters' names which block of the model each belongs to."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def blocks_of(names: Collection[str]) -> dict[str, str]:
    """A block is an item of a list of modules, as "model.layers.3" is. Other names get "".

    Among nested lists it takes the outermost item that is repeated and is more than one layer,
    and failing that the outermost.
    """
    items = {name: [name[: each.end()] for each in _INDEX.finditer(name)] for name in names}
    contents = defaultdict(set)
    for name, around in items.items():
        for item in around:
            contents[item].add(name[len(item) + 1 :])
    kinds = {item: (item.rpartition(".")[0], frozenset(own)) for item, own in contents.items()}
    counts = Counter(kinds.values())
    repeated = {
        item
        for item, kind in kinds.items()
        if counts[kind] > 1 and any("." in name for name in contents[item])
    }
    return {
        name: next((item for item in around if item in repeated), around[0] if around else "")
        for name, around in items.items()
    }

"""Transformers' own mapping from a checkpoint's keys to a model's, applied to traced tensors."""

from __future__ import annotations

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from paramd._native import Error
from paramd._tensors.recipes import Traced, Untraceable, read


@dataclasses.dataclass(frozen=True)
class Converted:
    tensor: Traced
    keys: list[str]  # The checkpoint's keys that the tensor is made from.


def convert(
    model: Any, stored: Mapping[str, Traced], names: Collection[str]
) -> dict[str, Converted]:
    """Returns the tensors that from_pretrained would make for a model with these `names`.

    A key that maps to none of the names is passed through unchanged.
    """
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    prefix, known = model.base_model_prefix, dict.fromkeys(names, True)

    result: dict[str, Converted] = {}
    renamed: dict[str, Converted] = {}
    groups: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, known)
        if name not in known and key in known:
            name, pattern = key, None
        if name not in known:
            result[key] = Converted(stored[key], [key])
        elif pattern is None:
            renamed.setdefault(name, Converted(stored[key], [key]))
        else:
            groups[name].append((key, pattern))
    result.update(renamed)

    for name, group in groups.items():
        keys = [key for key, _ in group]
        converter = by_pattern[group[0][1]]
        try:
            try:
                made = _run(converter, model, name, group, stored)
            except Untraceable:
                values = {key: read(stored[key].recipe).clone() for key in keys}
                made = _run(converter, model, name, group, values)
        except Exception as error:
            raise Error(
                f"cannot make '{name}' from {len(keys)} saved tensors such as '{keys[0]}': {error}"
            ) from error
        result.update({target: Converted(tensor, keys) for target, tensor in made.items()})
    return result


def _run(
    converter: Any,
    model: Any,
    name: str,
    group: list[tuple[str, str]],
    tensors: Mapping[str, Tensor],
) -> dict[str, Traced]:
    converter = copy.deepcopy(converter)
    for key, pattern in group:
        converter.add_tensor(name, key, pattern, tensors[key])
    made = {}
    for target, value in converter.convert(name, model=model, config=model.config).items():
        tensor = value[0] if isinstance(value, list) else value
        made[target] = tensor if isinstance(tensor, Traced) else Traced.of(tensor)
    return made

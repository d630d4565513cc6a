"""What an export needs so that Transformers loads it like the output of save_pretrained."""

from __future__ import annotations

import copy
import re
import sys
from typing import Any

import torch
from torch import nn

from paramd._layout import Entry, dtype_name


def _is_pretrained_model(model: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")  # Never imported just to ask.
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def export_files(model: Any, dtype: torch.dtype | None) -> dict[str, str]:
    # Adapters rename the weights; with a config, from_pretrained would fill in random ones.
    if not _is_pretrained_model(model) or hasattr(model, "peft_config"):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = dtype_name(dtype or model.dtype)
    files = {"config.json": config.to_json_string()}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files


def unexported_names(model: Any, entries: list[Entry]) -> set[str]:
    """The names that save_pretrained leaves out, mostly because loading ties them again."""
    if not _is_pretrained_model(model):
        return set()
    patterns = [
        f"{prefix}.{key}" if prefix else key
        for prefix, module in model.named_modules()
        for key in getattr(module, "_tied_weights_keys", None) or ()
    ]
    dropped = set(model._keys_to_ignore_on_save or ())
    for entry in entries:
        tied = [name for name in entry.names if any(re.search(key, name) for key in patterns)]
        dropped.update(sorted(tied)[: len(entry.names) - 1])
    return dropped

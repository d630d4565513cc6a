"""Describes a PEFT adapter's files, so that an export can write them without Python."""

from __future__ import annotations

import copy
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

from paramd._io.tokenizer import is_resized
from paramd._model.huggingface import is_pretrained_model
from paramd._model.layout import Layout


def adapter_hints(layout: Layout) -> dict[str, Any] | None:
    """Returns keys of client/export_plan.h, or None if the model has no adapter."""
    for path, module in layout.model.named_modules():
        if "peft_config" in vars(module) or type(module).__module__.startswith("peft."):
            try:
                return _describe(layout, module, f"{path}." if path else "")
            except Exception as error:  # PEFT has many methods, and none may prevent training.
                return {"obstacle": f"PEFT could not describe it: {error!r}"}
    return None


def _describe(layout: Layout, owner: Any, prefix: str) -> dict[str, Any]:
    import peft

    is_wrapped = isinstance(owner, peft.PeftModel)
    base = owner.get_base_model() if is_wrapped else owner
    if not is_pretrained_model(base):
        return {"obstacle": "its base is not a Transformers model"}
    if len(owner.peft_config) != 1:
        return {"obstacle": "the model has several adapters"}
    ((name, config),) = owner.peft_config.items()
    if config.is_prompt_learning:
        return {"obstacle": "PEFT computes a prompt as it saves it"}
    if not (base_name := config.base_model_name_or_path or base.name_or_path):
        return {"obstacle": "its base model was not loaded with from_pretrained"}
    if is_resized(base.config):
        return {"obstacle": "the vocabulary was resized, so the pretrained base no longer fits"}

    # PEFT picks and renames stand-ins, whose identities then tell which tensor has which name.
    stand_ins = {
        key: torch.empty(tensor.shape, device="meta")
        for key, tensor in owner.state_dict(keep_vars=True).items()
        if isinstance(tensor, torch.Tensor)
    }
    keys = {id(tensor): prefix + key for key, tensor in stand_ins.items()}
    with warnings.catch_warnings(action="ignore"):
        # By default PEFT would ask the Hub whether the vocabulary was resized.
        saved = peft.get_peft_model_state_dict(
            owner, dict(stand_ins), name, save_embedding_layers=False
        )
    outer = "" if is_wrapped else "base_model.model."
    names = {keys.get(id(tensor)): outer + key for key, tensor in saved.items()}
    if None in names or len(names) != len(saved):
        return {"obstacle": "PEFT changes its tensors as it saves them"}
    if local := names.keys() & set(layout.local_keys):
        return {"obstacle": f"'{min(map(str, local))}' stays with the trainers"}
    return {"adapter": names, "texts": {"adapter_config.json": _config_text(config, base_name)}}


def _config_text(config: Any, base_name: str) -> str:
    config = copy.deepcopy(config)
    config.base_model_name_or_path, config.inference_mode = str(base_name), True
    with tempfile.TemporaryDirectory(prefix="paramd-adapter-") as folder:
        config.save_pretrained(folder)
        return Path(folder, "adapter_config.json").read_text(encoding="utf-8")

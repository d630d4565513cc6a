"""What attach and exports need to know about the models of Transformers and PEFT."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from paramd._native import Error
from paramd._upstream import check, find

# What PEFT inserts into the name of a weight that it wraps.
_WRAPPING = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def is_pretrained_model(model: nn.Module) -> bool:
    return isinstance(model, find("transformers.modeling_utils:PreTrainedModel") or ())


def is_tuner(module: nn.Module) -> bool:
    """Whether it is a LoraModel or the like, which holds the base model and can merge into it."""
    return isinstance(module, find("peft.tuners.tuners_utils:BaseTuner") or ())


def is_adapted(module: nn.Module) -> bool:
    """Whether PEFT has put it in the place of one of the base model's modules."""
    kinds = ("peft.tuners.tuners_utils:BaseTunerLayer", "peft.utils.other:AuxiliaryTrainingWrapper")
    return any(isinstance(module, find(kind) or ()) for kind in kinds)


def check_libraries(model: nn.Module) -> None:
    """Checks Transformers and PEFT, but only if the model is built with them."""
    if any(map(is_pretrained_model, model.modules())):
        check("Transformers models")
    if any(type(module).__module__.startswith("peft.") for module in model.modules()):
        check("PEFT models")


def kept_in_float32(model: nn.Module, dtype: torch.dtype | None) -> set[int]:
    """The ids of the parameters that from_pretrained would not cast, lest they overflow."""
    kept: set[int] = set()
    owners: Iterable[Any] = filter(is_pretrained_model, model.modules()) if dtype else ()
    for owner in owners:
        patterns = [glob.replace("*", ".*") for glob in owner._get_dtype_plan(dtype)]
        kept.update(
            id(parameter)
            for name, parameter in owner.named_parameters()
            if parameter.dtype is torch.float32 and any(re.search(x, name) for x in patterns)
        )
    return kept


def export_files(model: Any, dtype: torch.dtype | None) -> dict[str, str]:
    # PEFT renames the weights. Given a config, from_pretrained would fill in random ones.
    if not is_pretrained_model(model) or hasattr(model, "peft_config"):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = dtype or model.dtype
    files = {"config.json": config.to_json_string()}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files


def unexported_names(model: Any, aliases: Iterable[list[str]]) -> set[str]:
    """The names that save_pretrained leaves out, mostly because loading ties them again.

    `aliases` has a list of names for each weight.
    """
    if not is_pretrained_model(model):
        return set()
    patterns = [
        f"{prefix}.{key}" if prefix else key
        for prefix, module in model.named_modules()
        if is_pretrained_model(module)
        for key in module._tied_weights_keys or ()
    ]
    dropped = set(model._keys_to_ignore_on_save or ())
    for names in aliases:
        tied = [name for name in names if any(re.search(key, name) for key in patterns)]
        dropped.update(sorted(tied)[: len(names) - 1])
    return dropped


def vocabulary_modules(model: nn.Module) -> list[nn.Module] | None:
    """The modules that resize_token_embeddings changes, or None without a Transformers model."""
    owners: list[Any] = [module for module in model.modules() if is_pretrained_model(module)]
    found = []
    for owner in owners:
        for get in (owner.get_input_embeddings, owner.get_output_embeddings):
            with contextlib.suppress(NotImplementedError, AttributeError):
                found.append(get())
    return [each for each in found if isinstance(each, nn.Module)] if owners else None


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A Transformers model, bare or within wrappers. Methods take the outermost module's names."""

    model: Any
    prefix: str

    @classmethod
    def inside(cls, outermost: nn.Module) -> Pretrained | None:
        """Returns None unless there is exactly one Transformers model, apart from nested ones."""
        found: list[Pretrained] = []
        for path, module in outermost.named_modules():
            if is_pretrained_model(module) and not (found and path.startswith(found[0].prefix)):
                found.append(cls(module, f"{path}." if path else ""))
        return found[0] if len(found) == 1 else None

    def inner_names(self, names: Iterable[str]) -> dict[str, str]:
        """Maps each name to what it was before wrapping, and leaves out the wrappers' tensors."""
        return {name: self._inner(name) for name in names if name.startswith(self.prefix)}

    def may_be_new(self, name: str) -> bool:
        """Whether fine-tuning commonly adds this tensor, in a head, a pooler or a PEFT adapter."""
        if not name.startswith(self.prefix) or self._is_adapter(name):
            return True
        model, inner = self.model, self._inner(name)
        is_head = model.base_model is not model and inner.split(".")[0] != model.base_model_prefix
        patterns = [r"(^|\.)pooler\.", *(model._keys_to_ignore_on_load_missing or ())]
        if any(re.search(pattern, inner) for pattern in patterns):
            return True
        # Some models keep whole stacks of layers beside their base model.
        return is_head and not re.search(r"\.(layers?|blocks?)\.\d", inner)

    def should_be_tied(self, name: str) -> bool:
        return self._inner(name) in self.model.get_expanded_tied_weights_keys(all_submodels=True)

    def check_adapters_suit_other_weights(self, not_loaded: Iterable[str]) -> None:
        """Refuses adapters that were initialised from the weights which are being replaced."""
        parts = {part for name in not_loaded if self._is_adapter(name) for part in name.split(".")}
        for adapter, config in getattr(self.model, "peft_config", {}).items():
            method = getattr(config, "init_lora_weights", True)
            is_derived = method not in (True, False, "gaussian", "orthogonal")
            if adapter in parts and (is_derived or getattr(config, "use_dora", False)):
                raise Error(
                    f"adapter '{adapter}' was initialised from weights that weights= would replace "
                    f"({method if is_derived else 'DoRA'}); add it to a model from from_pretrained"
                )

    def _inner(self, name: str) -> str:
        return _WRAPPING.sub("", name.removeprefix(self.prefix))

    def _is_adapter(self, name: str) -> bool:
        """PEFT keeps an adapter's tensors in dictionaries, under the adapter's name."""
        return any(part in getattr(self.model, "peft_config", ()) for part in name.split("."))

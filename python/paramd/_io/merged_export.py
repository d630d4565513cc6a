"""Exports a base model with its active adapters merged in, holding one layer at a time.

PEFT does the arithmetic, on a private copy of each adapted layer.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paramd import _native
from paramd._model import huggingface
from paramd._model.holding import while_held
from paramd._model.huggingface import is_adapted, is_tuner
from paramd._model.layout import TRAINABLE_DTYPES, Layout, dtype_name
from paramd._model.twins import twin_of
from paramd._model.weights import weight_of
from paramd._native import Error


def export_merged(
    layout: Layout,
    native: _native.Job,
    folder: Path,
    dtype: torch.dtype | None,
    tokenizer: dict[str, bytes] | None,
    needs_tokenizer: bool,
) -> list[str]:
    """Returns what the user must be told."""
    base = _base_model(layout)
    if (folder / "adapter_config.json").exists():
        raise Error(
            f"{folder} holds an adapter, which from_pretrained would apply to the merged weights a "
            "second time; export to another folder"
        )

    def write() -> list[str]:
        merged = _Merged(base, layout, native, dtype)
        plain, plan = merged.plain, merged.plan
        aliases = merged.aliases()
        if parted := next((names for names in aliases if not merged.are_equal(names)), None):
            _untie(plain, parted)
            aliases = []
        left_out = huggingface.unexported_names(plain, aliases)
        tensors = [
            (key, dtype_name(like.dtype), like.shape, merged.is_parameter(key))
            for key, like in plan.items()
            if key not in left_out
        ]
        texts = huggingface.export_files(plain, dtype)
        return _native.write_model_folder(
            folder,
            texts,
            tensors,
            merged.read,
            job=native,
            tokenizer=tokenizer,
            needs_tokenizer=needs_tokenizer,
        )

    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        return while_held(native, write)


class _Merged:
    """The merged model's state dict. The job must be held while this is made and read."""

    def __init__(
        self, base: nn.Module, layout: Layout, native: _native.Job, dtype: torch.dtype | None
    ) -> None:
        committed = native.read_state().buffers
        self._committed_buffers = {
            id(module.get_buffer(attribute)): committed[key]
            for key, (module, attribute) in layout.buffers().items()
            if key in committed
        }
        self._layers = dict(_adapted_layers(base))
        self._latest: tuple[str, dict[str, Tensor]] | None = None  # One merged layer, by its path.

        # Without its adapters, the model has the keys and the shapes of the merged one.
        self.plain = _unloaded(twin_of(base, lambda tensor: tensor), merge=False)
        vars(self.plain).pop("peft_config", None)
        self._unmerged = self.plain.state_dict(keep_vars=True)
        self._keys = {
            path: list(self.plain.get_submodule(path).state_dict(prefix=f"{path}.", keep_vars=True))
            for path in self._layers
        }
        self._paths = {key: path for path, keys in self._keys.items() for key in keys}
        if renamed := self._paths.keys() - self._unmerged.keys():
            raise _unmergeable(f"the model saves '{min(renamed)}' under another name")
        self.plan: dict[str, Tensor] = {}  # Each key's shape and dtype, as a meta tensor.
        for key, tensor in self._unmerged.items():
            is_cast = self.is_parameter(key) and tensor.dtype in TRAINABLE_DTYPES
            like = self._committed_buffers.get(id(tensor), tensor)
            target = dtype if dtype and is_cast else like.dtype
            self.plan[key] = torch.empty(like.shape, dtype=target, device="meta")

    def is_parameter(self, key: str) -> bool:
        return isinstance(self._unmerged[key], nn.Parameter)

    def aliases(self) -> list[list[str]]:
        """The keys of each weight that the base model ties."""
        keys = defaultdict(list)
        for key, tensor in self._unmerged.items():
            keys[id(tensor)].append(key)
        return [names for names in keys.values() if len(names) > 1]

    def are_equal(self, aliases: list[str]) -> bool:
        if self._paths.keys().isdisjoint(aliases):
            return True
        first = self.read(aliases[0])
        return all(torch.equal(first, self.read(key)) for key in aliases[1:])

    def read(self, key: str) -> Tensor:
        if (path := self._paths.get(key)) is None:
            exact = self._copy(self._unmerged[key])
        else:
            if self._latest is None or self._latest[0] != path:
                self._latest = None
                self._latest = (path, self._merge(path))
            exact = self._latest[1][key]
        values = exact.detach().to(self.plan[key].dtype)
        if values.dtype is torch.float16 and (values.isinf() & exact.isfinite()).any():
            raise Error(f"'{key}' has values that overflow float16; export as bfloat16 or float32")
        return values.contiguous()

    def _merge(self, path: str) -> dict[str, Tensor]:
        layer = _unloaded(twin_of(self._layers[path], self._copy), merge=True)
        merged: dict[str, Tensor] = layer.state_dict(prefix=f"{path}.")
        planned = {key: self.plan[key].shape for key in self._keys[path]}
        if {key: values.shape for key, values in merged.items()} != planned:
            raise _unmergeable(f"merging changes the weights' names or shapes in '{path}'")
        return merged

    def _copy(self, tensor: Tensor) -> Tensor:
        """Copies to the CPU, in float32 and from the masters, so that a merge rounds only once."""
        if (weight := weight_of(tensor)) is None:
            values = self._committed_buffers.get(id(tensor), tensor).to("cpu", copy=True)
        else:
            values = weight.weights.read_whole({weight.index: "master"})[weight.index]
        if values.dtype in TRAINABLE_DTYPES:
            values = values.float()
        return nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values


def _base_model(layout: Layout) -> nn.Module:
    model = layout.model
    tuner: Any = next(filter(is_tuner, model.modules()), None)
    base: nn.Module = model if tuner is None else tuner.model
    if not any(map(is_adapted, base.modules())):
        raise Error("merge=True needs a model with PEFT adapters that can be merged, such as LoRA")
    inside = set(map(id, base.parameters()))
    for entry in layout.entries:
        if id(entry.parameter) not in inside:
            raise _unmergeable(f"'{entry.name}' is not part of the adapted model")
    for name, module in base.named_modules():
        if is_adapted(module) and module.disable_adapters:
            raise Error(f"the adapters of '{name}' are disabled; enable them, or leave out merge")
    return base


def _adapted_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields the outermost adapted layers by path. A layer that is in two places comes twice."""
    for name, child in module._modules.items():
        if child is not None and is_adapted(child):
            yield prefix + name, child
        elif child is not None:
            yield from _adapted_layers(child, f"{prefix}{name}.")


def _unloaded(module: Any, merge: bool) -> nn.Module:
    """Takes the adapters out of a copy made by `twin_of`, and returns the plain module."""
    while is_adapted(module):
        if not merge and "modules_to_save" in module._modules:
            module = module.original_module  # The original shows which weights the base ties.
        elif hasattr(type(module), "unload_and_optionally_merge_module"):
            module = module.unload_and_optionally_merge_module(
                merge=merge, safe_merge=False, adapter_names=None
            )
        else:
            if merge:
                module.merge()
            module = module.get_base_layer()
    for name, child in module._modules.items():
        if child is not None:
            module._modules[name] = _unloaded(child, merge)
    return module  # type: ignore[no-any-return]


def _untie(plain: Any, names: list[str]) -> None:
    """Adapters have made tied weights differ, so loading must not tie them again."""
    if not huggingface.is_pretrained_model(plain):
        return
    # An encoder-decoder cannot be untied: tie_word_embeddings also scales its outputs, or it ties
    # its two stacks whatever that setting says.
    config = plain.config = copy.deepcopy(plain.config)
    configs = (config, config.get_text_config())
    tied = [each for each in configs if getattr(each, "tie_word_embeddings", False)]
    if not tied or getattr(config, "is_encoder_decoder", False):
        raise Error(
            f"the adapters make '{names[0]}' and '{names[-1]}' differ, but {type(plain).__name__} "
            "would tie them on loading; save the adapter with model.save_pretrained()"
        )
    for each in tied:
        each.tie_word_embeddings = False


def _unmergeable(reason: str) -> Error:
    return Error(f"cannot merge while exporting: {reason}; use merge_and_unload() and save that")

"""Says which of a job's tensors make each weight of the plain Transformers model.

Only a process that has the model knows this, since a job keeps no settings of PEFT's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from paramd._model.huggingface import Pretrained, is_adapted
from paramd._model.layout import Layout
from paramd._native import Error
from paramd._upstream import find


class LowRank(NamedTuple):
    """A LoRA adapter, which adds `scale * b @ a` or its transpose. Both are names in the job."""

    a: str
    b: str
    scale: float
    is_transposed: bool


class Source(NamedTuple):
    name: str  # Of a tensor or a buffer in the job.
    adapters: tuple[LowRank, ...] = ()

    @classmethod
    def from_json(cls, name: str, adapters: list[list[Any]]) -> Source:
        return cls(name, tuple(LowRank(*each) for each in adapters))


def sources_of(layout: Layout) -> dict[str, Source] | None:
    """Returns None unless the job has exactly one Transformers model."""
    if (inside := Pretrained.inside(layout.model)) is None:
        return None
    if any(x.is_prompt_learning for x in getattr(layout.model, "peft_config", {}).values()):
        raise Error("vLLM cannot pull this job, since a learned prompt is no weight of the model")
    names = {id(entry.parameter): entry.name for entry in layout.entries}
    names |= {id(module._buffers[key]): name for name, (module, key) in layout.buffers().items()}

    def name_of(tensor: Tensor, key: str) -> str:
        if id(tensor) not in names:
            raise Error(
                f"vLLM cannot pull '{key}', which is not on the shards; a quantized weight, for "
                "one, stays in the trainer"
            )
        return names[id(tensor)]

    return dict(_walk(inside.model, "", name_of))


def _walk(
    module: Any, prefix: str, name_of: Callable[[Tensor, str], str]
) -> Iterator[tuple[str, Source]]:
    adapters: tuple[LowRank, ...] = ()
    if is_adapted(module):
        module, adapters = _unwrap(module, prefix.removesuffix("."), name_of)
    for key, tensor in (module._parameters | module._buffers).items():
        if tensor is not None and key not in module._non_persistent_buffers_set:
            name = name_of(tensor, prefix + key)
            yield prefix + key, Source(name, adapters if key == "weight" else ())
    for key, child in module._modules.items():
        if child is not None:
            yield from _walk(child, f"{prefix}{key}.", name_of)


def _unwrap(
    layer: Any, path: str, name_of: Callable[[Tensor, str], str]
) -> tuple[nn.Module, tuple[LowRank, ...]]:
    """Returns the module that a layer of PEFT's computes with, and what it adds to the weight."""
    active = [] if layer.disable_adapters else layer.active_adapters
    if type(layer) is find("peft.utils.other:ModulesToSaveWrapper"):
        copies = (layer.modules_to_save[x] for x in active if x in layer.modules_to_save)
        return next(copies, layer.original_module), ()
    is_embedding = type(layer) is find("peft.tuners.lora.layer:Embedding")
    if not is_embedding and type(layer) is not find("peft.tuners.lora.layer:Linear"):
        raise _unmergeable(path, f"is a {type(layer).__module__}.{type(layer).__name__}")
    if layer.merged:
        raise Error(f"'{path}' has its adapter merged in; call unmerge_adapter() first")
    adapters = []
    for adapter in (each for each in active if each in layer.scaling):
        if adapter in layer.lora_variant or layer.lora_bias[adapter]:
            raise _unmergeable(path, "has a bias or a variant of LoRA, such as DoRA")
        if is_embedding:
            a, b = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
        else:
            a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        scale, is_transposed = float(layer.scaling[adapter]), is_embedding or layer.fan_in_fan_out
        adapters.append(LowRank(name_of(a, path), name_of(b, path), scale, is_transposed))
    return layer.get_base_layer(), tuple(adapters)


def _unmergeable(path: str, reason: str) -> Error:
    return Error(
        f"vLLM's workers merge only plain LoRA on linear layers and embeddings, but '{path}' "
        f"{reason}; use TRL with vLLM's nccl backend, or serve job.export(folder, merge=True)"
    )

"""Tiny Transformers models with each kind of PEFT adapter."""

import copy
from typing import NamedTuple

import peft
import torch

from language_models import gpt2, llama, mixtral, t5


class Kind(NamedTuple):
    base: object  # Builds it.
    options: dict
    config: type = peft.LoraConfig


def untied_llama():
    return llama(tied=False)


def biased_llama():
    return llama(attention_bias=True)


def resized_llama():
    model = llama()
    model.resize_token_embeddings(104, mean_resizing=False)
    return model


ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
ENDS = ["embed_tokens", "lm_head"]
KINDS = {
    "linear": Kind(llama, {"target_modules": "all-linear"}),
    "biases": Kind(biased_llama, ATTENTION | {"bias": "lora_only", "lora_bias": True}),
    "Conv1D": Kind(gpt2, {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
    "embedding": Kind(untied_llama, {"target_modules": ENDS}),
    "tied head": Kind(llama, {"target_modules": ["q_proj", "lm_head"]}),
    "DoRA": Kind(untied_llama, {"target_modules": ["v_proj", "embed_tokens"], "use_dora": True}),
    "experts": Kind(
        mixtral, ATTENTION | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    ),
    "one expert weight": Kind(mixtral, ATTENTION | {"target_parameters": ["experts.gate_up_proj"]}),
    "tokens": Kind(llama, ATTENTION | {"trainable_token_indices": list(range(3, 60))}),
    "saved modules": Kind(untied_llama, ATTENTION | {"modules_to_save": [*ENDS, "model.norm"]}),
    "resized": Kind(resized_llama, ATTENTION | {"modules_to_save": ENDS}),
    "resized and tied": Kind(
        resized_llama,
        ATTENTION | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "encoder-decoder": Kind(t5, {"target_modules": ["q", "v"]}),
    "IA3": Kind(llama, {"init_ia3_weights": False}, peft.IA3Config),
}
# Merging in place changes both of two tied weights, so PEFT's own result has other logits.
MERGED_INEXACTLY = {"tied head"}


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 1, "init_lora_weights": False} | options)


def adapted(kind):
    """A base model, and a copy of it with the adapters."""
    build, options, config = KINDS[kind]
    base = build()
    config = lora(**options) if config is peft.LoraConfig else config(**options)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    with torch.no_grad():  # PEFT draws an embedding's from N(0, 1), which would drown the rest.
        for name, parameter in model.named_parameters():
            if "lora_embedding" in name:
                parameter.normal_(std=0.1)
    return base, model

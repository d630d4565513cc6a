"""Tiny Transformers models on $PARAMD_TEST_DEVICE, and how to compare fused with unfused."""

import copy
from collections import Counter

import pytest
import torch
import transformers as hf

import paramd
from float64 import DEVICE

SIZES = {
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "mlp_bias": True},
    "mistral": {"sliding_window": 4},
    "mixtral": {"num_local_experts": 4, "output_router_logits": True},
    "qwen2": {},
    "qwen3": {},
    "gemma": {},
    "gemma2": {"final_logit_softcapping": 2.0},
    "gemma3_text": {"final_logit_softcapping": 3.0},
    "phi3": {"partial_rotary_factor": 0.5},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
}
each_family = pytest.mark.parametrize("family", FAMILIES)


def tiny(family="llama", **options):
    config = hf.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | options)
    return with_random_norms(hf.AutoModelForCausalLM.from_config(config))


def with_random_norms(model):
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model.to(DEVICE).train()


def inputs(step=0):
    tokens = torch.randint(3, 99, (3, 11), generator=torch.Generator().manual_seed(step))
    labels, mask = tokens.clone(), torch.ones_like(tokens)
    labels[0, :4] = labels[1, 8:] = -100
    mask[1, 8:] = 0
    given = {"input_ids": tokens, "labels": labels, "attention_mask": mask}
    return {name: tensor.to(DEVICE) for name, tensor in given.items()}


def fused_copy(model, **options):
    fused = copy.deepcopy(model)
    paramd.fuse(fused, **options)
    return fused


def loss_and_gradients(model, loss_of=lambda output: output.loss, **options):
    model.zero_grad()
    torch.manual_seed(1)
    loss = loss_of(model(**inputs() | options))
    loss.backward()
    return {"loss": loss} | {name: each.grad for name, each in model.named_parameters()}


def assert_same(fused, plain, *args, **options):
    found, expected = (loss_and_gradients(each, *args, **options) for each in (fused, plain))
    # An element is a sum whose terms may cancel, so its rounding follows the largest elements'.
    gradients = [each for name, each in expected.items() if name != "loss" and each is not None]
    largest = max(each.abs().max().item() for each in gradients)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-6 * max(1, largest))


def fused_ops(loss):
    """How often each op is in the graph."""
    seen, stack = set(), [loss.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [each for each, _ in node.next_functions]
    names = (type(node).__name__ for node in seen)
    return Counter(name[1:].removesuffix("Backward") for name in names if name.startswith("_"))

"""Shrinks the default config of any architecture, and keeps each of its kinds of layer."""

import copy
import re

VOCABULARY = 128
HIDDEN = 32
HEADS = 4
HEAD = HIDDEN // HEADS
LAYERS = 2

# The first pattern that matches the whole name of a size gives its upper limit.
_LIMITS = {
    r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers": LAYERS,
    r"num_blocks|num_layers_per_stack": LAYERS,
    r".*vocab.*": VOCABULARY,
    r"hidden_size(_global)?|d_model|n_embd|emb_dim|embedding_(dim|size)": HIDDEN,
    r"attention_hidden_size|lru_width|word_embed_proj_dim|.*_embed_dim|.*_embedding_size": HIDDEN,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_inner|dff|dim_ff|mlp_dim": 48,
    r"feed_forward_size|prompt_mid_dim|.*_(conv|out)_channels?|output_channels": 48,
    r"mamba_(n|num)_heads": 2 * HEADS,
    r".*(key_value|kv|key)_heads": HEADS // 2,
    r".*heads|n_head": HEADS,
    r"qk_head_dim": 2 * HEAD,
    r".*head_(dim|size)|.*d_head|dim_head|kv_channels|rotary_dim": HEAD,
    r".*rank|.*state_size|.*d_state|hidden_size_per_layer_input|router_hidden_size": 16,
    r"num_experts_per_tok(en)?|moe_k|moe_topk": 2,
    r".*(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"n_groups?|topk_group|num_expert_group|first_k_dense_replace": 1,
    r"(mamba_)?chunk_size|sliding_window(_size)?|index_topk": 8,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len": 128,
}
# Without these settings, there is no valid default config to begin with.
_REQUIRED = {
    "gemma4_assistant": {
        "text_config": {
            "model_type": "gemma4_text",
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
        }
    },
}


def tiny_config(config_class, overrides):
    required = copy.deepcopy(_REQUIRED.get(config_class.model_type, {}))
    return config_class(**_merge(_shrink(config_class(**required).to_dict()), overrides))


def _shrink(settings):
    small = {name: _shrink_value(name, value) for name, value in settings.items()}
    small |= _fewer_layers(small, settings.get("num_hidden_layers"))
    # Heads stay ungrouped if they were, which latent attention needs.
    heads = settings.get("num_attention_heads")
    if heads and settings.get("num_key_value_heads", 0) in (None, heads):
        small["num_key_value_heads"] = small["num_attention_heads"]
    if settings.get("head_dim", HEAD) is None:
        small["head_dim"] = HEAD
    return small


def _shrink_value(name, value):
    if name == "per_layer_config" and value:
        return {int(index): _shrink(layer) for index, layer in value.items()}
    if name.endswith("config") and isinstance(value, dict):
        return _shrink(value)
    if isinstance(value, list):
        return [_shrink_value(name, item) for item in value]
    if type(value) is not int:
        return value
    if name.endswith(("token_id", "token_index")):
        return value if value < VOCABULARY else VOCABULARY - 1 - value % 16
    limits = (limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name))
    return min(value, next(limits, value))


def _fewer_layers(settings, depth):
    """Cuts the lists that have an entry for each layer down to the first layer of each kind."""
    lists = {
        name: value
        for name, value in settings.items()
        if isinstance(value, list | tuple) and len(value) == depth
    }
    if not lists:
        return {}
    layers = list(zip(*lists.values(), strict=True))
    kept = sorted({layers.index(layer) for layer in layers})
    if len(kept) == 1:
        kept *= LAYERS
    cut = {name: [value[index] for index in kept] for name, value in lists.items()}
    if special := settings.get("per_layer_config"):
        cut["per_layer_config"] = {
            new: special[old] for new, old in enumerate(kept) if old in special
        }
    return cut | {"num_hidden_layers": len(kept)}


def _merge(settings, overrides):
    merged = settings | copy.deepcopy(overrides)
    for name, value in overrides.items():
        if isinstance(value, dict) and isinstance(settings.get(name), dict):
            merged[name] = _merge(settings[name], value)
    return merged

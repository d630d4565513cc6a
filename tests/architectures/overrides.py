"""What some architectures need beyond the general rules: in their configs, and in their batches."""

import torch
import transformers as hf

from .tiny import HEAD, HEADS, HIDDEN, LAYERS, VOCABULARY

BATCH = 2
LENGTH = 16


class _NoTowerConfig(hf.Gemma3nVisionConfig):
    model_type = "no_tower"


class _NoTower(hf.PreTrainedModel):
    """Stands for Gemma 3n's vision tower, which needs timm, and which text never reaches."""

    config_class = _NoTowerConfig


hf.AutoModel.register(_NoTowerConfig, _NoTower)

_ASSISTANT = {"backbone_hidden_size": HIDDEN, "text_config": {"num_kv_shared_layers": LAYERS}}
_DOTS3 = {"per_layer_config": {2: {"head_dim": 2 * HEAD}}}
# The last two layers use the keys and values of the first two.
_GEMMA3N = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0],
    "intermediate_size": 48,
    "num_kv_shared_layers": 2,
}
_QWEN4_EXP = {
    "indexer_n_heads": HEADS,
    "indexer_kv_heads": 1,
    "indexer_head_dim": HEAD,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
# The hybrid layers share their attention, so there must be two.
_ZAMBA = {
    "num_hidden_layers": 3,
    "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    "attention_hidden_size": 2 * HIDDEN,
    "attention_head_dim": 2 * HEAD,
}

# These supply what a default config lacks, make its sizes agree, or keep a kind of layer in use.
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    # The default of 1 makes gradients so large that Adam magnifies their rounding.
    "cpmant": {"init_std": 0.02},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"moe_top_k": 2}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {"compress_rates": {"heavily_compressed_attention": 8}},
    "dory": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note": _DOTS3,
    "dots3_note_text": _DOTS3,
    "falcon_h1": {"mamba_d_ssm": 2 * HIDDEN},
    "flint": {"mlp_only_layers": [0]},
    "gemma3n": {
        "text_config": _GEMMA3N,
        "vision_config": _NoTowerConfig(
            hidden_size=HIDDEN, vocab_size=8, vocab_offset=VOCABULARY - 16
        ),
        "audio_config": {
            "conf_num_hidden_layers": 1,
            "vocab_size": 8,
            "vocab_offset": VOCABULARY - 8,
        },
    },
    "gemma3n_text": _GEMMA3N,
    "gemma4_assistant": _ASSISTANT,
    "gemma4_unified_assistant": _ASSISTANT,
    "git": {"vision_config": {"image_size": 32}},
    "gpt_neo": {
        "attention_types": [[["global", "local"], 1]],
        "attention_layers": ["global", "local"],
    },
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2},
    "inkling2_loop_text": {
        "num_hidden_layers": 4,
        "layer_types": ["hybrid_sliding", "hybrid"] * 2,
        "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
        "index_layers": [1],
        "kv_source_layers": [0, 1, 1],
        "index_num_heads": 2,
        "head_dim": 16,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 2 * HEADS},
    "mllama": {"cross_attention_layers": [1]},
    "qwen4_exp": _QWEN4_EXP,
    "qwen4_exp_text": _QWEN4_EXP,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {
        "is_decoder": True,
        "local_attn_chunk_length": 4,
        "lsh_attn_chunk_length": 4,
        "axial_pos_shape": [4, LENGTH // 4],
        "axial_pos_embds_dim": [HEAD, HIDDEN - HEAD],
    },
    "rwkv": {"rescale_every": 1},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"hybrid_layer_ids": [1, 2], "mamba_headdim": 2 * HEAD},
}


def batch(architecture, config):
    """Draws the arguments of one forward pass."""
    # Special tokens are at both ends of the vocabulary.
    ids = torch.randint(4, VOCABULARY - 16, (BATCH, LENGTH))
    text = {"input_ids": ids, "labels": ids}
    match architecture:
        case "blt" | "hrm_text" | "xlstm":  # Their caches do not fit these configs.
            return text | {"use_cache": False}
        case "gemma4_assistant" | "gemma4_unified_assistant":
            shape = (2, BATCH, HEADS // 2, LENGTH, HEAD)
            kinds = config.text_config.layer_types
            return {
                "inputs_embeds": torch.randn(BATCH, LENGTH, 2 * HIDDEN),
                "shared_kv_states": {kind: tuple(torch.randn(shape)) for kind in kinds},
            }
        case "git":
            return text | {"pixel_values": torch.randn(BATCH, 3, 32, 32)}
        case "mllama":
            return text | {"cross_attention_states": torch.randn(BATCH, 4, HIDDEN)}
        case "musicgen" | "musicgen_melody":
            return text | {
                "input_ids": ids.repeat_interleave(config.num_codebooks, 0),
                "labels": ids[..., None].repeat(1, 1, config.num_codebooks),
            }
    return text

"""Settings for small seeded models of the newer families. Their sizes are awkward, and their
windows and trained contexts are shorter than the test's tokens."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from seeded import LLAMA

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
PHI3 = LLAMA | {"model_type": "phi3", "pad_token_id": 0}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.3, 1.7, 2.0, 2.2],
    "long_factor": [1.0, 2.5, 4.0, 9.0, 17.0, 30.0],
}
PHI3_LONG = PHI3 | {
    "max_position_embeddings": 400,
    "original_max_position_embeddings": 50,
    "rope_parameters": LONGROPE,
}
QWEN3_MOE = LLAMA | {
    "model_type": "qwen3_moe",
    "head_dim": 24,
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "norm_topk_prob": True,
}
GPT_OSS = LLAMA | {
    "model_type": "gpt_oss",
    "head_dim": 12,
    "intermediate_size": 96,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "sliding_window": 11,
}
GEMMA3 = LLAMA | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 7,
    "head_dim": 20,
    "query_pre_attn_scalar": 20,
    "sliding_window": 13,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 3000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
    },
}
GEMMA4 = LLAMA | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "head_dim": 12,
    "global_head_dim": 40,
    "sliding_window": 13,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": 300,
    "hidden_size_per_layer_input": 10,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
QWEN3_5 = LLAMA | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 5,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [1, 1, 1]},
}
ROUTED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
GROUPED = ROUTED | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7}
LFM2 = LLAMA | {
    "model_type": "lfm2",
    "num_hidden_layers": 4,
    "layer_types": ["conv", "full_attention", "conv", "conv"],
    "block_multiple_of": 8,
}
NEMOTRON_H = LLAMA | {
    "model_type": "nemotron_h",
    "num_hidden_layers": 6,
    "layers_block_type": ["mamba", "mlp", "attention", "mlp", "mamba", "mlp"],
    "head_dim": 24,
    "mamba_num_heads": 6,
    "mamba_head_dim": 10,
    "n_groups": 2,
    "ssm_state_size": 14,
    "chunk_size": 16,
}
GRANITE_HYBRID = LLAMA | {
    "model_type": "granitemoehybrid",
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "mamba_n_heads": 16,
    "mamba_d_head": 8,
    "mamba_d_state": 22,
    "mamba_chunk_size": 16,
    "num_local_experts": 5,
    "intermediate_size": 24,
    "shared_intermediate_size": 40,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
DEEPSEEK = (LLAMA | GROUPED) | {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "q_lora_rank": 40,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "num_nextn_predict_layers": 0,
    "max_position_embeddings": 128,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
MINISTRAL3 = LLAMA | {
    "model_type": "ministral3",
    "head_dim": 20,
    "max_position_embeddings": 128,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
}
GEMMA4_UNIFIED = {k: v for k, v in GEMMA4.items() if "per_layer" not in k} | {
    "model_type": "gemma4_unified_text",
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 0,
}
MUSE_GLIMMER = LLAMA | {
    "model_type": "muse_glimmer_text",
    "num_hidden_layers": 4,
    "head_dim": 20,
    "sliding_window": 13,
    "final_logit_softcapping": 3.0,
}
#: With many heads, the indexer's scores are seldom equal, and so its choice is seldom open.
QWEN4 = QWEN3_5 | {
    "model_type": "qwen4_text",
    "full_attention_interval": 2,
    "rope_parameters": QWEN3_5["rope_parameters"] | {"partial_rotary_factor": 0.25},
    "hc_count": 3,
    "hc_lowrank": 10,
    "indexer_n_heads": 12,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 10,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
}
QWEN4_MOE = QWEN4 | {
    "model_type": "qwen4_exp_text",
    "output_gate_type": "sigmoid",
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 50,
    "ple_layer_ids": [3],
    "ple_embed_dim": 36,
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 4,
    "eos_token_id": 4,
}

#: Those that anybit writes as GGUF.
FAMILIES = {
    "llama-yarn": LLAMA | {"max_position_embeddings": 128, "rope_parameters": YARN},
    "smollm3": LLAMA | {"model_type": "smollm3", "num_hidden_layers": 5, "pad_token_id": 0},
    "phi3": PHI3 | {"sliding_window": 17},
    "phi3-partial": PHI3_LONG | {"original_max_position_embeddings": 100},
    "qwen3-moe": QWEN3_MOE,
    "qwen3.5": QWEN3_5,
    "qwen3.5-moe": QWEN3_5
    | {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 4,
        "linear_num_value_heads": 4,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "shared_expert_intermediate_size": 50,
    },
    "gpt-oss": GPT_OSS,
    "gemma3": GEMMA3,
    "gemma4": GEMMA4,
    "gemma4-moe": GEMMA4
    | {
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
    },
}
#: Those that it only reads.
OTHER_FAMILIES = {
    "mixtral": LLAMA | {"model_type": "mixtral", "num_local_experts": 5},
    "ministral3": MINISTRAL3,
    "qwen3-next": FAMILIES["qwen3.5-moe"]
    | {
        "model_type": "qwen3_next",
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    },
    "qwen4": QWEN4,
    "qwen4-exp": QWEN4_MOE,
    "gemma2": LLAMA
    | {
        "model_type": "gemma2",
        "head_dim": 20,
        "query_pre_attn_scalar": 20,
        "sliding_window": 13,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma4-unified": GEMMA4_UNIFIED,
    "lfm2": LFM2,
    "lfm2-moe": LFM2
    | {"model_type": "lfm2_moe", "num_dense_layers": 1, "num_experts": 7}
    | {"num_experts_per_tok": 3, "moe_intermediate_size": 40},
    "lfm3": LLAMA
    | {"model_type": "lfm3", "num_hidden_layers": 6, "head_dim": 20, "sliding_window": 13}
    | {"pad_token_id": 0},
    "nemotron-h": NEMOTRON_H,
    "nemotron-h-moe": (NEMOTRON_H | ROUTED)
    | {
        "layers_block_type": ["mamba", "moe", "attention", "moe", "mamba", "moe"],
        "moe_shared_expert_intermediate_size": 50,
        "routed_scaling_factor": 1.7,
    },
    "granite-hybrid": GRANITE_HYBRID,
    "deepseek-v3": DEEPSEEK,
    "glm4-moe-lite": DEEPSEEK
    | {"model_type": "glm4_moe_lite", "n_group": 1, "topk_group": 1, "rope_parameters": None},
    "glm4-moe": (LLAMA | GROUPED)
    | {
        "model_type": "glm4_moe",
        "head_dim": 24,
        "attention_bias": True,
        "use_qk_norm": True,
        "num_nextn_predict_layers": 0,
    },
}
VARIANTS = {
    "qwen4-moe": QWEN4_MOE
    | {"model_type": "qwen4_moe_text", "ple_layer_ids": [1, 5], "ngram_size": 4}
    | {"indexer_compress_ratio": 1, "norm_topk_prob": False},
    "qwen3-next-partly-dense": OTHER_FAMILIES["qwen3-next"]
    | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "lfm2-biases": LFM2 | {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False},
    "lfm3-plain": OTHER_FAMILIES["lfm3"]
    | {"use_sandwich_norm": False, "use_attention_gate": False, "attention_bias": True},
    "nemotron-h-latent": OTHER_FAMILIES["nemotron-h-moe"]
    | GROUPED
    | {"moe_latent_size": 24, "use_bias": True, "use_conv_bias": False},
    "granite-hybrid-dense": GRANITE_HYBRID
    | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2},
    "deepseek-v3-plain": DEEPSEEK
    | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}
    | {"n_shared_experts": 2, "attention_bias": True},
    "deepseek-v3-real-heads": DEEPSEEK | {"kv_lora_rank": 512, "qk_rope_head_dim": 64},
    "qwen2-yarn": LLAMA
    | {
        "model_type": "qwen2",
        "max_position_embeddings": 128,
        "rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.7, "beta_fast": 4.0},
    },
    "smollm3-sliding": FAMILIES["smollm3"]
    | {"no_rope_layers": [0, 1, 1, 0, 1], "use_sliding_window": True, "sliding_window": 9},
    "qwen3-moe-partly-dense": QWEN3_MOE
    | {
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "norm_topk_prob": False,
    },
    "gpt-oss-tight": GPT_OSS | {"swiglu_limit": 0.8, "swiglu_alpha": 1.1},
    "gemma3-capped": GEMMA3 | {"query_pre_attn_scalar": 7, "final_logit_softcapping": 2.0},
    "gemma4-wide-heads": GEMMA4 | {"global_head_dim": 512},
}


def save_multimodal(folder, text_settings, vocab_size=97, outer=None, **options):
    """With a vision tower."""
    torch.manual_seed(0)
    tower = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "depth": 1,
        "num_heads": 2,
    }
    config = AutoConfig.for_model(
        outer or text_settings["model_type"].removesuffix("_text"),
        text_config=text_settings | {"vocab_size": vocab_size, "eos_token_id": 9},
        vision_config=tower,
    )
    model = AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(folder, **options)
    return model.eval()

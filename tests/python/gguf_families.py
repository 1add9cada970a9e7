"""What llama.cpp's converter does for each family, beyond renaming tensors."""

import math
import re

import numpy as np

NAMES = {
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
}


def _rope_keys(rope):
    keys = {"rope.freq_base": float(rope.get("rope_theta", 1e4))}
    if rope.get("rope_type") in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope.get("rope_type") in ("longrope", "yarn"):
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return keys


def _gemma4(config, tensors):
    layers = range(config["num_hidden_layers"])
    own = [config | config["per_layer_config"].get(str(i), {}) for i in layers]
    full = own[-1]["head_dim"]
    turning = int(full * config["rope_parameters"]["full_attention"]["partial_rotary_factor"] / 2)
    tensors["rope_freqs.weight"] = np.float32([1] * turning + [1e30] * (full // 2 - turning))
    for i in layers:
        for old, new in {
            "layer_scalar": "layer_output_scale.weight",
            "router.scale": "ffn_gate_inp.scale",
            "router.per_expert_scale": "ffn_down_exps.scale",
        }.items():
            if f"model.layers.{i}.{old}" in tensors:
                tensors[f"blk.{i}.{new}"] = tensors.pop(f"model.layers.{i}.{old}")
    sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return (
        dict.fromkeys(sizes, full)
        | {f"{key}_swa": config["head_dim"] for key in sizes}
        | {
            "attention.head_count_kv": [layer["num_key_value_heads"] for layer in own],
            "feed_forward_length": [
                len(tensors[f"model.layers.{i}.mlp.up_proj.weight"]) for i in layers
            ],
            "attention.sliding_window_pattern": ["sliding" in t for t in config["layer_types"]],
            "attention.shared_kv_layers": config["num_kv_shared_layers"],
            "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        }
    )


def _phi3(config, tensors):
    rope = config["rope_parameters"]
    head_size = config["hidden_size"] // config["num_attention_heads"]
    keys = {"rope.dimension_count": int(head_size * rope["partial_rotary_factor"])}
    if "long_factor" in rope:
        for length in ("long", "short"):
            tensors[f"rope_factors_{length}.weight"] = np.float32(rope[f"{length}_factor"])
        trained = rope["original_max_position_embeddings"]
        longer = math.log(config["max_position_embeddings"] / trained)
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + longer / math.log(trained))
    return keys


def _qwen35(config, tensors):
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]

    def in_turns(rows):
        return rows.reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).reshape(rows.shape)

    for key in list(tensors):
        data = tensors.pop(key)
        if "linear_attn.out_proj" in key:
            data = np.ascontiguousarray(in_turns(data.T).T)
        elif "in_proj_qkv" in key or "conv1d" in key:
            data = np.concatenate([data[:-values], in_turns(data[-values:])]).squeeze()
        elif "linear_attn" in key:
            data = data if "norm" in key else in_turns(data)
        elif key.endswith("norm.weight"):
            data = data + 1
        tensors[key.replace("dt_bias", "dt_proj.bias")] = (
            -np.exp(data) if "A_log" in key else data[0] if "shared_expert_gate" in key else data
        )
    # The dense model's files join these, and the mixture's do not.
    for joined, parts in {"attn_qkv_gate": ("qkv", "z"), "ssm_beta_alpha": ("b", "a")}.items():
        for i in range(0 if "num_experts" in config else config["num_hidden_layers"]):
            keys = [f"model.layers.{i}.linear_attn.in_proj_{part}.weight" for part in parts]
            if keys[0] in tensors:
                tensors[f"blk.{i}.{joined}.weight"] = np.concatenate([*map(tensors.pop, keys)])
    share = config["rope_parameters"]["partial_rotary_factor"]
    return {
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": values,
        "rope.dimension_count": int(config["head_dim"] * share),
    }


def _stack_experts(name, tensors):
    """Each projection becomes [experts, outputs, inputs]."""
    for key in sorted(tensors, key=lambda key: (len(key), key)):
        if apart := re.fullmatch(r"(.*experts)\.\d+(\..*)", key):
            stack = apart[1] + apart[2]
            tensors[stack] = np.stack([*tensors.get(stack, ()), tensors.pop(key)])
        elif joined := re.fullmatch(r"(.*experts\.)(gate_up|down)_proj(_bias)?", key):
            data, end = tensors.pop(key), "_proj.bias" if joined[3] else "_proj.weight"
            parts = {joined[2]: data}
            if name == "gpt-oss":
                if joined[2] == "gate_up":
                    parts = {"gate": data[..., ::2], "up": data[..., 1::2]}
                parts = {p: x if joined[3] else x.swapaxes(1, 2) for p, x in parts.items()}
            tensors |= {joined[1] + p + end: np.ascontiguousarray(x) for p, x in parts.items()}
        elif key.endswith("sinks"):
            tensors[f"{key}.weight"] = tensors.pop(key)


def convert(name, config, tensors):
    """Changes the tensors, and gives the family's own keys."""
    rope = config.get("rope_parameters", {})
    keys = _rope_keys(rope.get("full_attention", rope)) if rope else {}
    if "sliding_attention" in rope:
        keys["rope.freq_base_swa"] = rope["sliding_attention"]["rope_theta"]
    for key, spellings in {
        "expert_count": ("num_local_experts", "num_experts"),
        "expert_used_count": ("num_experts_per_tok", "top_k_experts"),
        "expert_feed_forward_length": ("intermediate_size",) * (name == "gpt-oss")
        or ("moe_intermediate_size",),
        "expert_shared_feed_forward_length": ("shared_expert_intermediate_size",),
        "attention.sliding_window": ("sliding_window",),
        "final_logit_softcapping": ("final_logit_softcapping",),
    }.items():
        if value := next(filter(None, map(config.get, spellings)), None):
            keys[key] = value
    _stack_experts(name, tensors)
    if name == "gemma3":
        tensors |= {key: data + 1 for key, data in tensors.items() if key.endswith("norm.weight")}
    own = {"gemma4": _gemma4, "phi3": _phi3, "qwen35": _qwen35, "qwen35moe": _qwen35}.get(name)
    return keys | (own(config, tensors) if own else {})

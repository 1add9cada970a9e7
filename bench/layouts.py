"""The keys and the tensors' shapes of GGUF files with the layers of real models."""

from collections.abc import Callable

Keys = dict[str, float | list[int]]
Tensors = dict[str, tuple[int, ...]]
Layout = tuple[Keys, Tensors]


def _whole(keys: Keys, layers: list[Tensors], tokens: int, width: int, *, tied: bool) -> Layout:
    tensors = {
        f"blk.{i}.{name}": shape for i, one in enumerate(layers) for name, shape in one.items()
    }
    tables = ["token_embd.weight"] + ["output.weight"] * (not tied)
    tensors |= dict.fromkeys(tables, (tokens, width)) | {"output_norm.weight": (width,)}
    return keys | {"block_count": len(layers), "embedding_length": width}, tensors


def _norms(size: int, *names: str) -> Tensors:
    return {f"{name}_norm.weight": (size,) for name in names}


def _feed_forward(width: int, inner: int, suffix: str = "", *experts: int) -> Tensors:
    return {
        f"ffn_gate{suffix}.weight": (*experts, inner, width),
        f"ffn_up{suffix}.weight": (*experts, inner, width),
        f"ffn_down{suffix}.weight": (*experts, width, inner),
    }


def _experts(width: int, inner: int, count: int, used: int) -> Layout:
    keys: Keys = {
        "expert_count": count,
        "expert_used_count": used,
        "expert_feed_forward_length": inner,
    }
    return keys, {"ffn_gate_inp.weight": (count, width)} | _feed_forward(
        width, inner, "_exps", count
    )


def _heads(heads: int, kv_heads: int, key: int, value: int) -> Keys:
    return {
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": key,
        "attention.value_length": value,
    }


def _attention(width: int, heads: int, kv_heads: int, size: int, *, gated: bool) -> Layout:
    return _heads(heads, kv_heads, size, size), {
        "attn_q.weight": ((1 + gated) * heads * size, width),
        "attn_k.weight": (kv_heads * size, width),
        "attn_v.weight": (kv_heads * size, width),
        "attn_output.weight": (width, heads * size),
    }


def _recurrent_keys(groups: int, heads: int, inner: int) -> Keys:
    return {
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": groups,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": inner,
    }


def _qwen_mixers(
    width: int, heads: int, value_heads: int, kv_heads: int = 2
) -> tuple[Keys, Tensors, Tensors]:
    """The keys, a recurrent layer, and one with attention."""
    keys, attention = _attention(width, heads, kv_heads, 256, gated=True)
    inner = value_heads * 128
    keys |= _recurrent_keys(16, value_heads, inner) | {"full_attention_interval": 4}
    keys |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    recurrent: Tensors = {
        "attn_qkv.weight": (4096 + inner, width),
        "attn_gate.weight": (inner, width),
        "ssm_alpha.weight": (value_heads, width),
        "ssm_beta.weight": (value_heads, width),
        "ssm_conv1d.weight": (4096 + inner, 4),
        "ssm_a": (value_heads,),
        "ssm_dt.bias": (value_heads,),
        "ssm_norm.weight": (128,),
        "ssm_out.weight": (width, inner),
    }
    return keys, recurrent, attention | _norms(256, "attn_q", "attn_k")


def qwen3_5(depth: int = 24, width: int = 1024, inner: int = 3584, heads: int = 8) -> Layout:
    """The sizes are by default those of the 0.8B model."""
    keys, recurrent, attention = _qwen_mixers(width, heads, 2 * heads, heads // 4)
    rest = _norms(width, "attn", "post_attention") | _feed_forward(width, inner)
    layers = [(attention if i % 4 == 3 else recurrent) | rest for i in range(depth)]
    return _whole(keys | {"feed_forward_length": inner}, layers, 248320, width, tied=True)


def _qwen3_mixture() -> Layout:
    width = 2048
    keys, layer = _attention(width, 32, 4, 128, gated=False)
    routing, experts = _experts(width, 768, 128, 8)
    layer |= _norms(128, "attn_q", "attn_k") | _norms(width, "attn", "ffn") | experts
    return _whole(
        keys | routing | {"feed_forward_length": 6144}, [layer] * 12, 151936, width, tied=False
    )


def _granite() -> Layout:
    width, inner, heads = 2048, 8192, 64
    keys, attention = _attention(width, 32, 8, 64, gated=False)
    mamba: Tensors = {
        "ssm_in.weight": (4 * width + 256 + heads, width),
        "ssm_conv1d.weight": (2 * width + 256, 4),
        "ssm_conv1d.bias": (2 * width + 256,),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads, 1),
        "ssm_d": (heads, 1),
        "ssm_norm.weight": (1, 2 * width),
        "ssm_out.weight": (width, 2 * width),
    }
    attends = [i % 10 == 5 for i in range(20)]
    keys |= _recurrent_keys(1, heads, 2 * width) | {"feed_forward_length": inner}
    keys["attention.head_count_kv"] = [8 * one for one in attends]
    rest = _norms(width, "attn", "ffn") | _feed_forward(width, inner)
    layers = [(attention if one else mamba) | rest for one in attends]
    return _whole(keys, layers, 100352, width, tied=True)


def _glm() -> Layout:
    width, heads, inner = 2048, 20, 1536
    keys, experts = _experts(width, inner, 64, 4)
    keys |= _heads(heads, 1, 576, 512) | {
        "attention.key_length_mla": 256,
        "attention.value_length_mla": 256,
        "attention.q_lora_rank": 768,
        "attention.kv_lora_rank": 512,
        "rope.dimension_count": 64,
        "feed_forward_length": 10240,
        "leading_dense_block_count": 1,
        "expert_shared_count": 1,
        "expert_gating_func": 2,
        "expert_weights_scale": 1.8,
    }
    attention = _norms(width, "attn", "ffn") | _norms(768, "attn_q_a") | _norms(512, "attn_kv_a")
    attention |= {
        "attn_q_a.weight": (768, width),
        "attn_q_b.weight": (heads * 256, 768),
        "attn_kv_a_mqa.weight": (576, width),
        "attn_k_b.weight": (heads, 512, 192),
        "attn_v_b.weight": (heads, 256, 512),
        "attn_output.weight": (width, heads * 256),
    }
    experts |= _feed_forward(width, inner, "_shexp") | {"exp_probs_b.bias": (64,)}
    layers = [attention | _feed_forward(width, 10240)] + [attention | experts] * 11
    return _whole(keys, layers, 154880, width, tied=False)


def _qwen4() -> Layout:
    """With transformers' default sizes, which have no table of n-grams."""
    width, streams, rank = 2048, 4, 320

    def mixer(name: str) -> Tensors:
        return _norms(streams * width, name) | {
            f"{name}_down.weight": (rank, streams * width),
            f"{name}_up.weight": (streams * width, rank),
        }

    keys, recurrent, attention = _qwen_mixers(width, 16, 32)
    routing, rest = _experts(width, 512, 512, 10)
    keys |= routing | {
        "expert_shared_feed_forward_length": 512,
        "hyper_connection.count": streams,
        "hyper_connection.low_rank": rank,
        "attention.indexer.head_count": 4,
        "attention.indexer.key_length": 256,
        "attention.indexer.top_k": 2048,
        "attention.compress_ratios": [0, 0, 0, 4],
    }
    attention |= _norms(256, "indexer.q", "indexer.k")
    attention |= {"indexer.q_proj.weight": (1024, width), "indexer.k_proj.weight": (256, width)}
    rest |= _feed_forward(width, 512, "_shexp") | {"ffn_gate_inp_shexp.weight": (width,)}
    for name in ("hc_attn", "hc_ffn"):
        rest |= mixer(name) | {f"{name}_inject.weight": (streams, streams * width)}
    keys, tensors = _whole(
        keys, [recurrent | rest] * 3 + [attention | rest], 248320, width, tied=False
    )
    del tensors["output_norm.weight"]
    return keys, tensors | mixer("output_hc")


def mtp_layer(model: Layout) -> Layout:
    """A file to lie beside the model's. The layer is like its last."""
    keys, tensors = model
    depth, width = keys["block_count"], tensors["token_embd.weight"][1]
    assert isinstance(depth, int)
    last = f"blk.{depth - 1}."
    layer = {name.removeprefix(last): one for name, one in tensors.items() if name.startswith(last)}
    layer |= {f"nextn.{name}norm.weight": (width,) for name in ("e", "h", "shared_head_")}
    layer["nextn.eh_proj.weight"] = (width, 2 * width)
    own = {f"blk.{depth}.{name}": shape for name, shape in layer.items()}
    own["token_embd.weight"] = tensors["token_embd.weight"]
    return keys | {"block_count": depth + 1, "nextn_predict_layers": 1}, own


#: Each with its architecture, and the ratio that its prompts should reach.
FAMILIES: dict[str, tuple[str, Callable[[], Layout], float]] = {
    "Qwen3.5-0.8B": ("qwen35", qwen3_5, 2.2),
    "Qwen3-30B-A3B-12-layers": ("qwen3moe", _qwen3_mixture, 2.2),
    "Granite-4.0-H-Micro-20-layers": ("granitehybrid", _granite, 1.5),
    "GLM-4.7-Flash-12-layers": ("deepseek2", _glm, 1.5),
    "Qwen4-4-layers": ("qwen4exp", _qwen4, 1.5),
}

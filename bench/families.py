"""A hybrid and a mixture of experts: GGUF files of real layer shapes, with random weights."""

from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import numpy as np

import models
import shapes
from comparison import Comparison
from settings import Settings

#: The metadata, and the tensors' shapes by name.
Layout = tuple[dict[str, int | float | list[int]], dict[str, tuple[int, ...]]]


def _attention(width: int, heads: int, kv_heads: int, size: int, gated: bool) -> Layout:
    return {
        "embedding_length": width,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": size,
        "attention.value_length": size,
    }, {
        "attn_q.weight": ((1 + gated) * heads * size, width),
        "attn_k.weight": (kv_heads * size, width),
        "attn_v.weight": (kv_heads * size, width),
        "attn_q_norm.weight": (size,),
        "attn_k_norm.weight": (size,),
        "attn_output.weight": (width, heads * size),
    }


def _hybrid() -> Layout:
    width, inner, heads, size = 1024, 3584, 16, 128
    keys, attention = _attention(width, 8, 2, 256, gated=True)
    keys |= {
        "block_count": 24,
        "feed_forward_length": inner,
        "full_attention_interval": 4,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": size,
        "ssm.group_count": heads,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * size,
    }
    recurrent = {
        "attn_qkv.weight": (3 * heads * size, width),
        "attn_gate.weight": (heads * size, width),
        "ssm_alpha.weight": (heads, width),
        "ssm_beta.weight": (heads, width),
        "ssm_conv1d.weight": (3 * heads * size, 4),
        "ssm_a": (heads,),
        "ssm_dt.bias": (heads,),
        "ssm_norm.weight": (size,),
        "ssm_out.weight": (width, heads * size),
    }
    rest = {
        "attn_norm.weight": (width,),
        "post_attention_norm.weight": (width,),
        "ffn_gate.weight": (inner, width),
        "ffn_up.weight": (inner, width),
        "ffn_down.weight": (width, inner),
    }
    layers = [(attention if i % 4 == 3 else recurrent) | rest for i in range(24)]
    tensors = {
        f"blk.{i}.{name}": shape for i, one in enumerate(layers) for name, shape in one.items()
    }
    return keys, tensors | {"token_embd.weight": (248320, width), "output_norm.weight": (width,)}


def _mixture() -> Layout:
    width, inner, experts, layers = 2048, 768, 128, 12
    keys, layer = _attention(width, 32, 4, 128, gated=False)
    keys |= {
        "block_count": layers,
        "feed_forward_length": 6144,
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": inner,
    }
    layer |= {
        "attn_norm.weight": (width,),
        "ffn_norm.weight": (width,),
        "ffn_gate_inp.weight": (experts, width),
        "ffn_gate_exps.weight": (experts, inner, width),
        "ffn_up_exps.weight": (experts, inner, width),
        "ffn_down_exps.weight": (experts, width, inner),
    }
    tensors = {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    tables = dict.fromkeys(("token_embd.weight", "output.weight"), (151936, width))
    return keys, tensors | tables | {"output_norm.weight": (width,)}


FAMILIES: dict[str, tuple[str, Callable[[], Layout]]] = {
    "Qwen3.5-0.8B": ("qwen35", _hybrid),
    "Qwen3-30B-A3B-12-layers": ("qwen3moe", _mixture),
}


def _write(path: Path, architecture: str, layout: Layout, donor: Path) -> None:
    """The matrices repeat blocks that llama.cpp made for the donor: of its head's type for the
    head, and of its usual one for the rest."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(donor).tensors}
    keys, tensors = layout
    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
    writer.add_context_length(shapes.LLAMA_1B.context)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(tensors["token_embd.weight"][0])
    writer.add_tokenizer_model("none")
    for key, value in keys.items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"{architecture}.{key}", value)
    random = np.random.default_rng(0)
    for name, shape in tensors.items():
        if len(shape) == 1:
            # With little attention, tokens stay unlike each other, and so choose all the experts.
            value = -1 if name.endswith("ssm_a") else 0.01 if "attn_norm" in name else 1
            writer.add_tensor(name, np.full(shape, value, np.float32))
        elif "conv1d" in name or "gate_inp" in name:
            writer.add_tensor(name, 0.02 * random.standard_normal(shape, np.float32))
        else:
            source = stored["blk.0.ffn_up.weight" if "blk" in name else "token_embd.weight"]
            weights, size = gguf.GGML_QUANT_SIZES[source.tensor_type]
            blocks = np.roll(source.data.reshape(-1, size), random.integers(2**20), axis=0)
            data = np.resize(blocks, (*shape[:-1], shape[-1] // weights * size))
            writer.add_tensor(name, data, raw_dtype=source.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def comparisons(settings: Settings) -> Iterator[Comparison]:
    donors = models.seeded_files(shapes.LLAMA_1B, [*settings.types] or ["Q4_0", "Q4_K_M"])
    for name, (architecture, layout) in FAMILIES.items():
        for kind, donor in donors.items():
            path = models.WEIGHTS / f"{name}-{kind.removesuffix('_M')}.gguf"
            if not path.exists():
                _write(path.with_suffix(".tmp"), architecture, layout(), donor)
                path.with_suffix(".tmp").rename(path)
            yield from models.beside_peers(settings, path, (256, 32), 2.2, path.stem)
            if layout is _mixture and not settings.short:
                yield from models.beside_peers(settings, path, (2048, 0), 2.2, path.stem)

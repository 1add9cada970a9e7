"""Llamas with seeded random weights, for the benchmarks and for tests that need no PyTorch."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

#: Each tensor, with its name in transformers and in GGUF.
Weights = Iterable[tuple[str, str, NDArray[np.floating]]]


@dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    vocab: int
    rope_theta: float = 1e4
    eps: float = 1e-6
    context: int = 8192


SMOLLM2_135M = Shape("SmolLM2-135M", 30, 576, 1536, 9, 3, 49152)
SMOLLM2_1_7B = Shape("SmolLM2-1.7B", 24, 2048, 8192, 32, 32, 49152)
LLAMA_1B = Shape("Llama-3.2-1B", 16, 2048, 8192, 32, 8, 128256)


def tensor_shapes(shape: Shape) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    width, inner = shape.width, shape.inner
    kv_width = width // shape.heads * shape.kv_heads
    yield "embed_tokens", "token_embd", (shape.vocab, width)
    yield "norm", "output_norm", (width,)
    for i in range(shape.layers):
        for ours, theirs, size in [
            ("input_layernorm", "attn_norm", (width,)),
            ("post_attention_layernorm", "ffn_norm", (width,)),
            ("self_attn.q_proj", "attn_q", (width, width)),
            ("self_attn.k_proj", "attn_k", (kv_width, width)),
            ("self_attn.v_proj", "attn_v", (kv_width, width)),
            ("self_attn.o_proj", "attn_output", (width, width)),
            ("mlp.gate_proj", "ffn_gate", (inner, width)),
            ("mlp.up_proj", "ffn_up", (inner, width)),
            ("mlp.down_proj", "ffn_down", (width, inner)),
        ]:
            yield f"layers.{i}.{ours}", f"blk.{i}.{theirs}", size


def seeded_weights(shape: Shape) -> Weights:
    random = np.random.default_rng(0)
    for ours, theirs, size in tensor_shapes(shape):
        if len(size) == 1:
            yield ours, theirs, np.ones(size, np.float32)
        else:
            yield ours, theirs, (0.02 * random.standard_normal(size, np.float32)).astype(np.float16)


def config_of(shape: Shape) -> dict[str, object]:
    return {
        "model_type": "llama",
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "intermediate_size": shape.inner,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocab,
        "max_position_embeddings": shape.context,
        "tie_word_embeddings": True,
    }


def write_checkpoint(shape: Shape, weights: Weights, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {f"model.{name}.weight": tensor for name, _, tensor in weights}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config_of(shape), indent=1))


def checkpoint(shape: Shape, root: Path) -> Path:
    """A folder that anybit loads. It is made once."""
    if not (root / shape.name / "config.json").exists():
        write_checkpoint(shape, seeded_weights(shape), root / shape.name)
    return root / shape.name

"""Checkpoints of real shapes with seeded random weights, for anybit and for llama.cpp."""

import ctypes
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

CONTEXT = 8192
#: Each tensor, with its name in transformers and in GGUF.
Weights = Iterator[tuple[str, str, NDArray[np.floating]]]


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


SMOLLM2_135M = Shape("SmolLM2-135M", 30, 576, 1536, 9, 3, 49152)
LLAMA_1B = Shape("Llama-3.2-1B", 16, 2048, 8192, 32, 8, 128256)


def tensor_shapes(shape: Shape) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    width, inner = shape.width, shape.inner
    kv_width = width // shape.heads * shape.kv_heads
    yield "embed_tokens", "token_embd", (shape.vocab, width)
    yield "norm", "output_norm", (width,)
    for i in range(shape.layers):
        for ours, theirs, size in [
            ("input_layernorm", "attn_norm", (width,)),
            ("self_attn.q_proj", "attn_q", (width, width)),
            ("self_attn.k_proj", "attn_k", (kv_width, width)),
            ("self_attn.v_proj", "attn_v", (kv_width, width)),
            ("self_attn.o_proj", "attn_output", (width, width)),
            ("post_attention_layernorm", "ffn_norm", (width,)),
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
        "max_position_embeddings": CONTEXT,
        "tie_word_embeddings": True,
    }


def checkpoint(shape: Shape, root: Path) -> Path:
    """A folder that anybit loads. It is made once."""
    folder = root / shape.name
    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {f"model.{name}.weight": tensor for name, _, tensor in seeded_weights(shape)}
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config_of(shape)))
    return folder


def write_gguf(shape: Shape, weights: Weights, path: Path, blocks: object = None) -> None:
    """Matrices of bytes are of the type `blocks`."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(shape.layers)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(shape.eps)
    writer.add_rope_freq_base(shape.rope_theta)
    writer.add_vocab_size(shape.vocab)
    writer.add_tokenizer_model("none")
    for _, name, tensor in weights:
        writer.add_tensor(f"{name}.weight", tensor, raw_dtype=blocks if tensor.ndim == 2 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize_with_llama_cpp(source: Path, name: str, out: Path) -> None:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{name}")
    unfinished = out.with_suffix(".tmp")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(unfinished), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantize to {name}")
    unfinished.rename(out)


def gguf_files(shape: Shape, weights: Weights, formats: list[str], root: Path) -> dict[str, Path]:
    """The weights, quantized by llama.cpp with its default settings. Each is made once."""
    root.mkdir(parents=True, exist_ok=True)
    paths = {name: root / f"{shape.name}-{name}.gguf" for name in formats}
    source = root / "f16.tmp"
    missing = [name for name, path in paths.items() if not path.exists()]
    if missing:
        write_gguf(shape, weights, source)
    for name in missing:
        quantize_with_llama_cpp(source, name, paths[name])
    source.unlink(missing_ok=True)
    return paths

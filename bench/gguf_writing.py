"""Seeded models as GGUF files, which llama.cpp quantizes."""

import ctypes
from pathlib import Path

import gguf
import llama_cpp

from shapes import Shape, Weights


def write_gguf(shape: Shape, weights: Weights, path: Path, blocks: object = None) -> None:
    """Matrices of bytes are of the type `blocks`."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.context)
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

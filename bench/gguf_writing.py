"""Seeded models as GGUF files, which llama.cpp quantizes."""

import ctypes
from itertools import count
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from numpy.typing import NDArray

from shapes import Shape, Weights, tensor_shapes


def _ggml() -> Any:
    return ctypes.CDLL(str(next(Path(llama_cpp.__file__).parent.glob("lib/libggml-base.*"))))


def type_number(name: str) -> int:
    """ggml knows more types than the `gguf` package."""
    ggml = _ggml()
    ggml.ggml_type_name.restype = ctypes.c_char_p
    return next(
        i for i in count() if (ggml.ggml_type_name(i) or b"").lower() == name.lower().encode()
    )


def quantize_rows(name: str, rows: NDArray[np.float32]) -> NDArray[np.uint8]:
    """By llama.cpp, with every column as important as the others."""
    ggml, number = _ggml(), type_number(name)
    out = np.empty((len(rows), ggml.ggml_row_size(number, ctypes.c_int64(rows.shape[1]))), np.uint8)
    counts = map(ctypes.c_int64, (0, *rows.shape))
    importance = np.ones(rows.shape[1], np.float32)
    ggml.ggml_quantize_chunk(number, rows.ctypes, out.ctypes, *counts, importance.ctypes)
    return out


def write_in_one_type(shape: Shape, name: str, path: Path) -> None:
    """llama.cpp quantizes a few rows, and those are repeated."""
    sample = 0.02 * np.random.default_rng(0).standard_normal((1021, 256), np.float32)
    blocks = quantize_rows(name, sample)

    def tensor(size: tuple[int, ...]) -> Any:
        if len(size) == 1:
            return np.ones(size, np.float32)
        return np.resize(blocks, (size[0], size[1] // 256 * blocks.shape[1])).view(np.int8)

    weights = ((ours, theirs, tensor(size)) for ours, theirs, size in tensor_shapes(shape))
    write_gguf(shape, weights, path, type_number(name))


def write_gguf(shape: Shape, weights: Weights, path: Path, blocks: int | None = None) -> None:
    """Matrices of bytes are of the type with the number `blocks`."""
    sizes = {theirs: size for _, theirs, size in tensor_shapes(shape)}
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
        raw = (sizes[name], blocks) if blocks is not None and tensor.ndim == 2 else ()
        writer.add_tensor(f"{name}.weight", tensor, *raw)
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

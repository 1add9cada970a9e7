"""Hybrids and mixtures of experts: GGUF files of real layer shapes, with random weights."""

import shlex
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

import models
import shapes
from comparison import Comparison
from layouts import FAMILIES, Layout
from settings import Settings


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
        adders = {list: writer.add_array, float: writer.add_float32, int: writer.add_uint32}
        adders[type(value)](f"{architecture}.{key}", value)
    random = np.random.default_rng(0)
    for name, shape in tensors.items():
        if len(shape) == 1 or 1 in shape:
            # With little attention, tokens stay unlike each other, and so choose all the experts.
            fill = (
                -1 if name.endswith("ssm_a") else 0.01 if name.endswith("attn_norm.weight") else 1
            )
            writer.add_tensor(name, np.full(shape, fill, np.float32))
        elif "conv1d" in name or "gate_inp" in name:
            writer.add_tensor(name, 0.02 * random.standard_normal(shape, np.float32))
        else:
            source = stored[
                "token_embd.weight"
                if name in ("token_embd.weight", "output.weight")
                else "blk.0.ffn_up.weight"
            ]
            if shape[-1] % gguf.GGML_QUANT_SIZES[source.tensor_type][0]:
                writer.add_tensor(name, (0.02 * random.standard_normal(shape)).astype(np.float16))
                continue
            weights, size = gguf.GGML_QUANT_SIZES[source.tensor_type]
            blocks = np.roll(source.data.reshape(-1, size), random.integers(2**20), axis=0)
            data = np.resize(blocks, (*shape[:-1], shape[-1] // weights * size))
            writer.add_tensor(name, data, raw_dtype=source.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seeded_file(name: str, architecture: str, layout: Layout, donor: Path) -> Path:
    """It is written once."""
    path = models.WEIGHTS / f"{name}.gguf"
    if not path.exists():
        _write(path.with_suffix(".tmp"), architecture, layout, donor)
        path.with_suffix(".tmp").rename(path)
    return path


def _with_peers_for(path: Path, settings: Settings) -> Settings:
    """Without those that lack its architecture."""

    def knows(command: str) -> bool:
        options = ["-m", str(path), "-v", "-p", "1", "-n", "0", "-r", "1"]
        ran = subprocess.run([*shlex.split(command), *options], capture_output=True, check=False)
        return b"unknown model architecture" not in ran.stdout + ran.stderr

    peers = {name: command for name, command in settings.llama_benches.items() if knows(command)}
    return replace(settings, llama_benches=peers)


def comparisons(settings: Settings) -> Iterator[Comparison]:
    donors = models.seeded_files(shapes.LLAMA_1B, [*settings.types] or ["Q4_0", "Q4_K_M"])
    for name, (architecture, layout, target) in FAMILIES.items():
        for kind, donor in donors.items():
            path = seeded_file(f"{name}-{kind.removesuffix('_M')}", architecture, layout(), donor)
            own = _with_peers_for(path, settings)
            yield from models.beside_peers(own, path, (256, 32), target, path.stem)
            if architecture == "qwen3moe" and not settings.short:
                yield from models.beside_peers(own, path, (2048, 0), 2.2, path.stem)

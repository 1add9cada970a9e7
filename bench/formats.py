"""Perplexity beside speed for each format, anybit's and llama.cpp's, on one real model."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median

import numpy as np

import anybit
from anybit import hub
from anybit.model import DEFAULT_WINDOW
from models import FORMATS, Engine, Engines, llama_cpp_engines, measure
from shapes import SMOLLM2_135M, Shape, Weights, seeded_weights
from worker import Worker

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[1] / "examples/prose.txt"


@dataclass(frozen=True)
class Row:
    name: str
    perplexity: float
    prefill: float
    decode: float
    memory: float

    def __str__(self) -> str:
        return (
            f"{self.name}: perplexity {self.perplexity:.2f}; prefill {self.prefill:.0f} and "
            f"decode {self.decode:.0f} tokens/s; peak memory {self.memory:.0f} MB"
        )


def _real_weights(shape: Shape, folder: Path) -> Weights:
    from safetensors.torch import load_file  # NumPy has no bf16.

    stored = load_file(folder / "model.safetensors")
    for name, gguf_name, seeded in seeded_weights(shape):
        tensor = stored[f"model.{name}.weight"].float().numpy().astype(seeded.dtype)
        if name.endswith(("q_proj", "k_proj")):
            # llama.cpp rotates neighbours in a head, where transformers rotates its two halves.
            halves = tensor.reshape(-1, 2, shape.width // shape.heads // 2, shape.width)
            tensor = np.ascontiguousarray(halves.swapaxes(1, 2)).reshape(tensor.shape)
        yield name, gguf_name, tensor


def _perplexity(engine: Engine, threads: int, tokens: list[int]) -> float:
    """In the windows of `anybit perplexity`."""
    scores: list[float] = []
    with Worker("engine_worker.py", engine.kind, engine.model, threads, DEFAULT_WINDOW) as worker:
        for first in range(0, len(tokens) - 1, DEFAULT_WINDOW - 1):
            scores += worker.ask("score", *tokens[first : first + DEFAULT_WINDOW])
    return math.exp(-fmean(scores))


def table(threads: int) -> list[Row]:
    folder = hub.resolve(MODEL)
    config = json.loads((folder / "config.json").read_text())
    shape = replace(
        SMOLLM2_135M,
        name=Path(MODEL).name,
        rope_theta=config["rope_theta"],
        eps=config["rms_norm_eps"],
    )
    engines: Engines = {
        f"anybit {quant}": Engine(quant, folder) for quant in ("none", "int8", "nf4", "fp4")
    }
    engines |= llama_cpp_engines(shape, ["Q8_0", *FORMATS], _real_weights(shape, folder))
    tokens = anybit.load(folder, backend="cpu").tokenizer.encode(TEXT.read_text())
    return [
        Row(
            name,
            _perplexity(engines[name], threads, tokens),
            **{work: median(values) for work, values in samples.items()},
        )
        for name, samples in measure(engines, threads, (256, 64), rounds=5).items()
    ]

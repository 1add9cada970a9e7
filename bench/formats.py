"""Quality beside speed for each format, anybit's and llama.cpp's, on one real model."""

import json
import math
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median

import numpy as np

import anybit
from anybit import hub
from anybit.llm.model import DEFAULT_WINDOW
from engines import Engine, measure
from gguf_writing import gguf_files
from models import FORMATS, WEIGHTS
from settings import Settings
from shapes import SMOLLM2_135M, Shape, Weights, seeded_weights
from worker import Worker

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[1] / "examples/prose.txt"


@dataclass(frozen=True)
class Row:
    name: str
    #: From the unquantized model.
    kl: float
    perplexity: float
    prefill: float
    decode: float
    memory: float

    def __str__(self) -> str:
        return (
            f"{self.name}: KL {self.kl:.4g}; perplexity {self.perplexity:.2f}; prefill "
            f"{self.prefill:.0f} and decode {self.decode:.0f} tokens/s; "
            f"peak memory {self.memory:.0f} MB"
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


def quality(
    base: Path, engines: dict[str, Engine], threads: int, tokens: list[int]
) -> dict[str, tuple[float, float]]:
    """Each engine's KL divergence and perplexity, in the windows of `anybit perplexity`."""
    import torch

    terms: dict[str, tuple[list[float], list[float]]] = {name: ([], []) for name in engines}
    with ExitStack() as stack:
        file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "logits.npy"
        original, *workers = (
            stack.enter_context(engine.worker(threads, DEFAULT_WINDOW))
            for engine in [Engine.anybit(base, quant="none", precision="exact"), *engines.values()]
        )

        def log_probabilities(worker: Worker, window: list[int]) -> torch.Tensor:
            worker.ask("logits", file, *window[:-1])
            return torch.from_numpy(np.load(file)).log_softmax(1)

        for first in range(0, len(tokens) - 1, DEFAULT_WINDOW - 1):
            window = tokens[first : first + DEFAULT_WINDOW]
            wanted = log_probabilities(original, window)
            for (divergences, scores), worker in zip(terms.values(), workers, strict=True):
                given = log_probabilities(worker, window)
                divergences += (wanted.exp() * (wanted - given)).sum(1).tolist()
                scores += given[range(len(given)), window[1:]].tolist()
    return {name: (fmean(kl), math.exp(-fmean(scores))) for name, (kl, scores) in terms.items()}


def table(settings: Settings) -> list[Row]:
    folder = hub.resolve(MODEL)
    config = json.loads((folder / "config.json").read_text())
    shape = replace(
        SMOLLM2_135M,
        name=Path(MODEL).name,
        rope_theta=config["rope_theta"],
        eps=config["rms_norm_eps"],
    )
    engines = {
        quant: Engine.anybit(folder, quant=quant)
        for quant in ("none", "int8", "int5", "nf4", "fp4")
    }
    engines["nf4, fastest"] = Engine.anybit(folder, quant="nf4", precision="fastest")
    engines["none, 8-bit KV"] = Engine.anybit(folder, quant="none", kv_bits=8)
    for kind, file in gguf_files(shape, _real_weights(shape, folder), FORMATS, WEIGHTS).items():
        engines |= {kind: Engine.anybit(file), f"llama.cpp {kind}": Engine("llama.cpp", file)}
    tokens = anybit.load(folder, backend="cpu").tokenizer.encode(TEXT.read_text())
    qualities = quality(folder, engines, settings.threads, tokens)
    return [
        Row(name, *qualities[name], **{work: median(values) for work, values in samples.items()})
        for name, samples in measure({**engines}, settings.threads, (256, 64), rounds=5).items()
    ]

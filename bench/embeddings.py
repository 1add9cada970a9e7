"""Embedding texts with all-MiniLM-L6-v2, from the strings to the vectors."""

import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

import anybit
from comparison import Comparison
from settings import Settings

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
AS_ONNX = "Xenova/all-MiniLM-L6-v2"
PROSE = Path(__file__).parents[1] / "examples/prose.txt"

Embed = Callable[[list[str]], object]


def _onnx_runtime(model: SentenceTransformer, threads: int) -> Embed:
    """In float32, and batched as sentence-transformers does it: 32 texts of like lengths."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(AS_ONNX, "onnx/model.onnx"), options)

    def embed(texts: list[str]) -> object:
        texts, sums = sorted(texts, key=len), []
        for first in range(0, len(texts), 32):
            batch = texts[first : first + 32]
            given = model.tokenizer(batch, padding=True, truncation=True, return_tensors="np")
            (states,) = session.run(None, dict(given))
            sums.append(np.einsum("btw,bt->bw", states, given["attention_mask"].astype(np.float32)))
        vectors = np.concatenate(sums)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def _speed(embed: Embed, texts: list[str]) -> float:
    time.sleep(0.2)  # Lets another engine's threads stop spinning.
    start = time.perf_counter()
    embed(texts)
    return len(texts) / (time.perf_counter() - start)


def comparisons(settings: Settings) -> Iterator[Comparison]:
    torch.set_num_threads(settings.threads)
    ours, theirs = anybit.load(MODEL), SentenceTransformer(MODEL, device="cpu")
    peers: dict[str, tuple[Embed, float]] = {
        "sentence-transformers": (theirs.encode, 1.5),
        "ONNX Runtime": (_onnx_runtime(theirs, settings.threads), 1),
    }
    text = PROSE.read_text()
    for kind, pattern, count in (("sentences", r"(?<=[.?!])\s+", 512), ("paragraphs", "\n\n", 128)):
        texts = (re.split(pattern, text.strip()) * count)[:count]
        for peer, (embed, target) in peers.items():
            pairs = [(_speed(ours.embed, texts), _speed(embed, texts)) for _ in range(6)]
            yield Comparison.of_pairs(f"embedding {kind}", peer, "texts/s", pairs[1:], target)

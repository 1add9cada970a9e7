"""A mixture under a memory limit, beside the same with all its experts in memory.

Seeded weights choose all experts alike, which is the worst case. The system has the file cached.
"""

import time
import warnings
from collections.abc import Iterator

import numpy as np

import anybit
import models
import shapes
from comparison import Comparison
from families import seeded_file
from layouts import FAMILIES
from settings import Settings

NAME = "Qwen3-30B-A3B-12-layers"
PROMPT, NEW, ROUNDS = 256, 32, 5


def _speeds(model: anybit.Model, tokens: list[int]) -> tuple[float, float]:
    session, start = model.session(), time.perf_counter()
    session.feed(tokens[:PROMPT])
    middle = time.perf_counter()
    for token in tokens[PROMPT:]:
        session.feed([token])
    return PROMPT / (middle - start), NEW / (time.perf_counter() - middle)


def comparisons(settings: Settings) -> Iterator[Comparison]:
    anybit.set_num_threads(settings.threads)
    architecture, layout, _ = FAMILIES[NAME]
    donor = models.seeded_files(shapes.LLAMA_1B, ["Q4_0"])["Q4_0"]
    path = seeded_file(f"{NAME}-Q4_0", architecture, layout(), donor)
    texts = np.random.default_rng(0).integers(0, 40000, (ROUNDS, PROMPT + NEW)).tolist()
    usual = anybit.set_memory_limit(anybit.get_active_memory() + path.stat().st_size * 2 // 3)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        paged = anybit.load(path, backend="cpu")
    anybit.set_memory_limit(usual)
    whole = anybit.load(path, backend="cpu")
    speeds = [(_speeds(paged, text), _speeds(whole, text)) for text in texts]
    for i, work in enumerate(["prefill", "decode"]):
        pairs = [(ours[i], all_there[i]) for ours, all_there in speeds]
        name = f"{NAME} in two thirds of its size, {work}"
        yield Comparison.of_pairs(name, "all in memory", "tokens/s", pairs, 0.3)

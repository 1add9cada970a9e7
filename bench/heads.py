"""What an MTP layer costs, on seeded weights. Its guesses are wrong, so it shows no gain."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import numpy as np

import anybit
import models
import shapes
from anybit import _core
from comparison import Comparison
from families import seeded_file
from layouts import FAMILIES, Layout, mtp_layer, qwen3_5
from settings import Settings

MODELS: dict[str, tuple[str, Callable[[], Layout]]] = {
    "Qwen3.5-0.8B": ("qwen35", qwen3_5),
    "Qwen3.5-4B": ("qwen35", partial(qwen3_5, 32, 2560, 9216, 16)),
    "GLM-4.7-Flash-12-layers": FAMILIES["GLM-4.7-Flash-12-layers"][:2],
}
PROMPT, ROUNDS = 256, 5
#: After more, the text would have too many rare tokens for the head's narrow vocabulary.
STEPS = 7


def _seconds(model: anybit.Model, prompt: list[int]) -> tuple[float, float]:
    """Of the prompt, and of a later step. With a head, that makes and checks three drafts."""
    engine = _core.Engine(model._core, 1, 0, None, True, None, lambda *_: None)
    engine.submit(_core.Request(prompt, max_tokens=50, temperature=0, end_tokens=[]))
    times = []
    for _ in range(1 + STEPS):
        start = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - start)
    return times[0], median(times[1:])


def comparisons(settings: Settings) -> Iterator[Comparison]:
    anybit.set_num_threads(settings.threads)
    donor = models.seeded_files(shapes.LLAMA_1B, ["Q4_0"])["Q4_0"]
    random = np.random.default_rng(0)
    for name, (architecture, layout) in MODELS.items():
        path = seeded_file(f"{name}-Q4_0", architecture, layout(), donor)
        head = seeded_file(f"head-of-{name}", architecture, mtp_layer(layout()), donor)
        both = [anybit.load(path, backend="cpu", draft_head=one) for one in (head, False)]
        prompts = random.integers(0, 30000, (1 + ROUNDS, PROMPT)).tolist()
        times = [[_seconds(model, prompt) for model in both] for prompt in prompts][1:]
        del both
        for i, (work, target) in enumerate([("a prompt", 0.9), ("a round of three drafts", 0.67)]):
            pairs = [(1000 * ours[i], 1000 * plain[i]) for ours, plain in times]
            yield Comparison.of_pairs(
                f"{name} with its head, {work}", "without", "ms", pairs, target
            )

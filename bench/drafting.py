"""Generating with a draft model, beside generating without any speculation."""

import time
from collections.abc import Iterator

import anybit
from comparison import Comparison
from settings import Settings

MODEL, DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))
NEW = 100
PROMPTS = {
    "code": [
        f"Write a Python {what}."
        for what in (
            "class for a binary search tree, with insert, search and delete",
            "function that merges overlapping intervals, with tests",
            "script that counts the words in each file of a folder",
            "class for an LRU cache, with docstrings",
        )
    ],
    "prose": [
        "Write a long story about a lighthouse keeper.",
        "Write an essay on why cities need trees.",
        "Tell me a story about two sisters.",
        "Describe a winter morning in a harbour town.",
    ],
}
#: The work, the temperature, the streams and the target.
ROWS = [
    ("code", 0, 1, 3),
    ("prose", 0, 1, 1.7),
    ("code", 0.7, 1, 2.3),
    ("prose", 0.7, 1, 1.5),
    ("code", 0, 4, 1.4),
]


def _pair(
    engines: list[anybit.Engine], prompts: list[str], temperature: float
) -> tuple[float, float]:
    """Each engine's tokens a second, from when all its streams have begun."""
    speeds, texts = [], []
    for engine in engines:
        answers = engine.submit_many(prompts, max_tokens=NEW, temperature=temperature, seed=1)
        for answer in answers:
            next(iter(answer))
        start = time.perf_counter()
        texts.append([answer.finish() for answer in answers])
        speeds.append(
            sum(len(answer.tokens) - 1 for answer in answers) / (time.perf_counter() - start)
        )
    if texts[0] != texts[1]:
        raise RuntimeError("speculation has changed the text")
    return speeds[0], speeds[1]


def comparisons(settings: Settings) -> Iterator[Comparison]:
    anybit.set_num_threads(settings.threads)
    model, draft = (anybit.load(name, backend="cpu", cache=False) for name in (MODEL, DRAFT))
    engines = [anybit.Engine(model, draft=draft), anybit.Engine(model, speculate=False)]
    for work, temperature, streams, target in ROWS:
        turns = [[prompt] for prompt in PROMPTS[work]] if streams == 1 else [PROMPTS[work]] * 2
        pairs = [_pair(engines, prompts, temperature) for prompts in turns]
        name = f"{work} with a draft model, temperature {temperature}, {streams} at once"
        yield Comparison.of_pairs(name, "without", "tokens/s", pairs, target)

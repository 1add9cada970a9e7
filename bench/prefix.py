"""The prefix cache on disk beside a cold run."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import anybit
from anybit import _core
from comparison import Comparison
from models import WEIGHTS
from settings import Settings
from shapes import LLAMA_1B, SMOLLM2_135M, Shape, checkpoint

PREFIX_TOKENS = 2000
NEW_TOKENS = 20


def _first_token(model: _core.Model, prompt: list[int], folder: Path | None) -> float:
    """Milliseconds, from a new session and cache object, as in a process that has just loaded."""
    anybit.clear_cache()
    start = time.perf_counter()
    cache = anybit.PrefixCache(folder, memory_bytes=0) if folder else None
    request = _core.Request(prompt, max_tokens=1, end_tokens=[])
    stats = _core.Generation(anybit.Session(model), request, cache=cache).next().stats
    elapsed = time.perf_counter() - start
    if stats.reused_prefix_len != (PREFIX_TOKENS if folder else 0):
        raise RuntimeError(f"{stats.reused_prefix_len} tokens were reused")
    return 1000 * elapsed


def _compare(shape: Shape, rounds: int) -> Comparison:
    options = _core.ModelOptions("nf4", "fast", None, False, None)
    model = _core.load_model(checkpoint(shape, WEIGHTS), options, "cpu", None)
    prompt = [(i * 7919) % 40000 for i in range(PREFIX_TOKENS + NEW_TOKENS)]
    with tempfile.TemporaryDirectory(dir=WEIGHTS) as name:
        cache = anybit.PrefixCache(name, memory_bytes=0)
        prefix = _core.Request(prompt[:PREFIX_TOKENS], max_tokens=0)
        _core.Generation(anybit.Session(model), prefix, cache=cache).next()
        samples = [
            (_first_token(model, prompt, Path(name)), _first_token(model, prompt, None))
            for _ in range(rounds)
        ]
    label = f"first token after {PREFIX_TOKENS:,} cached, {shape.name}"
    return Comparison.of_pairs(label, "cold", "ms", samples, 20)


def comparisons(_settings: Settings) -> Iterator[Comparison]:
    yield _compare(SMOLLM2_135M, rounds=7)
    yield _compare(LLAMA_1B, rounds=3)

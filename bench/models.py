"""Whole models: anybit in NF4 beside llama.cpp."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from comparison import Comparison
from shapes import LLAMA_1B, SMOLLM2_135M, Shape, checkpoint, gguf_files
from worker import Worker

WEIGHTS = Path(__file__).parents[1] / "build/bench-models"
FORMATS = ["Q4_0"]
PROMPT_TOKENS = 256
NEW_TOKENS = 64


class Engine(Worker):
    def __init__(self, engine: str, model: Path, threads: int, context: int) -> None:
        super().__init__("engine_worker.py", engine, model, threads, context)
        self.samples: dict[str, list[float]] = {}
        self.ask(16, 4)  # Waits for the load, and warms up.

    def measure(self, prompt_tokens: int, new_tokens: int) -> None:
        for name, value in self.ask(prompt_tokens, new_tokens).items():
            self.samples.setdefault(name, []).append(value)


def _compare(shape: Shape, threads: int, rounds: int) -> Iterator[Comparison]:
    context = PROMPT_TOKENS + NEW_TOKENS
    with ExitStack() as stack:
        ours = stack.enter_context(Engine("anybit", checkpoint(shape, WEIGHTS), threads, context))
        peers = {
            f"llama.cpp {name}": stack.enter_context(Engine("llama.cpp", path, threads, context))
            for name, path in gguf_files(shape, FORMATS, WEIGHTS).items()
        }
        for _ in range(rounds):
            for worker in [ours, *peers.values()]:
                worker.measure(PROMPT_TOKENS, NEW_TOKENS)
    for work in ("decode", "prefill"):
        _, best = max((median(peer.samples[work]), name) for name, peer in peers.items())
        theirs = peers[best].samples[work]
        yield Comparison(f"{work}, {shape.name}", best, "tokens/s", ours.samples[work], theirs, 0.8)


def comparisons(threads: int) -> Iterator[Comparison]:
    yield from _compare(SMOLLM2_135M, threads, rounds=11)
    yield from _compare(LLAMA_1B, threads, rounds=5)

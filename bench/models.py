"""Whole models: anybit in NF4 beside llama.cpp."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from comparison import Comparison
from shapes import LLAMA_1B, SMOLLM2_135M, Shape, checkpoint, gguf_files

WEIGHTS = Path(__file__).parents[1] / "build/bench-models"
FORMATS = ["Q4_0"]
PROMPT_TOKENS = 256
NEW_TOKENS = 64


class Worker(subprocess.Popen[str]):
    def __init__(self, engine: str, model: Path, threads: int, context: int) -> None:
        script = Path(__file__).with_name("engine_worker.py")
        command = [sys.executable, str(script), engine, str(model), str(threads), str(context)]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.samples: dict[str, list[float]] = {}
        self.measure(16, 4)  # Waits for the load, and warms up.
        self.samples.clear()

    def measure(self, prompt_tokens: int, new_tokens: int) -> None:
        assert self.stdin
        assert self.stdout
        time.sleep(0.05)  # Lets the other engine's threads stop spinning.
        print(prompt_tokens, new_tokens, file=self.stdin, flush=True)
        for name, value in json.loads(self.stdout.readline()).items():
            self.samples.setdefault(name, []).append(value)


def _compare(shape: Shape, threads: int, rounds: int) -> Iterator[Comparison]:
    context = PROMPT_TOKENS + NEW_TOKENS
    with ExitStack() as stack:
        ours = stack.enter_context(Worker("anybit", checkpoint(shape, WEIGHTS), threads, context))
        peers = {
            f"llama.cpp {name}": stack.enter_context(Worker("llama.cpp", path, threads, context))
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

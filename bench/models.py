"""Whole models: anybit in NF4 beside llama.cpp."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

import anybit
from comparison import Comparison
from shapes import LLAMA_1B, SMOLLM2_135M, Shape, Weights, checkpoint, gguf_files, seeded_weights
from worker import Worker

WEIGHTS = Path(__file__).parents[1] / "build/bench-models"
FORMATS = ["Q4_0", "IQ4_NL", "Q4_K_M"]
Samples = dict[str, list[float]]


class Engine(NamedTuple):
    #: What engine_worker.py takes as ENGINE and MODEL.
    kind: str
    model: Path
    #: For anybit. By default it is the best.
    instruction_set: str | None = None


Engines = dict[str, Engine]


def measure(
    engines: Engines, threads: int, tokens: tuple[int, int], rounds: int
) -> dict[str, Samples]:
    """By the engines' names. `tokens` are the prompt's and the new."""
    samples: dict[str, Samples] = {name: {} for name in engines}
    with ExitStack() as stack:
        workers = {}
        for name, (kind, model, target) in engines.items():
            env = None if target is None else os.environ | {"ANYBIT_CPU_TARGET": target}
            workers[name] = stack.enter_context(
                Worker("engine_worker.py", kind, model, threads, sum(tokens), env=env)
            )
            workers[name].ask(16, 4)  # Waits for the load, and warms up.
        for _ in range(rounds):
            for name, worker in workers.items():
                for work, value in worker.ask(*tokens).items():
                    samples[name].setdefault(work, []).append(value)
    return samples


def llama_cpp_engines(shape: Shape, formats: list[str], weights: Weights) -> Engines:
    files = gguf_files(shape, weights, formats, WEIGHTS)
    return {f"llama.cpp {name}": Engine("llama.cpp", path) for name, path in files.items()}


def _seeded(shape: Shape) -> Engines:
    peers = llama_cpp_engines(shape, FORMATS, seeded_weights(shape))
    return {"anybit": Engine("nf4", checkpoint(shape, WEIGHTS)), **peers}


def _beside_best(samples: dict[str, Samples], work: str, name: str, target: float) -> Comparison:
    pick, unit = (min, "MB") if work == "memory" else (max, "tokens/s")
    _, best = pick((median(samples[peer][work]), peer) for peer in samples if peer != "anybit")
    ours, theirs = samples["anybit"][work], samples[best][work]
    return Comparison(name, best, unit, ours, theirs, target)


def comparisons(threads: int) -> Iterator[Comparison]:
    for shape in (SMOLLM2_135M, LLAMA_1B):
        samples = measure(_seeded(shape), threads, (256, 64), rounds=9)
        yield _beside_best(samples, "decode", f"decode, {shape.name}", 1.25)
        yield _beside_best(samples, "prefill", f"prefill of 256, {shape.name}", 1.3)
        if shape is LLAMA_1B:
            yield _beside_best(samples, "memory", f"peak memory, {shape.name}", 1)


def long_comparisons(threads: int) -> Iterator[Comparison]:
    for shape in (SMOLLM2_135M, LLAMA_1B):
        samples = measure(_seeded(shape), threads, (4000, 32), rounds=3)
        yield _beside_best(samples, "decode", f"decode at 4,000, {shape.name}", 1.1)
        yield _beside_best(samples, "prefill", f"prefill of 4,000, {shape.name}", 1.1)


def own_comparisons(_threads: int) -> Iterator[Comparison]:
    """Those that have no peer: two threads beside one, and loading beside a limit."""
    folder = checkpoint(LLAMA_1B, WEIGHTS)
    stored = WEIGHTS / f"{LLAMA_1B.name}-nf4"
    if not stored.exists():
        anybit.quantize(folder, stored)

    def load() -> float:
        start = time.perf_counter()
        anybit.load(stored, backend="cpu")
        return time.perf_counter() - start

    seconds = [(load(), 2.0) for _ in range(6)][1:]
    yield Comparison.of_pairs(f"loading in NF4, {LLAMA_1B.name}", "a limit", "s", seconds, 1)
    with (
        Worker("engine_worker.py", "nf4", stored, 2, 0) as two,
        Worker("engine_worker.py", "nf4", stored, 1, 0) as one,
    ):
        speeds = [(two.ask(256, 1)["prefill"], one.ask(256, 1)["prefill"]) for _ in range(6)][1:]
    yield Comparison.of_pairs(
        f"prefill on 2 threads, {LLAMA_1B.name}", "1 thread", "tokens/s", speeds, 1.8
    )

"""Whole models: anybit beside llama.cpp and its forks, on the very same GGUF files."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import anybit
from comparison import Comparison
from engines import Engine, Engines, MemoryRead, Samples, measure
from gguf_writing import gguf_files
from llama_bench import LlamaBench
from settings import Settings
from shapes import LLAMA_1B, SMOLLM2_135M, Shape, checkpoint, seeded_weights

WEIGHTS = Path(__file__).parents[1] / "build/bench-models"
FORMATS = ["Q4_0", "IQ4_NL", "Q4_K_M", "Q8_0"]


def seeded_files(shape: Shape, formats: list[str]) -> dict[str, Path]:
    return gguf_files(shape, seeded_weights(shape), formats, WEIGHTS)


def peers_on(settings: Settings, file: Path) -> Engines:
    further = {name: LlamaBench(command, file) for name, command in settings.llama_benches.items()}
    return {"llama.cpp": Engine("llama.cpp", file), **further}


def beside_best(
    ours: Samples, peers: dict[str, Samples], work: str, name: str, target: float
) -> Comparison:
    unit = "MB" if work == "memory" else "tokens/s"
    each = [
        Comparison(name, peer, unit, ours[work], theirs[work], target)
        for peer, theirs in peers.items()
        if work in theirs
    ]
    return min(each, key=lambda comparison: comparison.ratio.value)


def prefill_target(with_more_than_avx2: float) -> float:
    return 1.6 if anybit.cpu_targets()[0] == "AVX2" else with_more_than_avx2


def _on_file(settings: Settings, shape: Shape, kind: str, file: Path) -> Iterator[Comparison]:
    engines: Engines = {"anybit": Engine.anybit(file), "read": MemoryRead(file)}
    if kind == "Q4_0":
        engines["nf4"] = Engine.anybit(checkpoint(shape, WEIGHTS), quant="nf4")
    peers = measure(engines, settings.threads, (256, 32), settings.rounds, peers_on(settings, file))
    ours, read, nf4 = peers.pop("anybit"), peers.pop("read"), peers.pop("nf4", None)

    name = f"{shape.name} {kind}"
    target = prefill_target(2.3 if kind == "Q4_0" else 2)
    yield beside_best(ours, peers, "prefill", f"prefill of 256, {name}", target)
    yield beside_best(ours, peers, "decode", f"decode, {name}", 1.3)
    if shape is LLAMA_1B:  # A cache may hold much of the other.
        yield beside_best(ours, {"the memory's read": read}, "decode", f"decode, {name}", 0.92)
        yield beside_best(ours, peers, "memory", f"peak memory, {name}", 1)
    if nf4:
        yield beside_best(nf4, peers, "prefill", f"prefill of 256, NF4 beside {name}", 1)
        yield beside_best(nf4, peers, "decode", f"decode, NF4 beside {name}", 1.1)


def comparisons(settings: Settings) -> Iterator[Comparison]:
    for shape in (SMOLLM2_135M, LLAMA_1B):
        formats = ["Q4_0", "Q8_0"] if settings.short and shape is LLAMA_1B else FORMATS
        for kind, file in seeded_files(shape, [*settings.types] or formats).items():
            yield from _on_file(settings, shape, kind, file)


def long_comparisons(settings: Settings) -> Iterator[Comparison]:
    for shape in (SMOLLM2_135M, LLAMA_1B):
        file = seeded_files(shape, ["Q4_0"])["Q4_0"]
        engines: Engines = {"anybit": Engine.anybit(file), "bytes": Engine.anybit(file, kv_bits=8)}
        peers = measure(
            engines, settings.threads, (4000, 32), settings.rounds, peers_on(settings, file)
        )
        ours, in_bytes = peers.pop("anybit"), peers.pop("bytes")
        for work, label in (("prefill", "prefill of 4,000"), ("decode", "decode at 4,000")):
            name = f"{label}, {shape.name} Q4_0"
            yield beside_best(ours, peers, work, name, 1.3)
            yield beside_best(in_bytes, {"a KV cache in f16": ours}, work, f"{name}, 8-bit KV", 0.9)


def beside_peers(
    settings: Settings, file: Path, tokens: tuple[int, int], target: float, name: str
) -> Iterator[Comparison]:
    """Prefill, whose `target` is as for `prefill_target`; and decode, if there are new tokens."""
    engines: Engines = {"anybit": Engine.anybit(file)}
    peers = measure(engines, settings.threads, tokens, settings.rounds, peers_on(settings, file))
    ours = peers.pop("anybit")
    label = f"prefill of {tokens[0]:,}, {name}"
    yield beside_best(ours, peers, "prefill", label, prefill_target(target))
    if "decode" in ours:
        yield beside_best(ours, peers, "decode", f"decode, {name}", 1.3)


def agent_comparisons(settings: Settings) -> Iterator[Comparison]:
    """A prompt as long as a coding agent's."""
    shape = replace(SMOLLM2_135M, name="SmolLM2-135M-long", context=16384)
    file = seeded_files(shape, ["Q4_0"])["Q4_0"]
    return beside_peers(settings, file, (shape.context, 0), 2, file.stem)


def thread_comparisons(settings: Settings) -> Iterator[Comparison]:
    """From one thread to all, in powers of two."""
    file = seeded_files(LLAMA_1B, ["Q4_K_M"])["Q4_K_M"]
    for threads in sorted({min(2**i, settings.threads) for i in range(12)}):
        fewer = replace(settings, threads=threads)
        yield from beside_peers(fewer, file, (256, 32), 2, f"{file.stem} on {threads}")


def row_comparisons(settings: Settings) -> Iterator[Comparison]:
    """A step with a few tokens beside a step with one. Twice the time is a ratio of 0.5."""
    models = seeded_files(LLAMA_1B, FORMATS[: 1 if settings.short else 3])
    for kind, model in (models | {"NF4": checkpoint(LLAMA_1B, WEIGHTS)}).items():
        with Engine.anybit(model, quant="nf4").worker(settings.threads, 0) as worker:
            for rows, target in {2: 0.5, 4: 0.5, 8: 0.5, 16: 0.25}.items():
                times = [(worker.ask("rows", rows), worker.ask("rows", 1)) for _ in range(8)][1:]
                name = f"{rows} rows, {LLAMA_1B.name} {kind}"
                yield Comparison.of_pairs(name, "1 row", "ms", times, target)


def own_comparisons(settings: Settings) -> Iterator[Comparison]:
    """Loading from the page cache, and two threads beside one."""
    file = seeded_files(LLAMA_1B, ["Q4_0"])["Q4_0"]
    stored = WEIGHTS / f"{LLAMA_1B.name}-nf4"
    if not stored.exists():
        anybit.quantize(checkpoint(LLAMA_1B, WEIGHTS), stored)

    def load(engine: Engine) -> float:
        with engine.worker(settings.threads, 512) as worker:
            return float(worker.ask("load"))

    for kind, model in (("Q4_0", file), ("NF4 beside Q4_0", stored)):
        seconds = [(load(Engine.anybit(model)), load(Engine("llama.cpp", file))) for _ in range(5)]
        yield Comparison.of_pairs(f"loading, {LLAMA_1B.name} {kind}", "llama.cpp", "s", seconds, 1)
    with Engine.anybit(stored).worker(2, 0) as two, Engine.anybit(stored).worker(1, 0) as one:
        speeds = [(two.ask(256, 1)["prefill"], one.ask(256, 1)["prefill"]) for _ in range(6)][1:]
    yield Comparison.of_pairs(
        f"prefill on 2 threads, {LLAMA_1B.name}", "1 thread", "tokens/s", speeds, 1.8
    )

"""The narrowest types of GGUF, and the floats of 4 and 8 bits, beside llama.cpp and its forks."""

import os
from collections.abc import Iterator

import models
from comparison import Comparison
from engines import Engine, Engines, measure
from gguf_writing import write_in_one_type
from llama_bench import LlamaBench
from settings import Settings
from shapes import LLAMA_1B

TYPES = (
    "Q1_0 IQ1_S IQ1_M TQ1_0 TQ2_0 Q2_0 IQ2_XXS IQ2_XS IQ2_S Q2_K IQ3_XXS IQ3_S Q3_K NVFP4 F8_E4M3"
)


def comparisons(settings: Settings) -> Iterator[Comparison]:
    """All matrices of a file have one type. A peer that lacks it is left out."""
    models.WEIGHTS.mkdir(parents=True, exist_ok=True)
    path = models.WEIGHTS / "narrow.tmp"
    for name in settings.types or TYPES.split():
        write_in_one_type(LLAMA_1B, name, path)
        os.sync()  # Or the system would write it to disk meanwhile.
        benches = {peer: LlamaBench(line, path) for peer, line in settings.llama_benches.items()}
        rivals: Engines = {peer: bench for peer, bench in benches.items() if bench.runs()}
        rivals = rivals or {"llama.cpp": Engine("llama.cpp", path)}
        engines: Engines = {"anybit": Engine.anybit(path)}
        peers = measure(engines, settings.threads, (256, 32), settings.rounds, rivals)
        ours = peers.pop("anybit")
        path.unlink()
        for work, label, target in (("prefill", "prefill of 256", 1.3), ("decode", "decode", 1.1)):
            yield models.beside_best(ours, peers, work, f"{label}, {LLAMA_1B.name} {name}", target)

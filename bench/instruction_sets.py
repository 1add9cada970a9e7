"""Each instruction set of this CPU beside the best of the lesser ones. None may be slower."""

from collections.abc import Iterator
from statistics import median

import anybit
from comparison import Comparison
from models import WEIGHTS, Engine, Samples, measure
from shapes import LLAMA_1B, checkpoint

#: Two sets that are both bound by memory differ by about this much from run to run.
LEVEL = 0.95


def beside_lesser(samples: dict[str, Samples], work: str) -> Iterator[Comparison]:
    """`samples` has the best instruction set first."""
    names = list(samples)
    for place, name in enumerate(names[:-1]):
        rival = max(names[place + 1 :], key=lambda lesser: median(samples[lesser][work]))
        ours, theirs = samples[name][work], samples[rival][work]
        yield Comparison(f"{work} with {name}", f"with {rival}", "tokens/s", ours, theirs, LEVEL)


def comparisons(threads: int) -> Iterator[Comparison]:
    folder = checkpoint(LLAMA_1B, WEIGHTS)  # Too large for any cache.
    engines = {name: Engine("nf4", folder, name) for name in anybit.cpu_targets()}
    samples = measure(engines, threads, (16, 8), rounds=5)
    for work in ("decode", "prefill"):
        for comparison in beside_lesser(samples, work):
            yield comparison
            if comparison.ratio < LEVEL:
                print(f"SLOWER THAN A LESSER INSTRUCTION SET: {comparison.name}")

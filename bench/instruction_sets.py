"""Each instruction set of this CPU beside the best of the lesser ones. None may be slower."""

from collections.abc import Iterator
from statistics import median

import anybit
from comparison import Comparison
from engines import Engine, Engines, Samples, measure
from models import WEIGHTS, seeded_files
from settings import Settings
from shapes import LLAMA_1B, checkpoint

#: Two sets that are both bound by memory differ by about this much from run to run.
LEVEL = 0.95


def beside_lesser(samples: dict[str, Samples], work: str, kind: str) -> Iterator[Comparison]:
    """`samples` has the best instruction set first."""
    names = list(samples)
    for place, name in enumerate(names[:-1]):
        rival = max(names[place + 1 :], key=lambda lesser: median(samples[lesser][work]))
        ours, theirs = samples[name][work], samples[rival][work]
        label = f"{work} of {kind} with {name}"
        yield Comparison(label, f"with {rival}", "tokens/s", ours, theirs, LEVEL)


def comparisons(settings: Settings) -> Iterator[Comparison]:
    # Too large for any cache.
    models = {"NF4": checkpoint(LLAMA_1B, WEIGHTS)} | seeded_files(LLAMA_1B, ["Q4_0"])
    names = [name for name in anybit.cpu_targets() if name != "EMU128"]  # It would take minutes.
    for kind, model in models.items():
        engines: Engines = {name: Engine.anybit(model, name) for name in names}
        samples = measure(engines, settings.threads, (16, 8), rounds=3 if settings.short else 5)
        for work in ("decode", "prefill"):
            for comparison in beside_lesser(samples, work, kind):
                yield comparison
                if comparison.ratio.value < LEVEL:
                    print(f"SLOWER THAN A LESSER INSTRUCTION SET: {comparison.name}")

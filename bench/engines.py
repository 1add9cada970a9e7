"""The engines that run whole models, and timing them in turns."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anybit import _core
from comparison import Ratio
from llama_bench import LlamaBench, Timer
from worker import Worker

Samples = dict[str, list[float]]
_SPEEDS = ("prefill", "decode")
_FEWEST_ROUNDS = 3
_MARGIN = 0.05


@dataclass(frozen=True)
class Engine:
    """One that engine_worker.py runs."""

    kind: str
    model: Path
    #: For anybit. By default it is the best.
    instruction_set: str | None = None

    @classmethod
    def anybit(cls, model: Path, instruction_set: str | None = None, **options: Any) -> "Engine":
        return cls(json.dumps(options), model, instruction_set)

    def worker(self, threads: int, context: int) -> Worker:
        chosen = {"ANYBIT_CPU_TARGET": self.instruction_set} if self.instruction_set else {}
        arguments = (self.kind, self.model, threads, context)
        return Worker("engine_worker.py", *arguments, env=os.environ | chosen)

    @contextmanager
    def start(self, threads: int, prompt: int, new: int) -> Iterator[Timer]:
        with self.worker(threads, prompt + new) as worker:
            worker.ask(min(prompt, 256), min(new, 4))  # Waits for the load, and warms up.
            yield lambda: worker.ask(prompt, new)


@dataclass(frozen=True)
class MemoryRead:
    """Stands for an engine that generates as fast as the memory gives the model's file."""

    model: Path

    def start(self, _threads: int, _prompt: int, _new: int) -> AbstractContextManager[Timer]:
        size = self.model.stat().st_size
        return nullcontext(lambda: {"decode": _core.measure_cpu_limits()["read"] / size})


Engines = dict[str, Engine | LlamaBench | MemoryRead]


def _ratios(above: Samples, below: Samples) -> dict[str, Ratio]:
    return {work: Ratio.of(above[work], below[work]) for work in {*_SPEEDS} & {*above} & {*below}}


def _is_beaten(own: Samples, others: list[Samples]) -> bool:
    """Whether, in each work, one of the others is surely faster."""
    ratios = [ratio for other in others for ratio in _ratios(other, own).items()]
    lost = {work for work, (value, margin) in ratios if value > 1 + margin}
    return lost == {*_SPEEDS} & {*own}


def measure(
    engines: Engines,
    threads: int,
    tokens: tuple[int, int],
    rounds: int,
    peers: Engines | None = None,
) -> dict[str, Samples]:
    """By the engines' and the peers' names. `tokens` are the prompt's and the new.

    It ends before the last of the `rounds` once the first engine's ratio to each of the others is
    known within 5%. Only the best peers count, so one that is beaten takes no further turns.
    """
    running = engines | (peers or {})
    samples: dict[str, Samples] = {name: {} for name in running}
    first = samples[next(iter(engines))]
    with ExitStack() as stack:
        timers = {
            name: stack.enter_context(engine.start(threads, *tokens))
            for name, engine in running.items()
        }
        for done in range(1, rounds + 1):
            for name, timer in timers.items():
                for work, value in timer().items():
                    samples[name].setdefault(work, []).append(value)
            if done < _FEWEST_ROUNDS:
                continue
            rivals = [name for name in timers if name not in engines]
            for name in rivals:
                if _is_beaten(samples[name], [samples[other] for other in rivals]):
                    del timers[name]
            ratios = [ratio for name in timers for ratio in _ratios(first, samples[name]).values()]
            if all(ratio.margin <= _MARGIN for ratio in ratios):
                break
    return samples

"""The engines that run whole models, and timing them in turns."""

import json
import os
import shlex
import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from anybit import _core
from worker import Worker

#: Times a prompt of so many tokens, and then so many new ones.
Timer = Callable[[int, int], dict[str, float]]
Samples = dict[str, list[float]]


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
    def start(self, threads: int, context: int) -> Iterator[Timer]:
        with self.worker(threads, context) as worker:
            worker.ask(16, 4)  # Waits for the load, and warms up.
            yield worker.ask


@cache
def _takes_depth(command: str) -> bool:
    """llama.cpp has `-d` for generating after a prompt, and ik_llama.cpp `-gp`."""
    usage = subprocess.run([*shlex.split(command), "--help"], capture_output=True, check=False)
    return b"--n-depth" in usage.stdout


@dataclass(frozen=True)
class LlamaBench:
    """Any build of `llama-bench`, with its options. It loads the model anew for each round."""

    command: str
    model: Path

    def runs(self) -> bool:
        """Whether it takes the model."""
        words = [*shlex.split(self.command), "-m", str(self.model), "-p", "0", "-n", "1", "-r", "1"]
        return subprocess.run(words, capture_output=True, check=False).returncode == 0

    def start(self, threads: int, _context: int) -> AbstractContextManager[Timer]:
        def speeds(*options: object) -> list[float]:
            words = map(str, ["-m", self.model, "-t", threads, "-o", "json", *options])
            ran = subprocess.run(
                [*shlex.split(self.command), *words], capture_output=True, text=True, check=False
            )
            if ran.returncode != 0:
                raise SystemExit(f"{self.command} failed on {self.model}:\n{ran.stderr[-2000:]}")
            return [test["samples_ts"][-1] for test in json.loads(ran.stdout)]

        def time(prompt: int, new: int) -> dict[str, float]:
            if prompt <= 512:  # The first run warms up. It generates with no prompt before.
                prefill, decode = speeds("-p", prompt, "-n", new, "-r", 2)
            else:
                (prefill,) = speeds("-p", prompt, "-n", 0, "-r", 1)
                depth = ["-n", new, "-d", prompt]
                after = depth if _takes_depth(self.command) else ["-n", 0, "-gp", f"{prompt},{new}"]
                (decode,) = speeds("-p", 0, *after, "-r", 1)
            return {"prefill": prefill, "decode": decode}

        return nullcontext(time)


@dataclass(frozen=True)
class MemoryRead:
    """Stands for an engine that generates as fast as the memory gives the model's file."""

    model: Path

    def start(self, _threads: int, _context: int) -> AbstractContextManager[Timer]:
        size = self.model.stat().st_size
        return nullcontext(lambda *_: {"decode": _core.measure_cpu_limits()["read"] / size})


Engines = dict[str, Engine | LlamaBench | MemoryRead]


def measure(
    engines: Engines, threads: int, tokens: tuple[int, int], rounds: int
) -> dict[str, Samples]:
    """By the engines' names. `tokens` are the prompt's and the new."""
    samples: dict[str, Samples] = {name: {} for name in engines}
    with ExitStack() as stack:
        timers = {
            name: stack.enter_context(engine.start(threads, sum(tokens)))
            for name, engine in engines.items()
        }
        for _ in range(rounds):
            for name, timer in timers.items():
                for work, value in timer(*tokens).items():
                    samples[name].setdefault(work, []).append(value)
    return samples

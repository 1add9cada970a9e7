"""Any build of `llama-bench` as a peer that stays loaded, and runs only when it is its turn."""

import json
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

#: Gives a round's figures, by their work.
Timer = Callable[[], dict[str, float]]
_MOST_ROUNDS = 200
#: A longer prompt needs no run to warm up, and generation is timed after it.
_SHORT_PROMPT = 512


@contextmanager
def _in_turns(command: list[str], threads: int) -> Iterator[Callable[[], float]]:
    """Gives a function that runs the program's next test, for its tokens a second.

    The program repeats its tests for each number of threads in a list. Between two, it is stopped.
    """
    again = ["-t", ",".join([str(threads)] * _MOST_ROUNDS), "-o", "json"]
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            [*command, *again], stdout=subprocess.PIPE, stderr=errors, text=True
        ) as process,
    ):

        def next_test() -> float:
            assert process.stdout
            time.sleep(0.05)  # Lets another engine's threads stop spinning.
            resumed = time.perf_counter_ns()
            process.send_signal(signal.SIGCONT)
            nanoseconds = 0
            for line in process.stdout:
                name, _, value = line.strip().rstrip(",").partition(": ")
                if name == '"samples_ns"':
                    nanoseconds = json.loads(value)[-1]
                elif name == '"samples_ts"':
                    process.send_signal(signal.SIGSTOP)
                    if nanoseconds > time.perf_counter_ns() - resumed:
                        raise SystemExit(f"{command[0]} was stopped too late, amid a timed run")
                    return float(json.loads(value)[-1])
            status = process.wait()
            errors.seek(0)
            raise SystemExit(f"{shlex.join(command)} ended with {status}:\n{errors.read()[-2000:]}")

        process.send_signal(signal.SIGSTOP)
        try:
            yield next_test
        finally:
            process.kill()


@dataclass(frozen=True)
class LlamaBench:
    #: With its options.
    command: str
    model: Path

    def _words(self, *options: object) -> list[str]:
        return [*shlex.split(self.command), *map(str, ["-m", self.model, *options])]

    def runs(self) -> bool:
        """Whether it takes the model."""
        words = self._words("-p", 0, "-n", 1, "-r", 1)
        return subprocess.run(words, capture_output=True, check=False).returncode == 0

    def _after(self, prompt: int, new: int) -> list[object]:
        """llama.cpp has `-d` for generating after a prompt, and ik_llama.cpp `-gp`."""
        usage = subprocess.run(self._words("--help"), capture_output=True, check=False).stdout
        if b"--n-depth" in usage:
            return ["-n", new, "-d", prompt]
        return ["-n", 0, "-gp", f"{prompt},{new}"]

    @contextmanager
    def start(self, threads: int, prompt: int, new: int) -> Iterator[Timer]:
        with ExitStack() as stack:

            def tests(*options: object) -> Callable[[], float]:
                return stack.enter_context(_in_turns(self._words(*options), threads))

            if prompt <= _SHORT_PROMPT:  # The first of two runs warms up.
                both = tests("-p", prompt, "-n", new, "-r", 2)
                turns = dict.fromkeys(["prefill", "decode"] if new else ["prefill"], both)
            else:
                turns = {"prefill": tests("-p", prompt, "-n", 0, "-r", 1)}
                if new:
                    turns["decode"] = tests("-p", 0, *self._after(prompt, new), "-r", 1)
            yield lambda: {work: turn() for work, turn in turns.items()}

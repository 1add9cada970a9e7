"""`anybit train`, beside stock bitsandbytes with PEFT, beside a prompt, and beside its weights."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median

import adapter
import models
from anybit import _core, hub
from comparison import Comparison
from media import PROSE
from settings import Settings
from shapes import SMOLLM2_1_7B
from worker import Worker

TOKENS = 512


def _name_of(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def _beside_stock(settings: Settings, size: str, rounds: int) -> Comparison:
    with ExitStack() as stack:
        ours = stack.enter_context(
            Worker("training_worker.py", settings.threads, _name_of(size), TOKENS)
        )
        stock = {
            dtype: stack.enter_context(adapter.start(settings, stock=True))
            for dtype in ("f32", "bf16")
        }
        pairs: dict[str, list[tuple[float, float]]] = {dtype: [] for dtype in stock}
        for _ in range(rounds + 1):
            own = ours.ask("step")
            for dtype, worker in stock.items():
                pairs[dtype].append((own, worker.ask("ms", "qlora", dtype, size, 1, TOKENS)))
    best = min(pairs, key=lambda dtype: median(theirs for _, theirs in pairs[dtype][1:]))
    name = f"a step of {TOKENS} tokens, SmolLM2-{size} in NF4"
    return Comparison.of_pairs(name, f"bitsandbytes in {best}", "ms", pairs[best][1:], 4)


def _beside_prompt(settings: Settings) -> Comparison:
    file = models.seeded_files(SMOLLM2_1_7B, ["Q4_K_M"])["Q4_K_M"]
    with Worker("training_worker.py", settings.threads, file, TOKENS) as worker:
        pairs = [(worker.ask("step"), worker.ask("prompt")) for _ in range(7)]
    return Comparison.of_pairs(f"a step, {file.stem}", "the same prompt", "ms", pairs[1:], 1 / 3.5)


def _memory(settings: Settings) -> Comparison:
    """Of the whole command. For Linux."""
    folder = hub.resolve(_name_of("1.7B"))
    weights = _core.describe_model(folder, _core.ModelOptions("nf4", None, None, False, None))
    with tempfile.TemporaryDirectory() as out:
        words = [sys.executable, "-m", "anybit", "train", folder, PROSE, out, "--length", 2048]
        words += ["--steps", 2, "--threads", settings.threads]
        process = subprocess.Popen(list(map(str, words)), stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit("anybit train failed")
    pair = usage.ru_maxrss * 1024 / 1e6, weights["weight_bytes"] / 1e6 + 1000
    name = "peak memory, 2,048 tokens, SmolLM2-1.7B in NF4"
    return Comparison.of_pairs(name, "its weights and 1 GB", "MB", [pair], 1)


def comparisons(settings: Settings) -> Iterator[Comparison]:
    yield _beside_stock(settings, "135M", 7)
    yield _beside_stock(settings, "1.7B", 3)
    yield _beside_prompt(settings)
    if sys.platform == "linux":
        yield _memory(settings)

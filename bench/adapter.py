"""Unchanged bitsandbytes code, with the adapter and without."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import groupby

import anybit
from comparison import Comparison
from settings import Settings
from worker import Worker

# The name, the work as adapter_worker.py knows it, the target on AVX2, and the rounds. On other
# CPUs stock has other kernels, and the target is to be no slower.
WORK = [
    ("NF4 matmul, 1 row, f32", "linear nf4 f32 1", 20, 7),
    ("NF4 matmul, 1 row, bf16", "linear nf4 bf16 1", 30, 7),
    ("NF4 matmul, 1 row, bf16, nested scales", "linear nested bf16 1", 30, 7),
    ("NF4 matmul, 8 rows, f32", "linear nf4 f32 8", 10, 7),
    ("NF4 matmul, 8 rows, bf16", "linear nf4 bf16 8", 10, 7),
    ("NF4 matmul, 256 rows, f32", "linear nf4 f32 256", 1.7, 7),
    ("NF4 matmul, 256 rows, bf16", "linear nf4 bf16 256", 7, 5),
    ("quantize to NF4", "quantize", 15, 5),
    ("dequantize NF4, f32", "dequantize f32", 1, 7),
    ("dequantize NF4, bf16", "dequantize bf16", 1, 7),
    ("Linear8bitLt, 1 row", "linear int8 f32 1", 15, 7),
    ("Linear8bitLt, 256 rows", "linear int8 f32 256", 2, 7),
    ("AdamW step, 8-bit state", "adamw 8", 6, 7),
    ("AdamW step, 32-bit state", "adamw 32", 8, 7),
    ("generate 16 tokens, f32", "generate f32", 2.5, 5),
    ("generate 16 tokens, bf16", "generate bf16", 3, 5),
]
# The worker's arguments; then for each precision of `accelerate`, or "" without it, the target.
STEPS: dict[str, dict[str, float]] = {
    "f32 135M 1 128": {"": 1, "exact": 2.5, "fast": 2.5},
    "bf16 135M 1 128": {"": 1, "exact": 2.5},
    "f32 135M 4 512": {"exact": 1},
    "f32 360M 1 512": {"exact": 1},
    "f32 1.7B 1 512": {"exact": 1.5, "fast": 2},
}


def start(settings: Settings, *, stock: bool) -> Worker:
    env = os.environ | {"ANYBIT_DISABLE": str(int(stock)), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    return Worker("adapter_worker.py", settings.threads, env=env)


def comparisons(settings: Settings) -> Iterator[Comparison]:
    # Fresh processes for each kind of work: what an earlier one freed changes the cost of the large
    # temporaries of bitsandbytes severalfold.
    for _, group in groupby(WORK, lambda row: row[0].split(",")[0]):
        with start(settings, stock=False) as ours, start(settings, stock=True) as stock:
            for name, work, target, rounds in group:
                samples = [(ours.ask("ms", work), stock.ask("ms", work)) for _ in range(rounds + 1)]
                goal = target if anybit.cpu_targets()[0].startswith("AVX2") else 1
                yield Comparison.of_pairs(name, "bitsandbytes", "ms", samples[1:], goal)


def _steps(settings: Settings, work: str, targets: dict[str, float]) -> Iterator[Comparison]:
    with ExitStack() as stack:
        stock = stack.enter_context(start(settings, stock=True))
        ours = {kind: stack.enter_context(start(settings, stock=False)) for kind in targets}
        sides = [(stock, ""), *((worker, kind) for kind, worker in ours.items())]
        units = ["ms"] * (8 if work.endswith(" 128") else 3) + ["MB"] * (sys.platform == "linux")
        theirs, *others = zip(
            *([worker.ask(unit, "qlora", work, kind) for worker, kind in sides] for unit in units),
            strict=True,
        )
    for (kind, target), own in zip(targets.items(), others, strict=True):
        name = "QLoRA, {}, {}, {} x {}".format(*work.split()) + (kind and f", accelerate {kind}")
        pairs, timed = list(zip(own, theirs, strict=True)), units.count("ms")
        yield Comparison.of_pairs(f"{name}: first step", "bitsandbytes", "ms", pairs[:1], 1)
        yield Comparison.of_pairs(f"{name}: step", "bitsandbytes", "ms", pairs[1:timed], target)
        if kind and pairs[timed:]:
            goal = 2 if work.endswith("4 512") else 1
            yield Comparison.of_pairs(f"{name}: memory", "bitsandbytes", "MB", pairs[timed:], goal)


def finetuning(settings: Settings) -> Iterator[Comparison]:
    for work, targets in STEPS.items():
        yield from _steps(settings, work, targets)

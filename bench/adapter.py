"""Unchanged bitsandbytes code, with the adapter and without."""

import os
from collections.abc import Iterator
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
    ("NF4 matmul, 8 rows, f32", "linear nf4 f32 8", 10, 7),
    ("NF4 matmul, 8 rows, bf16", "linear nf4 bf16 8", 10, 7),
    ("NF4 matmul, 256 rows, f32", "linear nf4 f32 256", 1.7, 7),
    ("NF4 matmul, 256 rows, bf16", "linear nf4 bf16 256", 7, 5),
    ("quantize to NF4", "quantize", 15, 5),
    ("Linear8bitLt, 1 row", "linear int8 f32 1", 15, 7),
    ("Linear8bitLt, 256 rows", "linear int8 f32 256", 2, 7),
    ("AdamW step, 8-bit state", "adamw 8", 6, 7),
    ("AdamW step, 32-bit state", "adamw 32", 8, 7),
    ("generate 16 tokens, f32", "generate f32", 2.5, 5),
    ("generate 16 tokens, bf16", "generate bf16", 3, 5),
    ("QLoRA step, f32", "qlora f32", 1.15, 5),
    ("QLoRA step, bf16", "qlora bf16", 3, 3),
    ("QLoRA step, bf16 with accelerate", "qlora bf16 accelerated", 15, 3),
]


def comparisons(settings: Settings) -> Iterator[Comparison]:
    def start(disable: str) -> Worker:
        env = os.environ | {"ANYBIT_DISABLE": disable, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        return Worker("adapter_worker.py", settings.threads, env=env)

    # Fresh processes for each kind of work: what an earlier one freed changes the cost of the large
    # temporaries of bitsandbytes severalfold.
    for _, group in groupby(WORK, lambda row: row[0].split(",")[0]):
        with start("0") as ours, start("1") as stock:
            for name, work, target, rounds in group:
                samples = [
                    (ours.ask(work), stock.ask(work.removesuffix(" accelerated")))
                    for _ in range(rounds)
                ]
                goal = target if anybit.cpu_targets()[0].startswith("AVX2") else 1
                yield Comparison.of_pairs(name, "bitsandbytes", "ms", samples, goal)

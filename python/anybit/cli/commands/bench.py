"""Measure this machine's speed, beside what its memory and its arithmetic allow."""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import NamedTuple

import anybit
from anybit import _core
from anybit.cli.model_options import add_model_arguments, load_model, set_threads
from anybit.cli.output import format_table
from anybit.system.terminal import say

_LIMITS = {
    "read": ("memory read", "GB/s"),
    "float": ("float32 multiply-adds", "G/s"),
    "integer": ("16-bit multiply-adds", "G/s"),
    "byte": ("8-bit multiply-adds", "G/s"),
}
_LIMIT_OF = {"exact": "float", "fast": "integer", "fastest": "byte"}
_SIDE = 4096


class Result(NamedTuple):
    work: str
    value: float
    unit: str
    #: The limit that bounds it, and how many bytes or multiply-adds a second it reached.
    limit: str
    rate: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, without_model="matrices of random weights")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _seconds(work: Callable[[], object]) -> float:
    """The median of at least three runs, over about a second."""
    samples: list[float] = []
    while len(samples) < 3 or sum(samples) < 1:
        start = time.perf_counter()
        work()
        samples.append(time.perf_counter() - start)
    return median(samples)


def _time_products(precision: anybit.Precision) -> Iterator[Result]:
    name = f"NF4 {_SIDE} x {_SIDE}"
    # One row meets so many weights that they come from memory, and not from cache.
    one, stored = _core.time_product(_SIDE, 1, precision, 300_000_000)
    many, _ = _core.time_product(_SIDE, 256, precision, 0)
    yield Result(f"{name}, 1 row", 1000 * one, "ms", "read", stored / one)
    limit = _LIMIT_OF[precision]
    yield Result(f"{name}, 256 rows", 1000 * many, "ms", limit, 256 * _SIDE**2 / many)


def _time_model(args: argparse.Namespace) -> Iterator[Result]:
    before = anybit.get_active_memory()
    model = load_model(args)
    weight_bytes = anybit.get_active_memory() - before
    length = min(256, max(model.context_length // 2, 1))
    prompt = [i * 7919 % model.vocab_size for i in range(length)]
    session = model.session()

    def feed(tokens: list[int], after: int) -> None:
        session.rewind(after)
        session.feed(tokens)

    speed = length / _seconds(lambda: feed(prompt, 0))
    limit = "float" if model.quant == "none" else _LIMIT_OF[model.precision]
    yield Result(f"prompt of {length}", speed, "tokens/s", limit, speed * model.weights_per_token)
    speed = 1 / _seconds(lambda: feed(prompt[:1], length - 1))
    yield Result("generation", speed, "tokens/s", "read", speed * weight_bytes)


def main(args: argparse.Namespace) -> int:
    set_threads(args)
    if args.model is None and (
        args.quant not in (None, "auto", "nf4") or args.adapter or args.backend
    ):
        raise anybit.InvalidArgument("--quant, --adapter and --backend need a MODEL")
    precision: anybit.Precision = args.precision or "fast"
    results = list(_time_products(precision) if args.model is None else _time_model(args))
    limits = _core.measure_cpu_limits()
    if args.json:
        shares = [r._asdict() | {"share": r.rate / limits[r.limit]} for r in results]
        say(json.dumps({"cpu": _core.host_runtime(), "limits": limits, "results": shares}))
        return 0
    rows = [[name, f"{limits[key] / 1e9:.1f} {unit}", ""] for key, (name, unit) in _LIMITS.items()]
    rows.append(["", "", ""])
    for work, value, unit, limit, rate in results:
        share = f"{rate / limits[limit]:.0%} of the {_LIMITS[limit][0]}"
        rows.append([work, f"{value:.4g} {unit}", share])
    say(f"{_core.host_runtime()}\n\n{format_table(rows)}")
    return 0

"""Show the backends, instruction sets and memory of this machine."""

import argparse
import json

import anybit
from anybit.cli.process_memory import format_bytes

_CAPABILITIES = ("tensor", "token", "cache", "portable_state")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def main(args: argparse.Namespace) -> int:
    backends = anybit.backends()
    default = next(backend for backend in backends if backend["default"])
    memory = {
        "active": anybit.get_active_memory(),
        "cache": anybit.get_cache_memory(),
        "peak": anybit.get_peak_memory(),
        "limit": anybit.get_memory_limit(),
    }
    if args.json:
        report = {
            "version": anybit.__version__,
            "default_backend": default["name"],
            "backends": backends,
            "cpu_targets": anybit.cpu_targets(),
            "threads": anybit.get_num_threads(),
            "memory": memory,
        }
        print(json.dumps(report))
        return 0

    _print_table(
        [
            ["anybit", anybit.__version__],
            ["default backend", default["runtime"]],
            ["instruction sets", ", ".join(anybit.cpu_targets())],
            ["memory", ", ".join(f"{key} {format_bytes(size)}" for key, size in memory.items())],
        ]
    )
    print()
    rows = [["backend", *(name.replace("_", " ") for name in _CAPABILITIES), "runtime"]]
    for backend in backends:
        marks = ["yes" if backend.get(name) else "no" for name in _CAPABILITIES]
        rows.append([backend["name"], *marks, backend["runtime"]])
    _print_table(rows)
    return 0

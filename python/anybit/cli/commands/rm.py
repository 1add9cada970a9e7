"""Remove models from the hub's cache."""

import argparse
import json
from collections.abc import Callable
from functools import partial

import anybit
from anybit.hub import catalog, removal
from anybit.system.terminal import format_bytes, say, tell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="+", help="as `anybit list` names it")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _removal(name: str) -> Callable[[], int]:
    """Only its whole name removes a model."""
    if model := catalog.find(name):
        return partial(removal.remove, model)
    if parts := catalog.unfinished().get(name):
        return partial(removal.remove_unfinished, name, parts)
    advice = catalog.suggestion(name) or "see `anybit list --all`"
    raise anybit.InvalidArgument(f"no model is named {name}; {advice}")


def main(args: argparse.Namespace) -> int:
    removed = []
    for name, remove in {name: _removal(name) for name in args.models}.items():
        removed.append({"name": name, "freed": (freed := remove())})
        tell(f"removed {name}, which frees {format_bytes(freed)}")
    if args.json:
        say(json.dumps({"removed": removed}))
    return 0

"""Remove models from the hub's cache."""

import argparse
import json

import anybit
from anybit.hub import catalog, removal
from anybit.system.terminal import format_bytes, say, tell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="+", help="as `anybit list` names it")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _find(name: str) -> catalog.Listed:
    """Only its whole name removes a model."""
    if model := catalog.find(name):
        return model
    near = catalog.matching(name, [one.name for one in catalog.scan()])
    advice = f"did you mean {' or '.join(near)}?" if near else "see `anybit list --all`"
    raise anybit.InvalidArgument(f"no model is named {name}; {advice}")


def main(args: argparse.Namespace) -> int:
    removed = []
    for model in dict.fromkeys(map(_find, args.models)):
        freed = removal.remove(model)
        removed.append({"name": model.name, "freed": freed})
        shared = "; the rest belongs to another revision too" if freed < model.size else ""
        tell(f"removed {model.name}, which frees {format_bytes(freed)}{shared}")
    if args.json:
        say(json.dumps({"removed": removed}))
    return 0

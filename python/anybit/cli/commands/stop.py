"""Unload a model from your servers, once it has finished its answers."""

import argparse
import json

import anybit
from anybit.hub import catalog
from anybit.system.own_servers import Declined, own_servers
from anybit.system.terminal import say, tell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="as `anybit ps` names it")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    loaded = [(server, model) for server, models in own_servers() for model in models]
    names = catalog.matching(args.model, {model["name"] for _, model in loaded})
    if len(names) != 1:
        known = ", ".join(names or sorted({model["name"] for _, model in loaded})) or "none"
        fault = "is ambiguous" if names else "is not loaded"
        raise anybit.InvalidArgument(f"{args.model} {fault}; your servers have: {known}")
    for server, model in (pair for pair in loaded if pair[1]["name"] in names):
        try:
            server.ask("/api/generate", {"model": model["name"], "keep_alive": 0})
        except Declined as error:
            raise anybit.Error(f"cannot stop {model['name']}: {error}") from None
        if model["requests"]:
            tell(f"{model['name']} finishes its answers first")
    if args.json:
        say(json.dumps({"stopped": names}))
    return 0

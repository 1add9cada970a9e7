"""List the models in the hub's cache, and in Ollama's and LM Studio's folders."""

import argparse
import json
from datetime import datetime
from typing import TYPE_CHECKING, Any

from anybit.cli.output import format_table
from anybit.hub import catalog
from anybit.system.terminal import format_bytes, say, tell

if TYPE_CHECKING:
    from anybit.host.offers import Offer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="also those that cannot run, and why")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _describe(offer: "Offer") -> dict[str, Any]:
    named = offer.named
    return {
        "name": named.name,
        "size": named.size,
        "task": None if offer.fault else offer.report["task"],
        "quant": None if offer.fault else offer.quantization,
        "source": named.source,
        "modified": int(named.modified),
        "path": str(named.path),
        "base": None if named is offer.model else offer.model.name,
        "fault": offer.fault,
    }


def main(args: argparse.Namespace) -> int:
    from anybit.host.offers import on_this_machine

    found = list(map(_describe, on_this_machine({}).values()))
    shown = [model for model in found if args.all or not model["fault"]]
    if args.json:
        say(json.dumps({"models": shown}))
        return 0
    rows = [["name", "size", "from", "modified", "for"]]
    for model in shown:
        use = (
            f"{model['task']}, as an adapter of {model['base']}" if model["base"] else model["task"]
        )
        use = f"nothing: {model['fault']}" if model["fault"] else use
        day = f"{datetime.fromtimestamp(model['modified']):%Y-%m-%d}"
        rows.append([model["name"], format_bytes(model["size"]), model["source"], day, use])
    if shown:
        say(format_table(rows))
    elif not found:
        tell("there are no models yet; try `anybit pull HuggingFaceTB/SmolLM2-135M-Instruct`")
    for name, parts in catalog.unfinished().items():
        size = format_bytes(sum(part.stat().st_size for part in parts))
        tell(f"a download from {name} has stopped at {size}; pull it again, or `anybit rm {name}`")
    if hidden := len(found) - len(shown):
        tell(f"{hidden} more cannot run; --all says why")
    return 0

"""List the models that your servers have loaded."""

import argparse
import json
from datetime import datetime, timezone
from typing import Any

from anybit.cli.output import format_table
from anybit.system.own_servers import own_servers
from anybit.system.terminal import format_bytes, say, tell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _until(model: dict[str, Any]) -> str:
    end = datetime.fromisoformat(model["expires_at"].replace("Z", "+00:00"))
    days = (end - datetime.now(timezone.utc)).days
    return "for ever" if days > 36500 else f"{end.astimezone():{'%Y-%m-%d' if days > 0 else '%X'}}"


def main(args: argparse.Namespace) -> int:
    servers = list(own_servers())
    models = [one | {"pid": int(server.path.stem)} for server, loaded in servers for one in loaded]
    if args.json:
        say(json.dumps({"servers": len(servers), "models": models}))
    elif not models:
        tell("no model is loaded" if servers else "you run no server; `anybit serve` starts one")
    else:
        rows = [["name", "memory", "context", "requests", "until", "process"]]
        for one in models:
            figures = [
                format_bytes(one["size"]),
                f"{one['context_length']:,}",
                str(one["requests"]),
            ]
            rows.append([one["name"], *figures, _until(one), str(one["pid"])])
        say(format_table(rows))
    return 0

"""List or clear the prompts that are cached on disk."""

import argparse
import json
from datetime import datetime

import anybit
from anybit.cli.cache_options import add_folder_argument, cache_folder
from anybit.cli.output import format_table
from anybit.system.terminal import format_bytes, say, tell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", type=str.lower, choices=["list", "clear"])
    add_folder_argument(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    folder = cache_folder(args)
    cache = anybit.PrefixCache(folder, memory_bytes=0)
    entries = cache.entries()
    size = sum(entry["bytes"] for entry in entries)
    if args.action == "clear":
        cache.clear()
    if args.json:
        say(json.dumps({"folder": str(folder), "bytes": size, "entries": entries}))
    elif args.action == "clear":
        tell(f"removed {format_bytes(size)} from {folder}")
    else:
        rows = [["model", "tokens", "size", "last used"]]
        for entry in entries:
            time = f"{datetime.fromtimestamp(entry['last_used']):%Y-%m-%d %H:%M}"
            rows.append(
                [entry["model"], f"{entry['tokens']:,}", format_bytes(entry["bytes"]), time]
            )
        if entries:
            say(format_table(rows))
        tell(f"{format_bytes(size) if entries else 'nothing'} in {folder}")
    return 0

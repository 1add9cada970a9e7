"""Download a model from the Hugging Face hub, or bring it up to date."""

import argparse
import json

from anybit import hub
from anybit.system.terminal import format_bytes, say, tell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a hub id, or owner/repo:Q4_K_M for one GGUF file"
    )
    parser.add_argument("--revision", metavar="REV", help="a branch, tag or commit")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    model = hub.pull(args.model, args.revision, progress=True)
    if args.json:
        say(json.dumps({"name": model.name, "size": model.size, "path": str(model.path)}))
    else:
        tell(f"{model.name} is on this machine ({format_bytes(model.size)})")
    return 0

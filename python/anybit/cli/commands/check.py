"""Hold a backend against the reference kernels, and the CPU to the bits of all others."""

import argparse
import json

from anybit import _core
from anybit.system.terminal import say


def _seed(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**64):
        raise argparse.ArgumentTypeError(f"must be a whole number below 2^64, not {text}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "backend",
        nargs="?",
        metavar="BACKEND_OR_PATH",
        help="a backend that `anybit info` lists, or a plug-in's file (default: cpu)",
    )
    what.add_argument("--list", action="store_true", help="list each op's inputs and attributes")
    parser.add_argument(
        "--op",
        action="append",
        default=[],
        metavar="NAME",
        help="only this op, or `digests`; may be repeated",
    )
    parser.add_argument("--seed", type=_seed, default=1, metavar="N", help="default: %(default)s")
    parser.add_argument("--time", action="store_true", help="also time large products beside cpu")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    if args.list:
        ops = _core.describe_ops()
        say(json.dumps({"ops": ops.splitlines()}) if args.json else ops)
        return 0
    report, text = _core.check_backend(args.backend or "cpu", args.op, args.seed, args.time)
    say(json.dumps(report) if args.json else text)
    return 0 if report["ok"] else 1

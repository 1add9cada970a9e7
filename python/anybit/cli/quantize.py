"""Write a quantized checkpoint that anybit and transformers load."""

import argparse
import json
from typing import get_args

import anybit
from anybit.choices import StoredQuant
from anybit.cli.model_options import (
    add_source_arguments,
    add_threads_argument,
    set_threads,
    source_options,
)
from anybit.files import expand
from anybit.terminal import format_bytes, say, tell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint folder, or a hub id")
    parser.add_argument("out", metavar="OUT", help="a new folder")
    parser.add_argument(
        "--quant",
        type=str.lower,
        choices=get_args(StoredQuant),
        default="nf4",
        help="default: nf4",
    )
    parser.add_argument(
        "--double-quant", action="store_true", help="store the scales of 4-bit weights in 8 bits"
    )
    add_source_arguments(parser)
    add_threads_argument(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    set_threads(args)
    anybit.quantize(
        args.model,
        args.out,
        quant=args.quant,
        double_quant=args.double_quant,
        progress=True,
        **source_options(args),
    )
    size = (expand(args.out) / "model.safetensors").stat().st_size
    if args.json:
        say(json.dumps({"folder": str(expand(args.out)), "quant": args.quant, "bytes": size}))
    else:
        tell(f"wrote {args.out}: {args.quant}, {format_bytes(size)}")
    return 0

"""Write a quantized checkpoint that anybit and transformers load."""

import argparse
import json
import sys

import anybit
from anybit.cli.model_options import add_threads_argument, set_threads
from anybit.cli.output import format_bytes
from anybit.files import expand


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint folder, or a hub id")
    parser.add_argument("out", metavar="OUT", help="a new folder")
    parser.add_argument(
        "--quant",
        type=str.lower,
        choices=["nf4", "fp4", "int8"],
        default="nf4",
        help="default: nf4",
    )
    parser.add_argument(
        "--double-quant", action="store_true", help="store the scales of 4-bit weights in 8 bits"
    )
    add_threads_argument(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    set_threads(args)
    anybit.quantize(
        args.model, args.out, quant=args.quant, double_quant=args.double_quant, progress=True
    )
    size = (expand(args.out) / "model.safetensors").stat().st_size
    if args.json:
        print(json.dumps({"folder": str(expand(args.out)), "quant": args.quant, "bytes": size}))
    else:
        print(f"wrote {args.out}: {args.quant}, {format_bytes(size)}", file=sys.stderr)
    return 0

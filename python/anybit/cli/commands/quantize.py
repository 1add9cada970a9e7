"""Write a quantized checkpoint for transformers, or a GGUF file for llama.cpp."""

import argparse
import json
from dataclasses import asdict
from typing import get_args

import anybit
from anybit.choices import StoredQuant
from anybit.cli.documents import file_argument
from anybit.cli.model_options import (
    add_source_arguments,
    add_threads_argument,
    between,
    set_threads,
    source_options,
)
from anybit.quantizing import DEFAULT_BITS, is_gguf
from anybit.quantizing.calibration import DEFAULT_TOKENS
from anybit.system.documents import read_document
from anybit.system.files import expand
from anybit.system.terminal import format_bytes, say, tell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint folder, or a hub id")
    parser.add_argument("out", metavar="OUT", help="a new folder, or a new file that ends in .gguf")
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
    parser.add_argument("--adapter", help="a LoRA adapter to merge first")
    group = parser.add_argument_group("tuning")
    group.add_argument(
        "--tune",
        action="store_true",
        help="choose the scales and codes that change the model least",
    )
    group.add_argument(
        "--bits",
        type=float,
        metavar="B",
        help=f"a GGUF file's size, for each weight (default: {DEFAULT_BITS:g})",
    )
    group.add_argument(
        "--calibration",
        metavar="FILE",
        help="the text to tune on (default: the model writes its own)",
    )
    group.add_argument(
        "--calibration-tokens",
        type=between(1, 2**24),
        default=DEFAULT_TOKENS,
        metavar="N",
        help="how much of it is used (default: %(default)s)",
    )
    add_source_arguments(parser)
    add_threads_argument(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    set_threads(args)
    made = anybit.quantize(
        args.model,
        args.out,
        quant=args.quant,
        double_quant=args.double_quant,
        tune=args.tune,
        bits=args.bits,
        calibration=None
        if args.calibration is None
        else read_document(file_argument(args.calibration)),
        calibration_tokens=args.calibration_tokens,
        adapter=args.adapter,
        progress=True,
        **source_options(args),
    )
    place, quant = ("file", "gguf") if is_gguf(args.out) else ("folder", args.quant)
    if args.json:
        figures = {"bytes": made.bytes} if made.kl is None else asdict(made)
        say(json.dumps({place: str(expand(args.out)), "quant": quant, **figures}))
        return 0
    size = f"{format_bytes(made.bytes)}, {made.bits_per_weight:.2f} bits for each weight"
    tell(f"wrote {args.out}: {quant}, {size}")
    if made.kl is not None:
        tell(f"on held-out text: KL divergence {made.kl:.4f}, the same top token {made.top1:.1%}")
    return 0

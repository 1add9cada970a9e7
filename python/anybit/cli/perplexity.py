"""Measure how well a model predicts a text. Lower is better."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

import anybit
from anybit.cli.model_options import add_model_arguments, load_model
from anybit.files import read_standard_input, read_text
from anybit.model import DEFAULT_WINDOW


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("file", metavar="FILE", help="a text file, or - to read standard input")
    parser.add_argument(
        "--window",
        type=int,
        metavar="N",
        help=f"tokens read at a time (default: {DEFAULT_WINDOW}, or the context length if less)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    source = "standard input" if args.file == "-" else args.file
    text = read_standard_input() if args.file == "-" else read_text(Path(source))
    if not text.strip():
        raise anybit.InvalidArgument(f"{source} has no text")
    model = load_model(args)
    result = model.perplexity(text, window=args.window, progress=True)
    if args.json:
        print(json.dumps({**asdict(result), "quant": model.quant, "precision": model.precision}))
    else:
        print(
            f"perplexity {result.perplexity:.4f} over {result.tokens} tokens "
            f"({model.quant}, {model.precision})"
        )
    return 0

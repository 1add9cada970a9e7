"""Measure how well a model predicts a text. Lower is better."""

import argparse
import json
from dataclasses import asdict

import anybit
from anybit.cli.documents import file_argument
from anybit.cli.model_options import add_model_arguments, load_model
from anybit.llm.model import DEFAULT_WINDOW
from anybit.system.documents import read_document
from anybit.system.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "file", type=file_argument, metavar="FILE", help="a text file, or - to read standard input"
    )
    parser.add_argument(
        "--window",
        type=int,
        metavar="N",
        help=f"tokens read at a time (default: {DEFAULT_WINDOW}, or the context length if less)",
    )
    parser.add_argument(
        "--against",
        metavar="BASE",
        help="also measure how far the predictions are from those of this model, as it is stored",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    text = read_document(args.file)
    model = load_model(args)
    base = None
    if args.against is not None:
        alike = {name: getattr(args, name) for name in ("precision", "long_context", "backend")}
        base = anybit.load(args.against, quant="none", cache=False, progress=True, **alike)
    result = model.perplexity(text, window=args.window, against=base, progress=True)
    if args.json:
        figures = {name: value for name, value in asdict(result).items() if value is not None}
        say(json.dumps({**figures, "quant": model.quant, "precision": model.precision}))
    else:
        say(
            f"perplexity {result.perplexity:.4f} over {result.tokens} tokens "
            f"({model.quant}, {model.precision})"
        )
        if base:
            say(f"KL divergence {result.kl:.4f}; the same top token {result.top1:.1%} of the time")
    return 0

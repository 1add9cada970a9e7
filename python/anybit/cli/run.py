"""Generate text from a prompt."""

import argparse
import json
import sys

import anybit
from anybit.cli.cache_options import add_cache_arguments, open_cache, print_cache_notes
from anybit.cli.explain import CopyMeter, format_explanation
from anybit.cli.generation_options import add_generation_arguments, report, start, stream, summary
from anybit.cli.model_options import add_model_arguments, load_model
from anybit.files import decode_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="the text, or - to read standard input")
    add_generation_arguments(parser, raw=True)
    add_cache_arguments(parser)


def _read_prompt(argument: str) -> str:
    if argument == "-":
        argument = decode_text(sys.stdin.buffer.read(), "standard input").removesuffix("\n")
    if not argument.strip():
        raise anybit.InvalidArgument("the prompt is empty")
    return argument


def main(args: argparse.Namespace) -> int:
    prompt = _read_prompt(args.prompt)
    meter = CopyMeter()
    model = load_model(args, open_cache(args))
    meter.end_phase("loading")
    generation = start(model, prompt, args)
    meter.end_phase("prompt")
    if args.json:
        generation.finish()
    else:
        stream(generation)
    meter.end_phase("output")
    print_cache_notes(model)
    if args.json:
        extra = {"placements": model.placements, "copied": meter.phases} if args.explain else {}
        print(json.dumps({**report(model, generation), **extra}))
        return 0
    if args.explain:
        print(f"\n{format_explanation(model, meter)}\n", file=sys.stderr)
    print(summary(model, generation), file=sys.stderr)
    return 0

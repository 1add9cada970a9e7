"""Generate text from a prompt."""

import argparse

import anybit
from anybit.cli.answers import show_answer
from anybit.cli.cache_options import add_cache_arguments, open_cache
from anybit.cli.explain import CopyMeter
from anybit.cli.generation_options import add_generation_arguments, start
from anybit.cli.model_options import add_model_arguments, load_model
from anybit.files import read_standard_input


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="the text, or - to read standard input")
    add_generation_arguments(parser, raw=True)
    add_cache_arguments(parser)


def _read_prompt(argument: str) -> str:
    if argument == "-":
        argument = read_standard_input().removesuffix("\n")
    if not argument.strip():
        raise anybit.InvalidArgument("the prompt is empty")
    return argument


def main(args: argparse.Namespace) -> int:
    prompt = _read_prompt(args.prompt)
    meter = CopyMeter()
    model = load_model(args, open_cache(args))
    meter.end_phase("loading")
    show_answer(model, start(model, prompt, args), args, meter)
    return 0

"""Generate text from a prompt."""

import argparse
from typing import Any

import anybit
from anybit.cli import documents
from anybit.cli.answerer import Answerer
from anybit.cli.answers import show_answer
from anybit.cli.attachments import add_attachment_arguments, content_of, read_attachments
from anybit.cli.cache_options import add_cache_arguments
from anybit.cli.generation_options import add_generation_arguments
from anybit.cli.model_options import add_model_arguments
from anybit.system.files import read_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    prompt = parser.add_argument(
        "prompt",
        metavar="PROMPT",
        help="the text, or - to read standard input; optional with --file",
    )
    prompt.required = False  # With nargs="?", it could not follow an option.
    add_attachment_arguments(parser, "the prompt")
    add_generation_arguments(parser, once=True)
    add_cache_arguments(parser)


def _read_prompt(args: argparse.Namespace) -> str | list[dict[str, Any]]:
    if args.prompt is None and not args.file:
        raise anybit.InvalidArgument(
            "give a PROMPT, - to read standard input, or --file; or use `anybit chat`"
        )
    if args.prompt == "-" and None in args.file:
        raise anybit.InvalidArgument("standard input can be read only once")
    own = read_text(None).removesuffix("\n") if args.prompt == "-" else args.prompt
    prompt = content_of([*read_attachments(args.file, args), *filter(None, [own])])
    if isinstance(prompt, str) and not prompt.strip():
        raise anybit.InvalidArgument("the prompt is empty")
    return prompt


def main(args: argparse.Namespace) -> int:
    prompt = _read_prompt(args)
    answerer = Answerer(args, converses=False)
    messages = [{"role": "user", "content": prompt}]
    messages += [{"role": "assistant", "content": args.begun}] * (args.begun is not None)
    is_plain = isinstance(prompt, str) and args.begun is None
    show_answer(answerer, answerer.generate(prompt if is_plain else messages))
    documents.note_unread_input()
    return 0

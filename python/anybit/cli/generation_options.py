"""The options of the commands that generate text."""

import argparse
from collections.abc import Sequence
from typing import Any

import anybit
from anybit.chat_template import Message
from anybit.files import expand, parse_object, read_text
from anybit.model import DEFAULT_MAX_TOKENS


def _template_args(text: str) -> dict[str, Any]:
    try:
        if text.startswith("@"):
            return parse_object(read_text(expand(text[1:])), text[1:])
        return parse_object(text, "the text")
    except anybit.Error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _add_template_arguments(parser: argparse.ArgumentParser, *, once: bool) -> None:
    group = parser.add_argument_group("chat template")
    form = group.add_mutually_exclusive_group()
    if once:
        form.add_argument("--raw", action="store_true", help="do not apply the chat template")
        group.add_argument(
            "--continue", dest="begun", metavar="TEXT", help="the answer's beginning, to go on from"
        )
    else:
        parser.set_defaults(raw=False, begun=None)
    form.add_argument("--system", metavar="TEXT", help="a system prompt")
    group.add_argument("--template", metavar="NAME", help="which one, if the model has several")
    group.add_argument(
        "--template-args",
        type=_template_args,
        metavar="JSON",
        help='its variables, such as {"enable_thinking": false}; or @FILE to read them',
    )
    group.add_argument(
        "--parse-special",
        action="store_true",
        help="read a special token's spelling in a message as that token, and not as text",
    )


def add_generation_arguments(parser: argparse.ArgumentParser, *, once: bool) -> None:
    """`once` is for a command that gives one answer."""
    _add_template_arguments(parser, once=once)
    group = parser.add_argument_group("generation")
    group.add_argument(
        "--max-tokens",
        type=int,
        default=DEFAULT_MAX_TOKENS,
        metavar="N",
        help="default: %(default)s",
    )
    group.add_argument(
        "--temperature",
        type=float,
        metavar="T",
        help="0 is greedy (default: 0, or 1 with --top-k or --top-p)",
    )
    group.add_argument("--top-k", type=int, default=0, metavar="K", help="keep the K likeliest")
    group.add_argument(
        "--top-p", type=float, default=1.0, metavar="P", help="keep the likeliest that add up to P"
    )
    group.add_argument("--seed", type=int, metavar="N", help="for sampling (default: random)")
    parser.add_argument("--json", action="store_true", help="print each answer as one JSON object")
    parser.add_argument(
        "--explain", action="store_true", help="show which backend ran what, and the bytes copied"
    )


def template_options(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "template": args.template,
        "template_args": args.template_args,
        "continue_final_message": args.begun is not None,
        "parse_special": args.parse_special,
    }


def start(
    model: anybit.Model,
    prompt: str | Sequence[Message],
    args: argparse.Namespace,
    session: anybit.Session | None = None,
) -> anybit.Generation:
    return model.generate(
        prompt,
        system=args.system,
        raw=args.raw,
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
        session=session,
        progress=True,
        **template_options(args),
    )

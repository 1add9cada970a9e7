"""The options of the commands that generate text."""

import argparse
from collections.abc import Sequence

import anybit
from anybit.chat_template import Message
from anybit.model import DEFAULT_MAX_TOKENS


def add_generation_arguments(parser: argparse.ArgumentParser, *, raw: bool) -> None:
    group = parser.add_argument_group("generation")
    form = group.add_mutually_exclusive_group()
    if raw:
        form.add_argument("--raw", action="store_true", help="do not apply the chat template")
    form.add_argument("--system", metavar="TEXT", help="a system prompt")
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


def start(
    model: anybit.Model,
    prompt: str | Sequence[Message],
    args: argparse.Namespace,
    session: anybit.Session | None = None,
) -> anybit.Generation:
    return model.generate(
        prompt,
        system=args.system,
        raw=getattr(args, "raw", False),
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
        session=session,
        progress=True,
    )

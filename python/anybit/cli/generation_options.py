"""The options of the commands that generate text."""

import argparse
from collections.abc import Callable
from typing import Any, TypeVar

import anybit
from anybit.cli.model_options import add_speculation_arguments
from anybit.llm.options import DEFAULT_MAX_TOKENS
from anybit.system.files import expand, parse_object, read_text

T = TypeVar("T")
#: The options of `anybit.Options` that have a flag of the same name.
_SAME = """system raw template template_args parse_special stop temperature top_k top_p
    min_p repetition_penalty presence_penalty frequency_penalty seed model_defaults logprobs schema
    regex choices grammar tools tool_choice reasoning_budget""".split()  # noqa: SIM905


def _reported(read: Callable[[str], T]) -> Callable[[str], T]:
    def argument(text: str) -> T:
        try:
            return read(text)
        except anybit.Error as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return argument


def _text_file(name: str) -> str:
    return read_text(expand(name))


def _json_file(name: str) -> dict[str, Any]:
    return parse_object(_text_file(name), name)


def _tools_file(name: str) -> Any:
    """A list, or an object that has one under `tools`."""
    text = _text_file(name)
    listed = parse_object(f'{{"tools": {text}}}' if text.lstrip().startswith("[") else text, name)
    return listed.get("tools", [listed])


def _template_args(text: str) -> dict[str, Any]:
    return _json_file(text[1:]) if text.startswith("@") else parse_object(text, "the text")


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
        type=_reported(_template_args),
        metavar="JSON",
        help='its variables, such as {"enable_thinking": false}; or @FILE to read them',
    )
    group.add_argument(
        "--parse-special",
        action="store_true",
        help="read a special token's spelling in a message as that token, and not as text",
    )


def _add_tool_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("tools and reasoning")
    group.add_argument(
        "--tools",
        type=_reported(_tools_file),
        metavar="FILE",
        help="a JSON list of functions that the model may call",
    )
    group.add_argument(
        "--tool-choice", metavar="NAME", help="auto, none, required, or a tool (default: auto)"
    )
    group.add_argument(
        "--reasoning-budget", type=int, metavar="N", help="end the reasoning after so many tokens"
    )


def _add_form_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the answer's form").add_mutually_exclusive_group()
    group.add_argument(
        "--schema", type=_reported(_json_file), metavar="FILE", help="JSON that fits this schema"
    )
    group.add_argument("--regex", metavar="PATTERN", help="text that matches this")
    group.add_argument(
        "--choice", dest="choices", action="append", metavar="TEXT", help="repeat for each choice"
    )
    group.add_argument(
        "--grammar", type=_reported(_text_file), metavar="FILE", help="in Lark or GBNF"
    )


def add_generation_arguments(parser: argparse.ArgumentParser, *, once: bool) -> None:
    """`once` is for a command that gives one answer."""
    _add_template_arguments(parser, once=once)
    group = parser.add_argument_group("generation")
    group.add_argument(
        "--max-tokens",
        type=int,
        default=DEFAULT_MAX_TOKENS if once else None,
        metavar="N",
        help="default: %(default)s" if once else "default: no limit",
    )
    group.add_argument(
        "--temperature",
        type=float,
        metavar="T",
        help="0 is greedy (default: "
        + ("0, or 1 with --top-k, --top-p or --min-p)" if once else "the model's own)"),
    )
    group.add_argument("--top-k", type=int, metavar="K", help="keep the K likeliest")
    for flag, meaning in {
        "--top-p": "keep the likeliest that add up to X",
        "--min-p": "keep those that are X times as likely as the likeliest",
        "--repetition-penalty": "above 1, against the tokens of the prompt and the answer",
        "--presence-penalty": "against the tokens of the answer",
        "--frequency-penalty": "the same, for each time that they are there",
    }.items():
        group.add_argument(flag, type=float, metavar="X", help=meaning)
    group.add_argument("--seed", type=int, metavar="N", help="for sampling (default: random)")
    group.add_argument(
        "--model-defaults",
        action=argparse.BooleanOptionalAction,
        default=not once,
        help="sample as generation_config.json says",
    )
    group.add_argument(
        "--stop", action="append", metavar="TEXT", help="end before this text; may be repeated"
    )
    group.add_argument(
        "--logprobs", type=int, metavar="N", help="in --json, with N alternatives to each token"
    )
    _add_form_arguments(parser)
    _add_tool_arguments(parser)
    add_speculation_arguments(parser)
    parser.add_argument(
        "--no-server", action="store_true", help="load the model here, even if your server has it"
    )
    parser.add_argument("--json", action="store_true", help="print each answer as one JSON object")
    parser.add_argument(
        "--explain", action="store_true", help="show which backend ran what, and the bytes copied"
    )


def generation_options(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(args, name) for name in _SAME if getattr(args, name) is not None}
    return given | {"continue_final_message": args.begun is not None, "max_tokens": args.max_tokens}

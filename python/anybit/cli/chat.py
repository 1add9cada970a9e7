"""Talk with a model, a line at a time. Each turn computes only what is new."""

import argparse
import codecs
import contextlib
import io
import sys
from collections.abc import Iterator

import anybit
from anybit.chat_template import Message
from anybit.cli.answers import show_answer
from anybit.cli.cache_options import add_cache_arguments, open_cache
from anybit.cli.explain import CopyMeter
from anybit.cli.generation_options import add_generation_arguments, start
from anybit.cli.model_options import add_model_arguments, load_model
from anybit.cli.output import note
from anybit.files import standard_input

_HELP = "/reset starts a new conversation; /quit or Ctrl-D leaves."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_generation_arguments(parser, raw=False)
    add_cache_arguments(parser)


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives `input` line editing.
    print(_HELP, file=sys.stderr)
    while True:
        try:
            if not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "")
        except EOFError:
            print(file=sys.stderr)
            return


def _piped_lines() -> Iterator[str]:
    """As they come, since the writer may be waiting for an answer."""
    data = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
    utf16 = data.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    try:
        yield from io.TextIOWrapper(data, "utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        raise anybit.FormatError("standard input is not UTF-8 text") from None


class _Conversation:
    def __init__(self, model: anybit.Model, args: argparse.Namespace, meter: CopyMeter) -> None:
        self._meter = meter
        self._model = model
        self._args = args
        self._session = model.session()
        self.messages: list[Message] = []

    def answer(self, text: str) -> bool:
        """False if the message does not fit the context. It is then left out."""
        model, args = self._model, self._args
        messages = [*self.messages, {"role": "user", "content": text}]
        opening = [] if args.system is None else [{"role": "system", "content": args.system}]
        length = len(model.tokenizer.encode_chat([*opening, *messages]))
        if length >= model.context_length:
            note(
                f"the context is full: with this message the conversation has {length} tokens, and "
                f"the model takes {model.context_length}, answer included. The message was not "
                f"sent. {_HELP}"
            )
            return False

        generation = start(model, messages, args, self._session)
        show_answer(model, generation, args, self._meter)
        if generation.stop_reason == "context_full":
            note(f"the context is full, so the answer is cut off. {_HELP}")
        self.messages = [*messages, {"role": "assistant", "content": generation.text}]
        return True


def main(args: argparse.Namespace) -> int:
    meter = CopyMeter()
    model = load_model(args, open_cache(args))
    meter.end_phase("loading")
    if not model.tokenizer.has_chat_template:
        raise anybit.InvalidArgument(
            "the model has no chat template; use `anybit run` for plain text"
        )
    conversation = _Conversation(model, args, meter)
    typed, all_answered = standard_input().isatty(), True
    for line in map(str.strip, _typed_lines() if typed else _piped_lines()):
        if line.lower() in ("/quit", "/exit"):
            break
        if line.lower() == "/reset":
            conversation.messages = []
        elif line:
            try:
                all_answered &= conversation.answer(line)
            except KeyboardInterrupt:
                if not typed:
                    raise
                note("stopped; this turn is left out of the conversation")
    return 0 if typed or all_answered else 1

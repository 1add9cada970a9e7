"""Talk with a model, a line at a time. Each turn computes only what is new."""

import argparse
import contextlib
import os
from collections.abc import Iterator

import anybit
from anybit.chat_template import Message, TooLong
from anybit.cli import documents
from anybit.cli.answers import show_answer
from anybit.cli.cache_options import add_cache_arguments, open_cache
from anybit.cli.explain import CopyMeter
from anybit.cli.generation_options import add_generation_arguments, start, template_options
from anybit.cli.model_options import add_model_arguments, load_model
from anybit.cli.output import note
from anybit.files import read_lines, standard_input
from anybit.terminal import say, tell

_HELP = "/reset starts a new conversation; /quit or Ctrl-D leaves."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    documents.add_file_argument(parser, "a conversation's first message")
    add_generation_arguments(parser, once=False)
    add_cache_arguments(parser)


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives `input` line editing.
    tell(_HELP)
    while True:
        try:
            if not os.isatty(1):
                tell("> ", end="")
            say(end="")  # `input` needs standard output.
            yield input("> " if os.isatty(1) else "")
        except EOFError:
            tell()
            return


def _turn_to_terminal() -> None:
    """Once standard input has been read as a file, the messages are typed."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:  # noqa: PTH123
        os.dup2(terminal.fileno(), 0)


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
        try:
            tokens = model.tokenizer.encode_chat(
                [*opening, *messages], context_length=model.context_length, **template_options(args)
            )
            if len(tokens) >= model.context_length:
                raise TooLong(
                    f"with this message the conversation has {len(tokens)} tokens, and the model "
                    f"takes {model.context_length}, answer included"
                )
        except TooLong as reason:
            note(f"the context is full: {reason}. The message was not sent. {_HELP}")
            return False

        generation = start(model, messages, args, self._session)
        show_answer(model, generation, args, self._meter)
        if generation.stop_reason == "context_full":
            note(f"the context is full, so the answer is cut off. {_HELP}")
        self.messages = [*messages, {"role": "assistant", "content": generation.text}]
        return True


def main(args: argparse.Namespace) -> int:
    attached = documents.read_documents(args.file)
    meter = CopyMeter()
    model = load_model(args, open_cache(args))
    meter.end_phase("loading")
    if not model.tokenizer.has_chat_template:
        raise anybit.InvalidArgument(
            "the model has no chat template; use `anybit run` for plain text"
        )
    conversation = _Conversation(model, args, meter)
    if None in args.file:
        _turn_to_terminal()
        if not standard_input().isatty():  # No message can follow.
            return 0 if conversation.answer(documents.join(attached)) else 1
    typed, all_answered = standard_input().isatty(), True
    for line in map(str.strip, _typed_lines() if typed else read_lines(None)):
        if line.lower() in ("/quit", "/exit"):
            break
        if line.lower() == "/reset":
            conversation.messages = []
        elif line:
            try:
                texts = [line] if conversation.messages else [*attached, line]
                all_answered &= conversation.answer(documents.join(texts))
            except KeyboardInterrupt:
                if not typed:
                    raise
                note("stopped; this turn is left out of the conversation")
    return 0 if typed or all_answered else 1

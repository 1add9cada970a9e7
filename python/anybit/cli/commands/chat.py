"""Talk with a model. Each turn computes only what is new."""

import argparse
import contextlib
import os
import re
from itertools import takewhile
from typing import Any

import anybit
from anybit.cli.answerer import Answerer, AnyGeneration
from anybit.cli.answers import show_answer
from anybit.cli.attachments import (
    Attachment,
    add_attachment_arguments,
    content_of,
    read_attachments,
)
from anybit.cli.cache_options import add_cache_arguments
from anybit.cli.conversation import read_messages, unanswered_calls, without_oldest, write_messages
from anybit.cli.generation_options import add_generation_arguments
from anybit.cli.line_editor import LineEditor
from anybit.cli.model_options import add_model_arguments
from anybit.cli.output import note
from anybit.media.parts import is_picture, parts_of
from anybit.system.files import expand, read_lines, standard_input
from anybit.system.terminal import tell
from anybit.text.chat_template import TooLong

_HINT = "/reset starts a new conversation; /help lists the commands; /quit or Ctrl-D leaves."
_HELP = """\
/file PATH   put this text, picture or sound before the next message
/save PATH   write the conversation to a file
/load PATH   go on with the conversation in a file
/reset       start a new conversation
/quit        leave; so does Ctrl-D
Alt-Enter begins a new line. Ctrl-C stops an answer, and keeps what there is of it."""
_WITH_FILE = ("/file", "/save", "/load")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_attachment_arguments(parser, "a conversation's first message")
    add_generation_arguments(parser, once=False)
    add_cache_arguments(parser)


def _turn_to_terminal() -> None:
    """Once standard input has been read as a file, the messages are typed."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:  # noqa: PTH123
        os.dup2(terminal.fileno(), 0)


class _Chat:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._documents = read_attachments(args.file, args)
        self._answerer = Answerer(args, converses=True)
        if not self._answerer.facts["has_chat_template"]:
            raise anybit.InvalidArgument(
                "the model has no chat template; use `anybit run` for plain text"
            )
        self._checked(self._documents)
        self.editor: LineEditor | None = None
        self._reset()

    def _checked(self, attachments: list[Attachment]) -> list[Attachment]:
        """Or a picture would stay attached, and fail each message."""
        if self._answerer.facts["takes_pictures"] or all(isinstance(a, str) for a in attachments):
            return attachments
        raise anybit.Unsupported("the model takes no pictures")

    def _reset(self) -> None:
        system = self._args.system
        self._messages: list[dict[str, Any]] = []
        if system is not None:
            self._messages.append({"role": "system", "content": system})
        self._attached = list(self._documents)

    def _start(self, message: dict[str, Any]) -> AnyGeneration | None:
        history, agreed = self._messages, False
        while True:
            try:
                generation = self._answerer.generate([*history, message])
            except TooLong as reason:
                fewer = without_oldest(history)
                if self.editor and fewer != history and not agreed:
                    agreed = self.editor.agrees("The context is full. Drop the oldest turns?")
                if fewer == history or not agreed:
                    note(f"the context is full: {reason}. The message was not sent. {_HINT}")
                    return None
                history = fewer
            else:
                self._messages = history
                return generation

    def answer(self, text: str | None) -> bool:
        """False if the message was not sent."""
        message: dict[str, Any] = {
            "role": "user",
            "content": content_of([*self._attached, *filter(None, [text])]),
        }
        if calls := unanswered_calls(self._messages):
            message |= {"role": "tool", "tool_call_id": calls[0].get("id", "")}
            if calls[1:]:
                self._messages, self._attached = [*self._messages, message], []
                return True
        generation, report = None, {}
        try:
            if generation := self._start(message):
                report = show_answer(self._answerer, generation)
        except KeyboardInterrupt:
            if not self.editor:
                raise
            generation = generation if generation and generation.message["content"] else None
            note("stopped; " + ("the answer so far stays" if generation else "it was not sent"))
        if generation is None:
            return False
        if report.get("stop_reason") == "context_full":
            note(f"the context is full, so the answer is cut off. {_HINT}")
        self._messages += [message, generation.message]
        if self.editor and (count := len(generation.message.get("tool_calls", ()))):
            note("type the call's result" if count == 1 else f"type the {count} results, in order")
        self._attached = []
        return True

    def _obey(self, command: str, path: str) -> None:
        if command not in ("/help", "/?", "/reset", *_WITH_FILE):
            raise anybit.InvalidArgument(
                f"there is no command {command:.40}; /help lists them. To send this as a message, "
                "begin it with two slashes"
            )
        if path and command not in _WITH_FILE:
            raise anybit.InvalidArgument(f"{command} takes nothing after it")
        if command in ("/help", "/?"):
            tell(_HELP)
        elif command == "/reset":
            self._reset()
        elif not path:
            raise anybit.InvalidArgument(f"{command} needs a file's name")
        elif command == "/file":
            self._attached += self._checked(read_attachments([expand(path)], self._args))
            note(f"{path} goes before the next message")
        elif command == "/save":
            write_messages(expand(path), self._messages)
            note(f"{len(self._messages)} messages were saved")
        else:
            messages = read_messages(expand(path))
            self._checked([part for one in messages for part in parts_of(one) if is_picture(part)])
            self._messages = messages
            note(f"{len(self._messages)} messages were loaded")

    def take(self, text: str) -> bool:
        """A message or a command. False if it failed."""
        command, _, path = text.partition(" ")
        command, path = command.lower(), path.strip().strip("'\"")
        if "\n" in text or not re.fullmatch(r"/[a-z?][\w-]*", command):
            return not text or self.answer(re.sub(r"^/(?=/[a-zA-Z?])", "", text))
        try:
            self._obey(command, path)
        except (anybit.Error, OSError) as error:
            note(str(error))
            return False
        return True


def _leaves(text: str) -> bool:
    return text.strip().lower() in ("/quit", "/exit", "/bye")


def _converse(chat: _Chat) -> None:
    chat.editor = editor = LineEditor()
    tell(_HINT)
    while (text := editor.read()) is not None and not _leaves(text):
        try:
            if not chat.take(text.strip()):
                tell("(Up brings back what you typed)")
        except KeyboardInterrupt:
            note("stopped")
        except anybit.Error as error:  # No failure may cost the conversation.
            note(str(error))


def main(args: argparse.Namespace) -> int:
    chat = _Chat(args)
    if None in args.file:
        _turn_to_terminal()
        if not standard_input().isatty():  # No message can follow.
            return 0 if chat.answer(None) else 1
    if standard_input().isatty():
        _converse(chat)
        return 0
    all_taken = True
    for line in takewhile(lambda line: not _leaves(line), read_lines(None)):
        all_taken &= chat.take(line.strip())
    return 0 if all_taken else 1

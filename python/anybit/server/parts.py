"""Takes a model's text apart as it comes: first its reasoning, then its answer, then tool calls."""

import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from anybit.server.call_readers import begins_call, read_call
from anybit.server.tools import Syntax, Tools
from anybit.text.reasoning import HARMONY, TAGS, Thinking
from anybit.text.stops import begun

_CLOSING = re.compile(r"\A\s*(?:</tool_call>|<tool_call\|>|\])?\s*")
_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")


@dataclass
class Part:
    kind: Literal["reasoning", "text", "call"]
    #: For a call, all its arguments as a JSON object.
    text: str
    name: str = ""
    id: str = ""


class Splitter:
    """What it gives does not depend on how the text was cut into pieces. Text that looks like a
    call and is none, or was cut off, stays text."""

    def __init__(
        self, syntax: Syntax | None, tools: Tools, *, thinking: bool, style: Thinking = TAGS
    ) -> None:
        """With `thinking`, the prompt has opened the reasoning."""
        self._think, self._end_think = style.start + style.title, style.end
        self._syntax = syntax
        self._tools = tools
        self._state = self._reasoning if thinking else self._start
        if style is HARMONY:
            self._state = self._harmony_header
        self._header = ""
        self._held = ""
        self._trim = thinking
        self._calls = 0

    def add(self, text: str, *, last: bool = False) -> list[Part]:
        self._held += text
        parts: list[Part] = []
        state = None
        while state != self._state:
            state = self._state
            parts += (part for part in state(last) if part.text)
        return parts

    def _until(self, marker: str, last: bool) -> tuple[str, bool]:
        """Takes the text before the marker, without the blanks beside it, and says if it came."""
        if self._trim:
            self._held = self._held.lstrip()
            self._trim = not self._held
        end = self._held.find(marker) if marker else -1
        found = end >= 0
        if not found:
            end = len(self._held) - (begun(self._held, marker) if marker and not last else 0)
        text = self._held[:end].rstrip() if found or (marker and not last) else self._held
        self._held = self._held[len(text) :]
        return text, found

    def _start(self, last: bool) -> Iterator[Part]:
        text = self._held.lstrip()
        if text.startswith(self._think):
            self._held, self._trim, self._state = (
                text.removeprefix(self._think),
                True,
                self._reasoning,
            )
        elif last or not self._think.startswith(text):
            self._state = self._first_word
        yield from ()

    def _reasoning(self, last: bool) -> Iterator[Part]:
        text, found = self._until(self._end_think, last)
        yield Part("reasoning", text)
        if found:
            self._held = self._held.lstrip().removeprefix(self._end_think)
            self._trim, self._state = True, self._first_word

    def _first_word(self, last: bool) -> Iterator[Part]:
        bare = self._syntax is not None and not self._syntax.opening
        if text := self._held.lstrip():
            self._state = self._tool_calls if bare and text.startswith("{") else self._answer
        elif last:
            self._state = self._answer
        yield from ()

    def _answer(self, last: bool) -> Iterator[Part]:
        text, found = self._until(self._syntax.opening if self._syntax else "", last)
        yield Part("text", text)
        if found:
            self._state = self._tool_calls

    def _tool_calls(self, last: bool) -> Iterator[Part]:
        assert self._syntax
        filler = "|".join([*map(re.escape, self._syntax.markers), r"[\s\[\],;]"])
        opening = self._syntax.opening
        while True:
            rest = re.sub(rf"\A(?:{filler})*", "", self._held)
            if found := read_call(rest, self._syntax, self._tools):
                name, arguments, self._held = found
                yield from self._call(name, arguments)
            elif opening and opening in rest and not begins_call(rest):
                unread = self._unread()  # Text stands before the next call.
                end = len(unread) - len(rest) + rest.index(opening)
                yield Part("text", unread[:end].rstrip())
                self._held = unread[end:]
            else:
                break
        if last and (rest or not self._calls):
            yield Part("text", self._unread())

    def _unread(self) -> str:
        """Without what closes the last call."""
        return _CLOSING.sub("", self._held) if self._calls else self._held

    def _call(self, name: str, arguments: str) -> Iterator[Part]:
        assert self._syntax
        self._calls += 1
        letters = secrets.token_hex(12)
        if self._tools.parallel or self._calls == 1:
            yield Part(
                "call", arguments, name, letters[: self._syntax.id_length] or f"call_{letters}"
            )

    def _harmony_header(self, last: bool) -> Iterator[Part]:
        """Such as `<|start|>assistant<|channel|>commentary to=functions.f json<|message|>`."""
        header, found, body = self._held.partition("<|message|>")
        # An answer that was begun for the model has none.
        opens = any(o.startswith(header[: len(o)]) for o in ("<|channel|>", "<|start|>", " to="))
        if found or not opens:
            self._header, self._held = (header, body) if opens else ("", self._held)
            self._state = self._harmony_body
        yield from ()

    def _harmony_body(self, last: bool) -> Iterator[Part]:
        recipient = self._syntax and _RECIPIENT.search(self._header)
        if recipient and not (last or HARMONY.end in self._held):
            return
        text, found = self._until(HARMONY.end, last)
        call = (
            self._syntax
            and recipient
            and read_call(f"{recipient[1]}[ARGS]{text}", self._syntax, self._tools)
        )
        if call:
            yield from self._call(*call[:2])
        else:
            yield Part("reasoning" if "<|channel|>analysis" in self._header else "text", text)
        if found:
            self._held = self._held.lstrip().removeprefix(HARMONY.end)
            self._state = self._harmony_header

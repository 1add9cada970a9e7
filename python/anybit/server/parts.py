"""Takes a model's text apart as it comes: first its reasoning, then its answer, then tool calls."""

import json
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from anybit.server.tools import Syntax, Tools
from anybit.text.constraints import END_THINK, THINK
from anybit.text.stops import begun

_BARE_NAME = re.compile(r"([^\s\[\]{}]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*")
_CLOSING = re.compile(r"\A\s*(?:</tool_call>|\])?\s*")


@dataclass
class Part:
    kind: Literal["reasoning", "text", "call"]
    #: For a call, all its arguments as a JSON object.
    text: str
    name: str = ""
    id: str = ""


def _no_number(name: str) -> NoReturn:
    raise ValueError(name)


class Splitter:
    """What it gives does not depend on how the text was cut into pieces. Text that looks like a
    call and is none, or was cut off, stays text."""

    def __init__(self, syntax: Syntax | None, tools: Tools, *, thinking: bool) -> None:
        self._syntax = syntax
        self._tools = tools
        self._state = self._reasoning if thinking else self._start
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
        if text.startswith(THINK):
            self._held, self._trim, self._state = text.removeprefix(THINK), True, self._reasoning
        elif last or not THINK.startswith(text):
            self._state = self._first_word
        yield from ()

    def _reasoning(self, last: bool) -> Iterator[Part]:
        text, found = self._until(END_THINK, last)
        yield Part("reasoning", text)
        if found:
            self._held = self._held.lstrip().removeprefix(END_THINK)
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
            if found := self._read_call(rest, self._syntax):
                call, self._held = found
                self._calls += 1
                if self._tools.parallel or self._calls == 1:
                    yield call
            elif opening and opening in rest and not (rest[0] == "{" or _BARE_NAME.match(rest)):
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

    def _read_call(self, text: str, syntax: Syntax) -> tuple[Part, str] | None:
        named = _BARE_NAME.match(text)
        try:
            decoder = json.JSONDecoder(parse_constant=_no_number)
            value, end = decoder.raw_decode(text, named.end() if named else 0)
            call: Any = {"name": named[1], "arguments": value} if named else value
            name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
        # Without a marker, only the name tells a call from an answer in JSON.
        meant = syntax.opening or any(name == tool["name"] for tool in self._tools.functions)
        if not (meant and isinstance(name, str) and isinstance(arguments, dict)):
            return None
        letters = secrets.token_hex(12)
        call_id = letters[: syntax.id_length] or f"call_{letters}"
        return Part("call", written, name, call_id), text[end:]

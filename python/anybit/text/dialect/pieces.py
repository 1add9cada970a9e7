"""Renders a long conversation in pieces.

Some templates look through all other messages for each message, so their time grows with the square
of the conversation. A piece is rendered within just enough of the conversation to look as it does
in the whole, and is cut out at two marks:

    system  user  │ call  res¦ult  ...  call  res¦ult │  answer  user
    └─ before ─┘             └──── the piece ────┘       └─ after ──┘
"""

import secrets
from collections.abc import Callable, Sequence
from itertools import pairwise, takewhile

from anybit.text.dialect.tools import Json

_CUT = f"X{secrets.token_hex(8)}X"
#: Given some messages, and whether they end the conversation.
Render = Callable[[list[Json], bool], str]


def _with_cut(message: Json) -> Json:
    text = message["content"].lstrip()
    return message | {"content": message["content"].removesuffix(text) + _CUT + text}


def _is_user(message: Json) -> bool:
    return bool(message["role"] == "user")


def _is_answer(message: Json) -> bool:
    return message["role"] == "assistant" and not message.get("tool_calls")


def _cuts(messages: Sequence[Json], size: int) -> list[int]:
    cuts = [0]
    for i, message in enumerate(messages[:-1]):
        has_text = isinstance(message.get("content"), str) and message["content"].strip()
        if i >= cuts[-1] + size and message["role"] in ("user", "tool") and has_text:
            cuts.append(i)
    return [*cuts, len(messages)]


def render_in_pieces(render: Render, messages: Sequence[Json], size: int) -> str | None:
    """None if the template does not write each mark once."""
    count, pieces = len(messages), []
    system = list(takewhile(lambda message: message["role"] == "system", messages))
    for first, last in pairwise(_cuts(messages, size)):
        start, end = first, last + 1
        while start and messages[start]["role"] == "tool":
            start -= 1
        while end < count and messages[end]["role"] == "tool":
            end += 1
        # A round of calls needs the question that it answers.
        users = [] if _is_user(messages[start]) else list(filter(_is_user, messages[:start]))
        before = [*system, *users[-1:]] if first else []
        nearest = (
            next((i for i in range(end, count) if kind(messages[i])), 0)
            for kind in (_is_user, _is_answer)
        )
        after = [messages[i] for i in sorted(filter(None, nearest))]
        own = [
            _with_cut(message) if i in (first, last) and i else message
            for i, message in enumerate(messages[start:end], start)
        ]
        parts = render([*before, *own, *after], last == count).split(_CUT)
        if len(parts) != 1 + bool(first) + (last < count):
            return None
        pieces.append(parts[bool(first)])
    return "".join(pieces)

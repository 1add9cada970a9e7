"""A chat template that takes any conversation."""

import contextlib
from collections.abc import Mapping, Sequence, Set
from typing import Any

from anybit._core import FormatError
from anybit.text.chat_template import check_roles, render
from anybit.text.dialect.abilities import Abilities, asked_once, conversation
from anybit.text.dialect.fitting import Fitted, fit
from anybit.text.dialect.pictures import Pictures
from anybit.text.dialect.pieces import render_in_pieces
from anybit.text.dialect.syntaxes import HERMES, Syntax
from anybit.text.dialect.tools import Json
from anybit.text.sandbox import TemplateRefusal

#: The least messages in a piece of a long conversation, and the most pieces.
_PIECE, _MOST_PIECES = 128, 32
#: Variables without which some templates fail.
_NEEDED: tuple[Json, ...] = ({}, {"tools": []}, {"functions": "", "datetime": ""})


class Template:
    def __init__(
        self, source: str, named_tokens: Mapping[str, Any], added_tokens: Set[str]
    ) -> None:
        self._added = added_tokens
        self.source = source
        self._named = dict(named_tokens)

    @asked_once
    def _abilities(self) -> Abilities | None:
        """None if it needs variables that only its user knows."""
        tried = (Abilities(self.source, self._named | needed, self._added) for needed in _NEEDED)
        return next((can for can in tried if can.shows("user")), None)

    @property
    def syntax(self) -> Syntax:
        """That of the model's calls, once it has been offered tools."""
        return (self._abilities and self._abilities.syntax) or HERMES

    def _render(self, fitted: Fitted, variables: Json, *, continuing: bool, piece: int = 0) -> str:
        def some(messages: list[Json], is_last: bool) -> str:
            return render(self.source, messages, variables, continuing=continuing and is_last)

        text = None
        if piece:
            with contextlib.suppress(TemplateRefusal, FormatError):
                text = render_in_pieces(some, fitted.messages, piece)
        return fitted.finished(some(fitted.messages, True) if text is None else text)

    @asked_once
    def _renders_in_pieces(self) -> bool:
        """Not if it numbers its turns, say."""
        if (can := self._abilities) is None:
            return False
        turn = "user call tool calls tool tool text+call tool assistant user assistant "
        messages = conversation(f"system {turn} {turn} user call tool call tool")
        thought = {"reasoning_content": "ProbeThought"}
        fitted = fit([m | thought if m["role"] == "assistant" else m for m in messages], [], can)
        try:
            texts = {
                self._render(fitted, can.variables, continuing=False, piece=n) for n in (0, 1, 4)
            }
        except (TemplateRefusal, FormatError):
            return False
        return len(texts) == 1

    def render(
        self,
        messages: Sequence[Json],
        functions: Sequence[Json],
        given: Json,
        *,
        continuing: bool,
        pictures: Pictures | None = None,
    ) -> str:
        """`functions` are the tools to list, and `given` the caller's variables."""
        can = self._abilities or Abilities(self.source, self._named | given, self._added)
        if not can.shows("user"):  # Nothing can be learned of it.
            listed = {"tools": [{"type": "function", "function": one} for one in functions]}
            fitted = Fitted(list(messages), listed if functions else {})
        else:
            fitted = fit(messages, functions, can)
        if pictures and can.writes_for_picture(pictures.placeholder):
            fitted.messages = list(map(pictures.with_parts, fitted.messages))
        variables = can.variables | given | fitted.variables
        check_roles(self.source, fitted.messages, variables)
        count = len(fitted.messages)
        is_long = count > 2 * _PIECE and self._renders_in_pieces
        piece = max(_PIECE, count // _MOST_PIECES) if is_long else 0
        return self._render(fitted, variables, continuing=continuing, piece=piece)

"""Decides which tokens may come next in an answer.

                  ┌─► a call ────────────────┐      held to its tool's schema
    reasoning ────┼─► free text ◄────────────┘
    (its budget)  └─► text that fits a constraint

A model is free until it begins a call. If the answer must be a call or fit a constraint, it is held
from the end of its reasoning on, to whichever of the two it begins.
"""

import contextlib
import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from anybit._core import InvalidArgument, Unsupported
from anybit.llm import constraints
from anybit.llm.options import Options, whole
from anybit.text.dialect.grammar import compile_calls
from anybit.text.dialect.reader import Reader
from anybit.text.dialect.reasoning import Thinking
from anybit.text.dialect.syntaxes import Syntax, markers_of
from anybit.text.dialect.tools import Tools
from anybit.text.masks import Filter, Matcher, compile_grammar
from anybit.text.tokenizer import TextStream, Tokenizer

#: Each `yield` gives a bit for each token that may follow, and gets the one that was picked.
_Steps = Generator[int, int, None]


@dataclass(frozen=True)
class Form:
    """What the text after a prompt will look like."""

    tokenizer: Tokenizer
    #: None if it is no chat's answer, and so has only text.
    thinking: Thinking | None = None
    syntax: Syntax | None = None
    tools: Tools = field(default_factory=Tools)
    #: Whether the prompt has opened the reasoning, and whether the model still may.
    is_reasoning: bool = False
    may_reason: bool = False

    @cached_property
    def markers(self) -> list[str]:
        """The tokens that give it its form, the longest first."""
        spellings = markers_of(*filter(None, [self.thinking, self.syntax]))
        return sorted(filter(self.tokenizer.is_added, spellings), key=len, reverse=True)

    def reader(self) -> Reader | None:
        if self.thinking is None:
            return None
        return Reader(self.thinking, self.syntax, self.tools, is_reasoning=self.is_reasoning)


class Guide:
    """For all answers to one prompt."""

    def __init__(self, form: Form, options: Options, size: int, ends: Sequence[int]) -> None:
        """The model has `size` tokens, of which `ends` end a text."""
        self.form = form
        self.size = size
        self._ends = tuple(token for token in ends if 0 <= token < size)
        self.ends = sum(1 << token for token in self._ends)
        budget = options.reasoning_budget
        if budget is None and "reasoning_effort" not in str(form.tokenizer.chat_templates):
            budget = options.effort_budget
        self.budget = None if budget is None else whole("reasoning_budget", budget, 63)
        kind, tools = constraints.kind_of(options), form.tools
        if (kind or tools.required) and not self._ends:
            raise Unsupported(
                f"the model has no end token, so it cannot be held to a {kind or 'call'}"
            )
        if tools.required and kind not in (None, "schema"):
            raise InvalidArgument(f"tool_choice requires a call, so it cannot go with {kind}")
        self.kind = "" if kind is None or tools.required else kind
        self.constraint = self.kind and constraints.compile_constraint(
            self._vocabulary, options, self.kind, beside_calls=bool(tools.callable)
        )
        self.calls = None
        if form.syntax and tools.callable and self._ends:
            is_held = tools.required or bool(self.kind)
            with contextlib.suppress(*[] if is_held else [Unsupported]):
                self.calls = self._compile_calls(form.syntax, is_held=is_held)

    @property
    def _vocabulary(self) -> Any:
        return self.form.tokenizer.for_grammars(self._ends)

    def _compile_calls(self, syntax: Syntax, *, is_held: bool) -> Any:
        vocabulary, tokenizer = self._vocabulary, self.form.tokenizer
        ids = {marker: tokenizer.token_id(marker) or 0 for marker in self.form.markers}
        special = {marker: token for marker, token in ids.items() if tokenizer.is_control(token)}
        compile_lark = partial(compile_grammar, vocabulary)
        return compile_calls(syntax, self.form.tools, special, compile_lark, alone=is_held)

    def spelled(self, text: str) -> list[int]:
        """Tokens for exactly this text, with no blank put before it."""
        markers, tokens = self.form.markers, list[int]()
        for piece in re.split(f"({'|'.join(map(re.escape, markers)) or '(?!)'})", text):
            token = self.form.tokenizer.token_id(piece) if piece in markers else None
            tokens += self._vocabulary.greedy_tokenize(piece) if token is None else [token]
        return tokens

    def new_filter(self) -> Filter | None:
        limits = self.budget is not None and (self.form.is_reasoning or self.form.may_reason)
        return Filter(_Masks(self)) if self.constraint or self.calls or limits else None


class _Masks:
    """For one answer."""

    def __init__(self, guide: Guide) -> None:
        form = guide.form
        self._guide = guide
        self._reader = form.reader()
        self._stream = TextStream(form.tokenizer, keep_special=form.markers)
        self._all = (1 << guide.size) - 1
        self._reasoned = 0
        self._is_within_character = False
        self.matchers: list[Matcher] = []
        if guide.constraint:
            lead = guide.spelled(form.thinking.answer) if form.thinking and form.may_reason else ()
            self.matchers.append(Matcher(guide.constraint, constraints.name_of(guide.kind), lead))
        if guide.calls and (guide.constraint or form.tools.required):
            self.matchers.append(Matcher(guide.calls, "tools"))
        self._steps = self._held() if self.matchers else self._free()

    def next(self, token: int | None) -> bytes:
        bits = next(self._steps) if token is None else self._steps.send(token)
        return (bits & self._all).to_bytes(self._guide.size // 8 + 1, "little")

    def _pick(self, allowed: int) -> Generator[int, int, int]:
        token = yield allowed
        if self._reader:
            self._reasoned += self._reader.is_reasoning
            text = self._stream.add(token)
            self._is_within_character = not text
            self._reader.add(text)
        return token

    def _force(self, text: str) -> _Steps:
        for token in self._guide.spelled(text):
            yield from self._pick(1 << token)

    @property
    def _has_reasoned_enough(self) -> bool:
        reader, budget = self._reader, self._guide.budget
        if not reader or budget is None or not reader.is_reasoning or reader.call_start is not None:
            return False
        return self._reasoned >= budget + 4 * self._is_within_character

    def _free(self) -> _Steps:
        reader, guide, thinking = self._reader, self._guide, self._guide.form.thinking
        assert reader
        assert thinking
        start, was_ended = None, False
        while True:
            if self._has_reasoned_enough:  # A model that writes messages may begin anew.
                yield from self._force(
                    thinking.end + thinking.between + thinking.answer * was_ended
                )
                was_ended = True
            if reader.call_start != start:
                start, self.matchers = reader.call_start, []
                if start is not None and guide.calls:
                    matcher = Matcher(guide.calls, "tools")
                    if matcher.take(*guide.spelled(reader.text[start:].lstrip())):
                        self.matchers = [matcher]
            allowed = self._all
            if start is None and reader.calls and not guide.form.tools.parallel and guide.ends:
                allowed = allowed if reader.is_reasoning else guide.ends
            try:
                allowed = self.matchers[0].mask() if self.matchers else allowed
            except InvalidArgument:  # The model did not have to call, so it may go on unheld.
                self.matchers = []
            token = yield from self._pick(allowed)
            self.matchers = [matcher for matcher in self.matchers if matcher.take(token)]

    def _held_token(self, also: Sequence[int] = ()) -> Generator[int, int, int]:
        """One that a grammar allows, or one of `also`, which no grammar is told of."""
        masks = [matcher.mask() for matcher in self.matchers]
        allowed = sum(1 << token for token in set(also))
        for mask in masks:
            allowed |= mask
        token = yield from self._pick(allowed) if also else _only(allowed)
        if token not in also:
            pairs = zip(self.matchers, masks, strict=True)
            self.matchers = [matcher for matcher, mask in pairs if mask >> token & 1]
            for matcher in self.matchers:
                matcher.take(token)
        return token

    def _reason(self) -> Generator[int, int, bool]:
        """Gives whether the answer is still to begin."""
        reader, form = self._reader, self._guide.form
        if not (reader and form.thinking and (reader.is_reasoning or form.may_reason)):
            return True
        thinking = form.thinking
        if not reader.is_reasoning and not thinking.between:
            if not form.tokenizer.is_added(thinking.start):
                return True
            start = self._guide.spelled(thinking.start)
            if (yield from self._held_token(start)) not in start:
                return False
            yield from self._force(thinking.title)
        elif not reader.is_reasoning:
            yield from self._force(thinking.opening)
        while reader.is_reasoning:
            if self._has_reasoned_enough:
                yield from self._force(thinking.end)
            else:
                yield from self._pick(self._all & ~self._guide.ends)
        yield from self._force(thinking.between)
        return True

    def _held(self) -> _Steps:
        # Models put a blank line after their reasoning, and that must not decide what follows.
        if (yield from self._reason()) and (self._reasoned or len(self.matchers) > 1):
            blanks = map(self._guide.spelled, ("\n", "\n\n", " "))
            yield from self._held_token([tokens[0] for tokens in blanks if len(tokens) == 1])
        while True:
            yield from self._held_token()


def _only(allowed: int) -> Generator[int, int, int]:
    return (yield allowed)

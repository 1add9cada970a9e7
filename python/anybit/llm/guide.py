"""Decides which tokens may come next in an answer.

                  ┌─► a call ────────────────┐      held to its tool's schema
    reasoning ────┼─► free text ◄────────────┘
    (its budget)  └─► text that fits a constraint

A model is free until it begins a call. If the answer must be a call or fit a constraint, it is held
from the end of its reasoning on, to whichever of the two it begins.

If it may do either, it may also begin with prose, which then counts as reasoning. Most models want
to write a sentence first. Denied that, they choose between a call and the answer as if at random.
"""

import contextlib
import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from operator import or_
from typing import Any

from anybit._core import InvalidArgument, Unsupported
from anybit.llm import constraints
from anybit.llm.options import Options, whole
from anybit.text.dialect.grammar import compile_calls
from anybit.text.dialect.reader import Reader
from anybit.text.dialect.reasoning import TAGS, Thinking
from anybit.text.dialect.syntaxes import Syntax, markers_of
from anybit.text.dialect.tools import Tools
from anybit.text.masks import ANY_TOKENS, Filter, Matcher, compile_grammar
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
    #: The answer is a call or a JSON object, and any other text before that counts as reasoning.
    has_preamble: bool = False

    @cached_property
    def markers(self) -> list[str]:
        """The tokens that give it its form, the longest first."""
        spellings = markers_of(*filter(None, [self.thinking, self.syntax]))
        return sorted(filter(self.tokenizer.is_added, spellings), key=len, reverse=True)

    def reader(self) -> Reader | None:
        if self.thinking is None:
            return None
        return Reader(
            self.thinking,
            self.syntax,
            self.tools,
            is_reasoning=self.is_reasoning,
            has_preamble=self.has_preamble,
        )


class Guide:
    """For all answers to one prompt."""

    def __init__(self, form: Form, options: Options, size: int, ends: Sequence[int]) -> None:
        """The model has `size` tokens, of which `ends` end a text."""
        self.form = form
        self.size = size
        self._ends = tuple(token for token in ends if 0 <= token < size)
        self.ends = sum(1 << token for token in self._ends)
        budget, templates = options.reasoning_budget, form.tokenizer.chat_templates.values()
        if budget is None and not any("reasoning_effort" in one for one in templates):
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

    @cached_property
    def prose(self) -> int:
        """The tokens that begin a text other than a JSON object."""
        grammar = f"{ANY_TOKENS}\nstart: / ?[^{{\\s](?s:.*)/"
        return Matcher(compile_grammar(self._vocabulary, grammar), "text").mask()

    def new_filter(self) -> Filter | None:
        limits = self.budget is not None and (self.form.is_reasoning or self.form.may_reason)
        return Filter(_Masks(self)) if self.constraint or self.calls or limits else None


class _Masks:
    """For one answer."""

    def __init__(self, guide: Guide) -> None:
        form = guide.form
        self._guide = guide
        self._thinking = form.thinking or TAGS
        self._reader = form.reader() or Reader(TAGS, None, Tools())
        self._stream = TextStream(form.tokenizer, keep_special=form.markers)
        self._all = (1 << guide.size) - 1
        self._reasoned = 0
        self._is_within_character = False
        #: The call that the model has begun by its own choice, and where.
        self._call: Matcher | None = None
        self._call_start: int | None = None
        self._instead: int | None = None
        self._wanted_to_end = False
        #: The grammars of which the whole answer must follow one.
        self._ways: list[Matcher] = []
        if guide.constraint:
            lead = guide.spelled(self._thinking.answer) if form.may_reason else ()
            self._ways.append(Matcher(guide.constraint, constraints.name_of(guide.kind), lead))
        if guide.calls and (guide.constraint or form.tools.required):
            self._ways.append(Matcher(guide.calls, "tools"))
        self._steps = self._held() if self._ways else self._free()

    @property
    def matchers(self) -> list[Matcher]:
        return [*self._ways, *filter(None, [self._call])]

    def next(self, token: int | None) -> bytes:
        bits = next(self._steps) if token is None else self._steps.send(token)
        return (bits & self._all).to_bytes(self._guide.size // 8 + 1, "little")

    def instead_of_end(self) -> int | None:
        self._wanted_to_end = True
        return self._instead

    def _read(self, token: int) -> None:
        self._reasoned += self._reader.is_reasoning
        text = self._stream.add(token)
        self._is_within_character = not text
        self._reader.add(text)

    def _force(self, text: str, first: int = 0) -> _Steps:
        for token in self._guide.spelled(text)[first:]:
            self._read((yield 1 << token))

    def _cut_reasoning(self, after: str = "") -> _Steps:
        before = self._thinking.before_end
        if not self._reader.text.endswith(before):
            yield from self._force(before)
        yield from self._force(self._thinking.end + after)

    @property
    def _has_reasoned_enough(self) -> bool:
        reader, budget = self._reader, self._guide.budget
        if budget is None or not reader.is_reasoning or reader.call_start is not None:
            return False
        return not reader.had_preamble and self._reasoned >= budget + 4 * self._is_within_character

    def _free_token(self) -> _Steps:
        """Any, unless the model is within a call, or has made the only one that it may."""
        reader, guide = self._reader, self._guide
        if reader.call_start != self._call_start:
            self._call_start, self._call = reader.call_start, None
            if reader.call_start is not None and guide.calls:
                call = Matcher(guide.calls, "tools")
                begun = guide.spelled(reader.text[reader.call_start :].lstrip())
                self._call = call if call.take(*begun) else None
        has_called = reader.calls and reader.call_start is None and not reader.is_reasoning
        allowed = guide.ends if has_called and not guide.form.tools.parallel else self._all
        token = yield self._call.mask() if self._call else allowed or self._all
        self._call = self._call if self._call and self._call.take(token) else None
        self._read(token)

    def _free(self) -> _Steps:
        thinking, again = self._thinking, False
        while True:
            if self._has_reasoned_enough:  # A model that writes messages may begin anew.
                yield from self._cut_reasoning(thinking.between + thinking.answer * again)
                again = True
            yield from self._free_token()

    def _reason(self, goes_on: Callable[[], bool]) -> _Steps:
        """Before an answer that is held. The model's wish to end only ends the reasoning, unless
        that has led to a call."""
        end = self._thinking.end
        while goes_on():
            if self._has_reasoned_enough:
                yield from self._cut_reasoning()
                continue
            self._instead = None if self._reader.calls else self._guide.spelled(end)[0]
            self._wanted_to_end = False
            yield from self._free_token()
            self._instead = None
            if self._wanted_to_end:
                yield from self._force(end, first=1)
        self._call = None
        yield from self._force(self._thinking.between)

    def _held_token(self, also: int = 0, otherwise: int = 0) -> Generator[int, int, int | None]:
        """One that a grammar allows. It may be among `also` or `otherwise`, and is then given and
        not taken by any grammar; but the grammars come before `otherwise`."""
        masks = [way.mask() for way in self._ways]
        token = yield reduce(or_, masks, also | otherwise)
        ways = [way for way, mask in zip(self._ways, masks, strict=True) if mask >> token & 1]
        if also >> token & 1 or not ways:
            self._read(token)
            return token
        self._ways = ways
        for way in ways:
            way.take(token)
        return None

    def _held(self) -> _Steps:
        guide, reader, thinking = self._guide, self._reader, self._thinking
        form, start = guide.form, 0
        if form.may_reason and not reader.is_reasoning and thinking.between:
            yield from self._force(thinking.opening)
        elif form.may_reason and form.tokenizer.is_added(thinking.start):
            start = 1 << guide.spelled(thinking.start)[0]
        # Models put a blank line before their answer, and that must not decide what follows.
        spellings = map(guide.spelled, ("\n", "\n\n", " "))
        blanks = sum(1 << tokens[0] for tokens in spellings if len(tokens) == 1)
        may_be_blank = len(self._ways) > 1
        while True:
            if reader.is_reasoning:
                yield from self._reason(lambda: reader.is_reasoning)
                start, may_be_blank = 0, True
            prose = guide.prose & ~blanks if form.has_preamble and not reader.had_preamble else 0
            token = yield from self._held_token(start | blanks * may_be_blank, prose)
            if token is None:
                break
            may_be_blank = False
            if start >> token & 1:
                yield from self._force(thinking.title)
            elif prose >> token & 1:
                yield from self._reason(lambda: reader.is_reasoning or not reader.had_preamble)
                start, may_be_blank, self._ways = 0, True, self._ways[:1]
        while True:
            yield from self._held_token()

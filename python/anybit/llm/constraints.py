"""Holds an answer to a schema, a pattern, a list or a grammar, by masking tokens."""

import json
import re
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from anybit._core import InvalidArgument, Unsupported
from anybit.llm.options import Options
from anybit.text.masks import Filter, Matcher
from anybit.text.reasoning import find_thinking
from anybit.text.tokenizer import Tokenizer

#: The most characters of any of the four.
LONGEST = 200_000
#: The time to read GBNF grows with the square of its rules.
MOST_GBNF_RULES = 1000
#: llguidance recurses along a chain of rules. The longest that fits the limit takes about 20 MB.
_STACK_BYTES = 256 * 2**20
_stack_size_lock = threading.Lock()
#: JSON as `json.dumps` spaces it. Given a free hand, a small model writes blanks without end.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
#: The keywords of JSON Schema that rule something out, and those that only describe.
_RULES = re.compile(
    r"type|enum|const|\$ref|(any|one|all)Of|not|if|required|format|contains|multipleOf"
    r"|(pattern|min|max|exclusive|dependen).*|.*([pP]ropert(ies|yNames)|[iI]tems)"
)
_REMARKS = re.compile(r"title|description|default|examples|definitions|(\$|x-).*")


def _unwrapped(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """JSON Schema ignores what it does not know, so these two would allow any answer."""
    if any(_RULES.fullmatch(str(key)) for key in schema):
        return schema
    if isinstance(schema.get("schema"), Mapping):  # With its name, as OpenAI has it.
        return _unwrapped(schema["schema"])
    if unknown := [key for key in schema if not _REMARKS.fullmatch(str(key))]:
        raise ValueError(f"it has {unknown[0]!r:.60}, but no keyword such as type or properties")
    return schema


def laid_out(schema: Mapping[str, Any]) -> dict[str, Any]:
    return {"x-guidance": JSON_LAYOUT, **schema}


def prompt_tail(tokenizer: Tokenizer, prompt: Sequence[int]) -> str:
    """It shows whether the chat template has begun or ended the model's reasoning."""
    return tokenizer.decode(prompt[-12:], keep_special=True).rstrip()


def _grammar(kind: str, value: Any) -> str:
    import llguidance

    if kind == "schema":
        if not isinstance(value, Mapping):
            raise ValueError("it must be a JSON object")
        form, text = "json_schema", json.dumps(laid_out(_unwrapped(value)), allow_nan=False)
    elif kind == "choices":
        if isinstance(value, str) or not value or not all(isinstance(one, str) for one in value):
            raise ValueError("it must be a list of strings, and not empty")
        form, text = "lark", "start: " + " | ".join(json.dumps(one) for one in value)
    elif isinstance(value, str):
        form, text = kind, value
    else:
        raise ValueError("it must be a string")
    if len(text) > LONGEST:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {LONGEST:,}")
    if form == "grammar" and text.count("::=") > MOST_GBNF_RULES:
        raise ValueError(f"the limit for GBNF is {MOST_GBNF_RULES:,} rules")
    return llguidance.grammar_from(form, text)  # type: ignore[arg-type]


def _compile(vocabulary: Any, grammar: str) -> Any:
    """In a thread of its own, since a stack that overflows would end the process."""
    from concurrent.futures import ThreadPoolExecutor

    import llguidance

    def work() -> Any:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # A grammar that allows nothing shows here.
        return matcher

    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                compiled = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return compiled.result()


@dataclass(frozen=True)
class _Reasoning:
    start: int
    end: int
    #: Whether it begins whatever the model wants; the tokens that must then open it, and follow it.
    certain: bool
    opening: Sequence[int]
    closing: Sequence[int]
    #: All tokens but those that would end the text before its answer.
    free: bytes


def _masks(matcher: Matcher, reasoning: _Reasoning | None) -> Generator[bytes, Any, None]:
    """Each `yield` gets the token that was then picked."""

    def mask(*also: int, base: bytes | None = None) -> bytes:
        bits = bytearray(base or matcher.mask())
        for token in also:
            bits[token // 8] |= 1 << token % 8
        return bytes(bits)

    if reasoning:
        nothing = bytes(len(reasoning.free))
        first = reasoning.start if reasoning.certain else (yield mask(reasoning.start))
        if first == reasoning.start:
            for token in reasoning.opening:
                yield mask(token, base=nothing)
            while (yield reasoning.free) != reasoning.end:
                pass
            for token in reasoning.closing:
                yield mask(token, base=nothing)
        else:
            matcher.take(first)
    while True:
        matcher.take((yield mask()))


def _find_reasoning(
    tokenizer: Tokenizer, prompt: Sequence[int], size: int, ends: Sequence[int]
) -> _Reasoning | None:
    thinking = find_thinking(tokenizer)
    start, end = tokenizer.token_id(thinking.start), tokenizer.token_id(thinking.end)
    tail = prompt_tail(tokenizer, prompt)
    # By closing the reasoning itself, a template switches it off.
    if start is None or end is None or tail.endswith(thinking.end):
        return None
    begun = tail.endswith(thinking.start + thinking.title)
    lead = "" if begun else thinking.start * bool(thinking.then) + thinking.title
    opening, closing = (
        tokenizer.encode(t, add_special_tokens=False) for t in (lead, thinking.then)
    )
    certain = begun or bool(thinking.then)
    free = ((1 << size) - 1 - sum(1 << t for t in ends)).to_bytes(size // 8 + 1, "little")
    return _Reasoning(start, end, certain, opening, closing, free)


def compile_filter(
    tokenizer: Tokenizer, options: Options, prompt: Sequence[int], size: int, ends: Sequence[int]
) -> Callable[[], Filter] | None:
    """What makes a filter for each answer, if the options ask for one. The model has `size` tokens,
    of which `ends` end a text."""
    kinds = [
        k for k in ("schema", "regex", "choices", "grammar") if getattr(options, k) is not None
    ]
    if not kinds:
        return None
    if len(kinds) > 1:
        raise InvalidArgument(f"an answer can be held to one thing only, not {' and '.join(kinds)}")
    ends = [token for token in ends if 0 <= token < size]
    if not ends:
        raise Unsupported(f"the model has no end token, so it cannot be held to a {kinds[0]}")

    kind = "list of choices" if kinds == ["choices"] else kinds[0]
    try:
        grammar = _grammar(kinds[0], getattr(options, kinds[0]))
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidArgument(f"the {kind} cannot be used: {error!s:.400}") from None
    matcher = _compile(tokenizer.for_grammars(tuple(ends)), grammar)
    Matcher(matcher, kind).check()

    reasoning = _find_reasoning(tokenizer, prompt, size, ends) if options.think_first else None
    return lambda: Filter(Matcher(matcher.deep_copy(), kind), partial(_masks, reasoning=reasoning))

"""The grammar that holds an answer to a schema, a pattern, a list or a caller's own grammar."""

import json
import re
from collections.abc import Mapping
from typing import Any

from anybit._core import InvalidArgument
from anybit.llm.options import Options
from anybit.text.masks import ANY_TOKENS, compile_grammar

#: The most characters of any of the four.
LONGEST = 200_000
#: The time to read GBNF grows with the square of its rules.
MOST_GBNF_RULES = 1000
#: JSON as `json.dumps` spaces it. Given a free hand, a small model writes blanks without end.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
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


def _grammar(kind: str, value: Any, *, beside_calls: bool) -> str:
    import llguidance

    if kind == "schema":
        if not isinstance(value, Mapping):
            raise ValueError("it must be a JSON object")
        laid_out = {"x-guidance": _LAYOUT, **_unwrapped(value)}
        form, text = "json_schema", json.dumps(laid_out, allow_nan=False)
        if beside_calls:  # In any cut into tokens, as calls are, so that neither is favoured.
            form, text = "lark", f"{ANY_TOKENS}\nstart: %json {text}"
    elif kind == "choices":
        if isinstance(value, str) or not value or not all(isinstance(one, str) for one in value):
            raise ValueError("it must be a list of strings, and not empty")
        # As one terminal. A rule could have only 2,000 alternatives.
        form, text = (
            "lark",
            "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(one) for one in value),
        )
    elif isinstance(value, str):
        form, text = kind, value
    else:
        raise ValueError("it must be a string")
    if len(text) > LONGEST:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {LONGEST:,}")
    if form == "grammar" and text.count("::=") > MOST_GBNF_RULES:
        raise ValueError(f"the limit for GBNF is {MOST_GBNF_RULES:,} rules")
    return llguidance.grammar_from(form, text)  # type: ignore[arg-type]


def kind_of(options: Options) -> str | None:
    """Which of the four options is given."""
    kinds = [
        k for k in ("schema", "regex", "choices", "grammar") if getattr(options, k) is not None
    ]
    if len(kinds) > 1:
        raise InvalidArgument(f"an answer can be held to one thing only, not {' and '.join(kinds)}")
    return next(iter(kinds), None)


def name_of(kind: str) -> str:
    return "list of choices" if kind == "choices" else kind


def compile_constraint(vocabulary: Any, options: Options, kind: str, *, beside_calls: bool) -> Any:
    try:
        return compile_grammar(
            vocabulary, _grammar(kind, getattr(options, kind), beside_calls=beside_calls)
        )
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidArgument(f"the {name_of(kind)} cannot be used: {error!s:.400}") from None

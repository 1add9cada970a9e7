"""How each family of models writes a tool call."""

import contextlib
import functools
import json
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anybit.text import reasoning

Json = dict[str, Any]


@dataclass(frozen=True)
class Syntax:
    #: What a chat template of this family contains.
    sign: str
    #: Where the calls begin. If it is empty, they can only be the whole answer.
    opening: str
    #: The calls, piece by piece: `first call between call ... last`. NAME stands for the tool's
    #: name as JSON, BARE for the name itself, ARGUMENTS for a JSON object, and ANY for any text.
    call: tuple[str, ...]
    first: tuple[str, ...] = ()
    between: tuple[str, ...] | None = ()
    last: tuple[str, ...] = ()
    #: The pieces that a tokenizer may have as special tokens.
    markers: tuple[str, ...] = ()
    #: A call's id must have so many letters, if not 0.
    id_length: int = 0
    #: If not empty, ARGUMENTS are written one by one, as KEY and VALUE, with `comma` between them.
    #: A string then has `quote` on both sides, and nothing in it is escaped.
    argument: tuple[str, ...] = ()
    comma: str = ""
    quote: str = ""


def _object(key: str) -> tuple[str, ...]:
    return '{"name": ', "NAME", f', "{key}": ', "ARGUMENTS", "}"


_TAGS = ("<tool_call>", "</tool_call>")
_CALLS, _ARGS = "[TOOL_CALLS]", "[ARGS]"
#: Qwen's too, and what a model is taught whose template knows no tools.
HERMES = Syntax(
    _TAGS[0],
    _TAGS[0],
    (_TAGS[0], "\n", *_object("arguments"), "\n", _TAGS[1]),
    between=("\n",),
    markers=_TAGS,
)
QWEN_XML = Syntax(
    "<function=",
    _TAGS[0],
    (_TAGS[0], "\n<function=", "BARE", ">\n", "ARGUMENTS", "</function>\n", _TAGS[1]),
    between=("\n",),
    markers=_TAGS,
    argument=("<parameter=", "KEY", ">\n", "VALUE", "\n</parameter>\n"),
)
_GEMMA = ("<|tool_call>", "<tool_call|>", '<|"|>')
GEMMA = Syntax(
    _GEMMA[0],
    _GEMMA[0],
    (_GEMMA[0], "call:", "BARE", "{", "ARGUMENTS", "}", _GEMMA[1]),
    markers=_GEMMA,
    argument=("KEY", ":", "VALUE"),
    comma=",",
    quote=_GEMMA[2],
)
_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END = reasoning.HARMONY.markers
HARMONY = Syntax(
    _CHANNEL,
    _CHANNEL,
    (_CHANNEL, "commentary to=functions.", "BARE", " ", _CONSTRAIN, "json", _MESSAGE, "ARGUMENTS"),
    first=(_CHANNEL, "analysis", _MESSAGE, "ANY", _END, _START, "assistant"),
    between=None,
    markers=reasoning.HARMONY.markers,
)
SYNTAXES = (
    HARMONY,
    GEMMA,
    QWEN_XML,
    HERMES,
    # Mistral, since and before its 11th tokenizer.
    Syntax(
        _ARGS, _CALLS, (_CALLS, "BARE", _ARGS, "ARGUMENTS"), markers=(_CALLS, _ARGS), id_length=9
    ),
    Syntax(_CALLS, _CALLS, _object("arguments"), (_CALLS, "["), (", ",), ("]",), (_CALLS,), 9),
    # Llama 3, which makes one call at a time.
    Syntax('"parameters": ', "", _object("parameters"), between=None),
)


@dataclass(frozen=True)
class Tools:
    #: Each has a `name`, and may have a `description` and `parameters`.
    functions: Sequence[Json] = ()
    may_call: bool = True
    must_call: bool = False
    #: The one that must be called.
    chosen: str | None = None
    parallel: bool = True

    def for_template(self, syntax: Syntax | None) -> list[Json]:
        needed = {"description": ""} if syntax in (HARMONY, GEMMA) else {}
        return [{"type": "function", "function": needed | f} for f in self.functions]

    def argument_schemas(self, name: str) -> Json:
        """By key. One that only refers to a definition is replaced by that."""
        whole = next((f.get("parameters") for f in self.functions if f["name"] == name), None) or {}

        def resolved(schema: Any) -> Json:
            with contextlib.suppress(AttributeError, LookupError, TypeError):
                schema = functools.reduce(operator.getitem, schema["$ref"].split("/")[1:], whole)
            return schema if isinstance(schema, dict) else {}

        listed = whole.get("properties")
        return {k: resolved(v) for k, v in listed.items()} if isinstance(listed, dict) else {}


def takes_text(schema: Json) -> bool:
    kinds, choices, forms = (schema.get(key) for key in ("type", "enum", "anyOf"))
    return (
        "string" in (kinds if isinstance(kinds, list) else [kinds])
        or (isinstance(choices, list) and all(isinstance(choice, str) for choice in choices))
        or (isinstance(forms, list) and any(isinstance(f, dict) and takes_text(f) for f in forms))
    )


def find_syntax(template: str) -> Syntax | None:
    """None if the template knows no tools."""
    return next((s for s in SYNTAXES if s.sign in template and "tools" in template), None)


def as_harmony(message: Json) -> Json:
    """Its template has another name for the reasoning, and takes a call's text for that."""
    thought = None if message.get("content") else message.get("reasoning_content")
    return message | {"thinking": thought, "content": message.get("content") or ""}


def text_of(message: Json) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def teach(messages: Sequence[Json], tools: Tools) -> list[Json]:
    """The conversation for a template that knows no tools: all about them becomes plain text."""
    taught: list[Json] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        text = text_of(message)
        for call in message.get("tool_calls") or ():
            written = json.dumps(call["function"], ensure_ascii=False)
            text += "\n" * bool(text) + f"<tool_call>\n{written}\n</tool_call>"
        if message["role"] == "tool":
            earlier = taught.pop()["content"] + "\n" if before.get("role") == "tool" else ""
            text = f"{earlier}<tool_response>\n{text}\n</tool_response>"
        taught.append({"role": message["role"].replace("tool", "user"), "content": text})
    if tools.functions:
        opening = taught.pop(0)["content"] + "\n\n" if taught[0]["role"] == "system" else ""
        lesson = (
            "These functions are available:\n"
            + "\n".join(json.dumps(function, ensure_ascii=False) for function in tools.functions)
            + '\n\nTo use one, write:\n<tool_call>\n{"name": "its name", "arguments": {...}}\n'
            + "</tool_call>"
        )
        taught.insert(0, {"role": "system", "content": opening + lesson})
    return taught

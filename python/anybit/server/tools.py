"""How each family of models writes a tool call, and a grammar that makes it write one."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anybit._core import InvalidArgument
from anybit.text.constraints import laid_out

Json = dict[str, Any]


@dataclass(frozen=True)
class Syntax:
    #: What a chat template of this family contains.
    sign: str
    #: Where the calls begin. If it is empty, they can only be the whole answer.
    opening: str
    #: The calls, piece by piece: `first call between call ... last`. NAME stands for the tool's
    #: name as JSON, BARE for the name itself, and ARGUMENTS for a JSON object.
    call: tuple[str, ...]
    first: tuple[str, ...] = ()
    between: tuple[str, ...] | None = ()
    last: tuple[str, ...] = ()
    #: The pieces that a tokenizer may have as special tokens.
    markers: tuple[str, ...] = ()
    #: A call's id must have so many letters, if not 0.
    id_length: int = 0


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
SYNTAXES = (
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

    def for_template(self) -> list[Json]:
        return [{"type": "function", "function": function} for function in self.functions]


def find_syntax(template: str) -> Syntax | None:
    """None if the template knows no tools."""
    return next((s for s in SYNTAXES if s.sign in template and "tools" in template), None)


def grammar_of_calls(syntax: Syntax, tools: Tools, special: Mapping[str, int]) -> str:
    """In Lark. `special` has the ids of the markers that a grammar cannot spell."""
    functions = [f for f in tools.functions if tools.chosen in (None, f["name"])]
    if not functions:
        raise InvalidArgument(f"tool_choice asks for {tools.chosen or 'a tool'}, which tools lacks")

    def spelled(pieces: Sequence[str], function: Json | None = None) -> str:
        rules = {marker: f"<[{token}]>" for marker, token in special.items()}
        if function:
            schema = function.get("parameters") or {"properties": {}, "additionalProperties": False}
            rules["BARE"] = json.dumps(function["name"])
            rules["NAME"] = json.dumps(rules["BARE"])
            rules["ARGUMENTS"] = "%json " + json.dumps(laid_out({**schema, "type": "object"}))
        return " ".join(rules.get(piece) or json.dumps(piece) for piece in pieces)

    several = tools.parallel and tools.chosen is None and syntax.between is not None
    more = f"({spelled(syntax.between or ())} call)*" if several else ""
    calls = "\n  | ".join(spelled(syntax.call, function) for function in functions)
    return f"start: {spelled(syntax.first)} call {more} {spelled(syntax.last)}\ncall: {calls}\n"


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

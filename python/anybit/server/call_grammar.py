"""A grammar, in Lark, that makes a model call a tool."""

import json
from collections.abc import Mapping, Sequence

from anybit._core import InvalidArgument
from anybit.llm.constraints import laid_out
from anybit.server.tools import Json, Syntax, Tools, takes_text


class _Writer:
    def __init__(self, syntax: Syntax, tools: Tools, special: Mapping[str, int]) -> None:
        self._syntax = syntax
        self._tools = tools
        self._known = {marker: f"<[{token}]>" for marker, token in special.items()}
        self._known["ANY"] = "/(?s:.*)/"
        self.rules: list[str] = []

    def spelled(self, pieces: Sequence[str], **own: str) -> str:
        known = self._known | own
        return " ".join(known.get(piece) or json.dumps(piece) for piece in pieces if piece)

    def _rule(self, body: str, options: str = "") -> str:
        self.rules.append(f"part{len(self.rules)}{options}: {body}")
        return f"part{len(self.rules) - 1}"

    def _argument(self, key: str, schema: Json, definitions: Json) -> str:
        """Of a string's constraints, only a list of choices is held to."""
        pieces, quote = self._syntax.argument, self._syntax.quote
        if not takes_text(schema):
            value = "%json " + json.dumps(laid_out(definitions | schema))
        elif isinstance(choices := schema.get("enum"), list):
            either = " | ".join(json.dumps(str(choice)) for choice in choices)
            value = self.spelled([quote, "TEXT", quote], TEXT=f"({either})")
        elif quote in self._known:
            value = self.spelled([quote, "ANY", quote])
        else:  # The text ends where what closes it first appears.
            closing, pieces = (quote, pieces) if quote else (pieces[-1], pieces[:-1])
            text = self._rule(self._known["ANY"], f"[suffix={json.dumps(closing)}]")
            value = self.spelled([quote, "TEXT"], TEXT=text)
        return self._rule(self.spelled(pieces, KEY=json.dumps(key), VALUE=value))

    def _one_by_one(self, name: str, whole: Json) -> str:
        definitions: Json = {key: whole[key] for key in ("$defs", "definitions") if key in whole}
        required = whole["required"] if isinstance(whole.get("required"), list) else []
        comma = self.spelled([self._syntax.comma])
        # From the last: the ways to begin with this argument or a later one, and to go on.
        beginning = rest = '""'
        for key, schema in reversed(self._tools.argument_schemas(name).items()):
            own = self._argument(key, schema, definitions)
            beginning = self._rule(f"{own} {rest}" + ("" if key in required else f" | {beginning}"))
            rest = self._rule(f"({comma} {own}){'' if key in required else '?'} {rest}")
        return beginning

    def call(self, function: Json) -> str:
        schema = function.get("parameters") or {"properties": {}, "additionalProperties": False}
        arguments = (
            self._one_by_one(function["name"], schema)
            if self._syntax.argument
            else "%json " + json.dumps(laid_out({**schema, "type": "object"}))
        )
        bare = json.dumps(function["name"])
        return self.spelled(
            self._syntax.call, BARE=bare, NAME=json.dumps(bare), ARGUMENTS=arguments
        )


def grammar_of_calls(syntax: Syntax, tools: Tools, special: Mapping[str, int]) -> str:
    """`special` has the ids of the markers that a grammar cannot spell."""
    functions = [f for f in tools.functions if tools.chosen in (None, f["name"])]
    if not functions:
        raise InvalidArgument(f"tool_choice asks for {tools.chosen or 'a tool'}, which tools lacks")
    writer = _Writer(syntax, tools, special)
    several = tools.parallel and tools.chosen is None and syntax.between is not None
    more = f"({writer.spelled(syntax.between or ())} call)*" if several else ""
    calls = "\n  | ".join(map(writer.call, functions))
    start = f"start: {writer.spelled(syntax.first)} call {more} {writer.spelled(syntax.last)}"
    return "\n".join([start, f"call: {calls}", *writer.rules, ""])

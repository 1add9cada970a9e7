"""Tells a model of its tools: through the chat template, or else in the system prompt."""

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from anybit.text.dialect.abilities import Abilities, conversation
from anybit.text.dialect.syntaxes import Syntax
from anybit.text.dialect.tools import Json, as_json, branches, map_schemas, properties_of, types_of

_MARK = re.compile(r"Word\d+X")


def lesson(syntax: Syntax, functions: Sequence[Json]) -> str:
    """For a template that lists no tools."""
    example = syntax.write([("its name", {"key": "value"})]).replace('{"key": "value"}', "{...}")
    listed = "\n".join(map(as_json, functions))
    return f"These functions are available:\n{listed}\n\nTo use one, write:\n{example}"


def _listed(functions: Sequence[Json]) -> list[Json]:
    return [{"type": "function", "function": function} for function in functions]


def _described(function: Json, rest: Json) -> Json:
    more = f"Parameters, as JSON Schema: {as_json(rest)}"
    return function | {"description": f"{function['description']}\n{more}".lstrip()}


def _simplest(function: Json) -> Json:
    """For a template that fails on its schema. That goes into the description."""
    root = function["parameters"]

    def simple(schema: Any) -> Json:
        first = min(types_of(branches(schema, root)[0]), key=lambda t: (t != "string", t))
        return {"type": first, "description": ""} | ({"items": {}} if first == "array" else {})

    properties = {key: simple(schema) for key, schema in properties_of(root).items()}
    return _described(function, root) | {"parameters": {"type": "object", "properties": properties}}


def declared(functions: Sequence[Json], can: Abilities) -> list[Json]:
    """The template's variable `tools`. Templates that write a schema in a notation of their own
    leave parts of it out, or fail on it. Such parts go into the tool's description."""
    marks = (f"Word{i}X" for i in itertools.count())
    user = conversation("user")

    def mark(schema: Json) -> Json:
        if schema.get("description"):
            schema["description"] = next(marks)
        if isinstance(choices := schema.get("enum"), list):
            schema["enum"] = [next(marks) if isinstance(one, str) else one for one in choices]
        if isinstance(schema.get("properties"), dict):
            names.update(schema["properties"])
        return schema

    def text_of(chosen: Sequence[Json]) -> str:
        return can.text_of(user, tools=_listed(chosen))

    names: set[str] = set()
    marked = [one | {"parameters": map_schemas(one["parameters"], mark)} for one in functions]
    for one in marked:  # A name such as `type` would be found in the text even if it is left out.
        for schema in properties_of(one["parameters"]).values():
            if isinstance(schema, dict) and not schema.get("description"):
                schema["description"] = next(marks)
    works = [True] * len(marked)
    if not (text := text_of(marked)):
        works = [bool(text_of([one])) for one in marked]
        text = text_of(list(itertools.compress(marked, works)))
    shown = set(_MARK.findall(text)) | set(re.findall(r"[\w-]+", text))
    lost = {name for name in names if name not in shown and name.isascii() and name.isidentifier()}

    def is_lost(schema: Any) -> bool:
        written = json.dumps(schema)
        keys = re.findall(r'"(\w+)": \{', written) if lost else ()
        return not shown.issuperset(_MARK.findall(written)) or not lost.isdisjoint(keys)

    def mended(function: Json, probe: Json) -> Json:
        root, listed = function["parameters"], properties_of(probe)
        rest = {
            key: root[key] for key in root if key != "properties" and is_lost({key: probe[key]})
        }
        if missing := [key for key, schema in listed.items() if is_lost({key: schema})]:
            rest = {"properties": {key: root["properties"][key] for key in missing}} | rest
        return _described(function, rest) if rest else function

    return _listed(
        [
            mended(function, probe["parameters"]) if fits else _simplest(function)
            for function, probe, fits in zip(functions, marked, works, strict=True)
        ]
    )

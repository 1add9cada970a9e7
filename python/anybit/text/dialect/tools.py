"""The tools that a model is offered, and what their schemas allow."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from anybit._core import InvalidArgument
from anybit.text.chat_template import as_plain_data

Json = dict[str, Any]

MOST_TOOLS = 1024
#: The characters of a tool's name. Any other ends it in some syntax.
NAME = re.compile(r'[^\s<>"`\\\[\]{}]*')
ALL_TYPES = frozenset(("string", "integer", "number", "boolean", "null", "array", "object"))
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
#: The keywords of JSON Schema that hold schemas: by name; and one, or a list.
_NAMED = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_INNER = (
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else", "contains"),
)
_MOST_BRANCHES = 256


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def type_of(value: Any) -> str:
    return "null" if value is None else _TYPES.get(type(value), "object")


def map_schemas(schema: Any, change: Callable[[Json], Json]) -> Any:
    """A copy in which `change` has been given every schema, the inner ones first."""
    if isinstance(schema, list):
        return [map_schemas(one, change) for one in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _NAMED and isinstance(value, dict):
            copy[key] = {name: map_schemas(one, change) for name, one in value.items()}
        elif key in _INNER:
            copy[key] = map_schemas(value, change)
    return change(copy)


def properties_of(schema: Json) -> Json:
    listed = schema.get("properties")
    return listed if isinstance(listed, dict) else {}


def required_of(schema: Json) -> list[str]:
    listed = schema.get("required")
    return [key for key in listed if isinstance(key, str)] if isinstance(listed, list) else []


def referred(schema: Json, root: Json) -> Json | None:
    """The part of `root` that its `$ref` names, if there is one."""
    start, *path = unquote(str(schema.get("$ref"))).split("/")
    found: Any = root if start == "#" else None
    try:
        for step in path:
            key = step.replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return found if isinstance(found, dict) else None


def _both(one: Json, other: Json) -> Json:
    merged = one | other
    if "properties" in merged:
        merged["properties"] = properties_of(one) | properties_of(other)
    return merged | {"required": [*required_of(one), *required_of(other)]}


def branches(schema: Any, root: Json) -> list[Json]:
    """The schemas of which a value must fit one, with no reference or choice at their top."""
    steps = iter(range(_MOST_BRANCHES))

    def expand(one: Any) -> Iterator[Json]:
        if not isinstance(one, dict) or next(steps, None) is None:
            yield {}
            return
        key = next((key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in one), "")
        rest, inner = {k: v for k, v in one.items() if k != key}, one.get(key)
        if key == "$ref":
            inner = [referred(one, root)]
        if not key:
            yield one
        elif not isinstance(inner, list) or not inner:
            yield from expand(rest)
        else:
            rest |= {"allOf": inner[1:]} if key == "allOf" else {}
            choices = inner[:1] if key == "allOf" else inner
            for choice in choices if len(choices) < _MOST_BRANCHES else [{}]:
                for branch in expand(choice):
                    yield from expand(_both(rest, branch))

    return list(itertools.islice(expand(schema), 2 * _MOST_BRANCHES))


def choices_of(branch: Json) -> list[Any] | None:
    choices = [branch["const"]] if "const" in branch else branch.get("enum")
    return choices if isinstance(choices, list) else None


def types_of(branch: Json) -> frozenset[str]:
    if (choices := choices_of(branch)) is not None:
        return frozenset(map(type_of, choices))
    given = branch.get("type")
    named = ALL_TYPES & set(map(str, given if isinstance(given, list) else [given]))
    named |= {"integer"} if "number" in named else set()
    return named | {"null"} if named and branch.get("nullable") else named or ALL_TYPES


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=lambda: {"type": "object", "properties": {}})
    #: A schema that cannot be enforced is an error, and is not relaxed.
    strict: bool = False
    #: It can be called, but is not listed in the prompt. A tool's result may tell of it.
    deferred: bool = False

    def plain(self) -> Json:
        """Some templates count on all three."""
        return {"name": self.name, "description": self.description, "parameters": self.parameters}

    def types_of(self, key: str) -> frozenset[str]:
        """The JSON types that an argument may have."""
        root = self.parameters
        own = [properties_of(b)[key] for b in branches(root, root) if key in properties_of(b)]
        kinds = (types_of(branch) for schema in own for branch in branches(schema, root))
        return frozenset().union(*kinds) or ALL_TYPES


@dataclass(frozen=True)
class Tools:
    offered: Sequence[Tool] = ()
    #: Whether the answer must be a call.
    required: bool = False
    #: The names of those that may be called; None is all.
    allowed: Sequence[str] | None = None
    parallel: bool = True

    def __post_init__(self) -> None:
        if len(self.offered) > MOST_TOOLS:
            raise InvalidArgument(f"tools has {len(self.offered):,}; the limit is {MOST_TOOLS:,}")
        names = {tool.name for tool in self.offered}
        if odd := sorted(name for name in names if not name or not NAME.fullmatch(name)):
            raise InvalidArgument(f"a tool's name has no blank, quote or bracket: {odd[0]!r:.80}")
        if lacking := [name for name in self.allowed or () if name not in names]:
            raise InvalidArgument(
                f"tool_choice asks for {lacking[0]!r:.80}, which tools lacks; "
                f"it has {sorted(names)!r:.200}"
            )
        if self.required and not self.callable:
            raise InvalidArgument("tool_choice requires a call, but tools lacks any; give some")

    @functools.cached_property
    def callable(self) -> dict[str, Tool]:
        allowed = None if self.allowed is None else set(self.allowed)
        return {t.name: t for t in self.offered if allowed is None or t.name in allowed}


def _tool_of(given: Any) -> Tool:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InvalidArgument(f"a tool must be a dict with a name, not {given!r:.60}")
    schemas = map(function.get, ("parameters", "input_schema", "inputSchema"))
    schema = next(filter(None, schemas), Tool("").parameters)
    if not isinstance(schema, dict):
        raise InvalidArgument(f"the parameters of {function['name']!r:.80} must be a JSON schema")
    description = str(function.get("description") or "")
    return Tool(function["name"], description, schema, bool(function.get("strict")))


def tools_of(
    given: Tools | Sequence[Mapping[str, Any]] | None, choice: str = "auto", parallel: bool = True
) -> Tools:
    """From the options of `anybit.Options`."""
    if isinstance(given, Tools):
        return given
    if not isinstance(listed := as_plain_data(given or []), list):
        raise InvalidArgument(f"tools is {given!r:.60}, but must be a list")
    if not isinstance(choice, str):
        raise InvalidArgument("tool_choice must be auto, none, required, or a tool's name")
    offered = [] if choice == "none" else list(map(_tool_of, listed))
    if choice in ("auto", "none", "required"):
        return Tools(offered, choice == "required", parallel=parallel)
    return Tools(offered, required=True, allowed=[choice], parallel=False)


def _parsed_call(given: Any) -> Json:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise InvalidArgument(f"a tool call must have a function with a name, not {given!r:.60}")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments.strip() or "{}")
    if not isinstance(arguments, dict):  # As when a call was cut off.
        arguments = {} if arguments is None else {"input": arguments}
    own = {"name": str(function["name"]), "arguments": arguments}
    return {"type": "function", **given, "function": function | own}


def with_parsed_calls(message: Json) -> Json:
    """Chat templates take the arguments of a call as an object."""
    if not (calls := message.get("tool_calls")):
        return message
    if message["role"] != "assistant":
        raise InvalidArgument("only an assistant's message can have tool_calls")
    listed = calls if isinstance(calls, list) else [calls]
    return message | {"tool_calls": list(map(_parsed_call, listed))}

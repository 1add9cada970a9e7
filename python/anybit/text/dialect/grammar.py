"""A grammar, in llguidance's Lark, that holds a model's calls to the tools' schemas.

It allows every way of writing a valid call that models use: any order of arguments, and any cut
into tokens. So it changes only the calls that would have been wrong.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from anybit._core import InvalidArgument
from anybit.text.dialect.syntaxes import Piece, Syntax, pieces_of
from anybit.text.dialect.tools import (
    ALL_TYPES,
    Json,
    Tool,
    Tools,
    branches,
    choices_of,
    map_schemas,
    properties_of,
    referred,
    required_of,
    types_of,
)
from anybit.text.masks import ANY_TOKENS

T = TypeVar("T")

LONGEST = 1_000_000
#: Given a free hand, a small model writes blanks without end.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LAYOUT |= {"json_allow_general_unicode_escapes": True}
_TERMINALS = r"""
BLANKS: /[ \n\t]{1,16}/
ANY: /(?s:.*)/
WORD: /[A-Za-z0-9_-]{1,64}/
KEY: /[^,:{}\[\]<>"\s][^,:{}\[\]<>"\n]*/
QUOTED_KEY: /"[^"\\\x00-\x1f]*"/
UNESCAPED: /[^'\\]*/
ESCAPED: /([^'\\]|\\[^auvxNU0-9\n\/]|\\x[0-9a-f]{2}|\\u[0-9a-ce-f][0-9a-f]{3})*/
"""
_REMARKS = ("description", "title", "examples", "default", "$schema", "$comment", "$id")
#: The keywords of an object that is written member by member, and those of any value's shape.
_MEMBERS = ("type", "properties", "required", "additionalProperties", "$defs", "definitions")
_SHAPE = (*_MEMBERS, "items", "enum", "const", "anyOf", "oneOf", "$ref")
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]|\\[1-9]")
_PYTHON = {"boolean": '"True" | "False"', "null": '"None"'}
#: A rule's parameter has a bit for each member that has been written.
_BITS = 64


def _text_terminal(branch: Json) -> str:
    """For a string that is not escaped."""
    if (choices := choices_of(branch)) is not None:
        return " | ".join(json.dumps(choice) for choice in choices if isinstance(choice, str))
    least, most = int(branch.get("minLength", 0)), branch.get("maxLength")
    rules = [f"/(?s:.{{{least},{'' if most is None else int(most)}}})/"]
    if isinstance(pattern := branch.get("pattern"), str):
        import llguidance

        start, inner, end = re.split(r"(?s)\A(\^?)(.*?)((?<!\\)\$|)\Z", pattern)[1:4]
        free = "(?s:.*)"
        inner = llguidance.regex_to_lark(inner)
        rules.append(f"/{free * (not start)}({inner}){free * (not end)}/")
    return " & ".join(rules)


def _array(branch: Json, item: str, comma: str) -> str:
    least, most = int(branch.get("minItems", 0)), branch.get("maxItems")
    count = f"{max(least - 1, 0)},{'' if most is None else max(int(most) - 1, 0)}"
    return f'"[" ({item} ({comma} {item}){{{count}}}){"?" * (not least)} "]"'


class _Writer:
    def __init__(self, special: Mapping[str, int], *, alone: bool) -> None:
        self._special = special
        self._cuts = "|".join([*map(re.escape, sorted(special, key=len, reverse=True)), r"\s+"])
        self._alone = alone
        self._tool = Tool("")
        self._nested: dict[str, str] = {}
        self.length = 0
        self.rules: list[str] = []

    def _rule(self, body: str, options: str = "", name: str = "") -> str:
        name = name or f"r{len(self.rules)}"
        self.rules.append(f"{name}{options}: {body}")
        self.length += len(body)
        if self.length > LONGEST:
            raise ValueError(f"its grammar passes the limit of {LONGEST:,} characters")
        return name

    def _literal(self, text: str) -> str:
        special = self._special
        return " ".join(
            f"<[{special[one]}]>"
            if one in special
            else json.dumps(one)
            if one.strip()
            else "BLANKS?"
            for one in filter(None, re.split(f"({self._cuts})", text))
        )

    def spelled(self, pieces: Sequence[Piece], **words: str) -> str:
        def one(piece: Piece) -> str:
            if isinstance(piece, str):
                return (
                    ({"ID": "WORD"} | words)[piece[1:]] if piece[0] == "$" else self._literal(piece)
                )
            blank = '" " ' * bool(re.match(r" \w", piece[0]))  # Or it would lengthen a name.
            return f"({blank}{self.spelled(piece, **words)})?"

        return " ".join(map(one, pieces))

    def _json(self, schema: Json | bool) -> str:
        """With its own copy of each schema that it refers to."""
        places: dict[str, int] = {}
        wanted = [schema if isinstance(schema, dict) else {}]

        def renamed(one: Json) -> Json:
            one = {key: value for key, value in one.items() if key not in ("$defs", "definitions")}
            if (target := referred(one, self._tool.parameters)) is None:
                return one
            if places.setdefault(one["$ref"], len(wanted)) == len(wanted):
                wanted.append(target)
            return one | {"$ref": f"#/$defs/{places[one['$ref']]}"}

        own, *others = (map_schemas(one, renamed) for one in wanted)  # The list grows meanwhile.
        own |= {"$defs": {str(i): one for i, one in enumerate(others, 1)}} if others else {}
        options = {"x-guidance": _LAYOUT | {"lenient": not self._tool.strict}}
        return self._rule("%json " + json.dumps(own | options))

    def _text(self, terminal: str, closing: str) -> str:
        """With what closes it, which ends it where it first appears."""
        if closing in self._special:
            return f"{self._rule(terminal, name=f'T{len(self.rules)}')} {self._literal(closing)}"
        return self._rule(terminal, f"[suffix={json.dumps(closing)}]")

    def _members(
        self, schema: Json, member: Callable[[str, Any], str], comma: str, any_key: str = "KEY"
    ) -> str:
        """In any order. `member` makes the rule for one from its key's rule and its schema."""
        listed = dict.fromkeys(required_of(schema), True) | properties_of(schema)
        more = schema.get("additionalProperties")
        if more is None:  # A model that must call is not asked to make arguments up.
            more = not listed and not (self._alone and "properties" in schema)
        quoted = any_key == "QUOTED_KEY"
        keys = [json.dumps(json.dumps(k, ensure_ascii=False) if quoted else k) for k in listed]
        members = list(map(member, keys, listed.values()))
        if more:
            other = any_key + f" & ~({' | '.join(keys)})" * bool(keys)
            members.append(member(self._rule(other, name=f"T{len(self.rules)}"), more))
        if not listed:
            return f"({members[0]} ({comma} {members[0]})*)?" if more else ""
        name, once = f"m{len(self.rules)}", min(len(listed), _BITS)
        needed = min(len(set(required_of(schema))), _BITS)
        ways = [f"{own} {name}_::set_bit({i}) %if bit_clear({i})" for i, own in enumerate(members)]
        ways[once:] = (f"{own} {name}_::_" for own in members[once:])
        self._rule("\n  | ".join(ways), "::_", name)
        end = '""' + f" %if is_ones([0:{needed}])" * bool(needed)
        left = f" %if not(is_ones([0:{once}]))" * (len(members) == once)
        self._rule(f"{end}\n  | {comma} {name}::_{left}", "::_", f"{name}_")
        return self._rule(f"{name}::0") + "?" * (not needed)

    def _json_object(self, schema: Json) -> str:
        def member(key: str, own: Json) -> str:
            return self._rule(f'{key} ":" BLANKS? {self._json(own)}')

        if schema.keys() - _MEMBERS:
            return self._json(schema | {"type": "object"})
        members = self._members(schema, member, '"," BLANKS?', "QUOTED_KEY")
        return f'"{{" BLANKS? {members} BLANKS? "}}"'

    def _quoted(self, schema: Json, quote: str) -> str:
        """Any value, as Gemma writes it."""
        if (known := json.dumps(schema)) in self._nested:
            return self._nested[known]
        name = self._nested[known] = f"v{len(self.rules)}_{len(self._nested)}"

        def member(key: str, own: Json) -> str:
            return self._rule(f'{key} ":" " "? {self._quoted(own, quote)}')

        ways, comma = [], '"," " "?'
        for branch in branches(schema, self._tool.parameters):
            types = types_of(branch)
            if "string" in types:
                ways.append(f"{self._literal(quote)} {self._text(_text_terminal(branch), quote)}")
            if "object" in types:
                ways.append(f'"{{" {self._members(branch, member, comma)} "}}"')
            if "array" in types:
                ways.append(_array(branch, self._quoted(branch.get("items", {}), quote), comma))
            if scalars := sorted(types - {"string", "object", "array"}):
                ways += [self._json(branch | {"type": scalars}), *['"None"'] * ("null" in types)]
        return self._rule(" | ".join(ways), name=name)

    def _pythonic(self, schema: Json, depth: int = 2) -> str:
        """Any value in JSON; or a string, a constant or a list of those, as Python writes it."""
        ways = [self._json(schema)]
        for branch in branches(schema, self._tool.parameters):
            types = types_of(branch)
            is_free = not branch.keys() & {"enum", "const", "pattern", "minLength", "maxLength"}
            if "string" in types and "format" not in branch and (text := _text_terminal(branch)):
                own = "ESCAPED" if is_free else f"({text}) & UNESCAPED"
                ways.append(self._rule(f'"\'" ({own}) "\'"', name=f"T{len(self.rules)}"))
            if choices_of(branch) is None:
                ways += (_PYTHON[kind] for kind in sorted(types & _PYTHON.keys()))
            if "array" in types and depth and branch.keys() <= {"type", "items", "minItems"}:
                ways.append(
                    _array(branch, self._pythonic(branch.get("items", {}), depth - 1), '"," " "?')
                )
        return self._rule(" | ".join(ways))

    def _argument(self, syntax: Syntax, key: str, schema: Json) -> str:
        """One whose strings have no quotes."""
        *before, last, _, closing = map(str, pieces_of(syntax.argument))
        found = branches(schema, self._tool.parameters)
        others = frozenset().union(*map(types_of, found)) - {"string"}
        texts = [_text_terminal(branch) for branch in found if "string" in types_of(branch)]
        line, values = '"\\n"?' * last.endswith("\n"), {}
        if texts and "$IS_TEXT" not in before:  # Then every text is read as an allowed type.
            texts += ["ANY" if others - {"null"} else '"null" | "None"'] * bool(others)
            others = frozenset()
        if texts:
            values["true"] = self._text(f"{line} ({' | '.join(texts)}) {line}", closing.strip())
        if others:
            own = {"allOf": [schema, {"type": sorted(others)}]} if texts else schema
            forms = [self._json(own), *(_PYTHON[kind] for kind in sorted(others & _PYTHON.keys()))]
            values["false"] = f"{line} ({' | '.join(forms)}) {self._literal(closing.rstrip())}"
        head = [*before, last.rstrip()]
        ways = (
            f"{self.spelled(head, KEY=key, IS_TEXT=json.dumps(told))} {value} BLANKS?"
            for told, value in values.items()
        )
        return self._rule(" | ".join(ways))

    def _arguments(self, syntax: Syntax) -> str:
        root = self._tool.parameters
        if syntax.quote:
            return self._quoted(root | {"type": "object"}, syntax.quote)
        if syntax.has_keywords:

            def keyword(key: str, own: Json) -> str:
                return self._rule(f'{key} "=" {self._pythonic(own)}')

            ways = [
                self._members(branch, keyword, '"," BLANKS?', "WORD")
                for branch in branches(root, root)
            ]
            return " | ".join(f'"(" BLANKS? {way} BLANKS? ")"' for way in ways)
        if not syntax.argument:
            return self._json_object(root)
        ways = [
            self._members(branch, lambda key, own: self._argument(syntax, key, own), "")
            for branch in branches(root, root)
        ]
        return " | ".join(way or '""' for way in ways)

    def calls(self, forms: Sequence[Syntax], tools: Sequence[Tool], *, several: bool) -> str:
        """The rule for a list of calls, or for one where the syntax has no lists."""
        calls: dict[Syntax, list[str]] = {form: [] for form in forms}
        for self._tool in tools:
            self._nested = {}
            arguments: dict[tuple[str, str], str] = {}
            for form in forms:
                if (kind := (form.argument, form.quote)) not in arguments:
                    arguments[kind] = self._rule(self._arguments(form))
                words = {"NAME": json.dumps(self._tool.name), "ARGUMENTS": arguments[kind]}
                calls[form].append(self.spelled(pieces_of(form.call), **words))
        lists = []
        for form, ways in calls.items():
            call = self._rule("\n  | ".join(ways))
            first, between, last = (
                self.spelled(pieces_of(pattern))
                for pattern in (form.first, form.between, form.last)
            )
            is_list = self._alone or form.first or not form.opening
            more = f"(BLANKS? {between} {call})*" if several and is_list else ""
            # A model that calls by its own choice may go on with text.
            rest = "BLANKS?" if self._alone or not form.opening else "ANY"
            lists.append(f"{first} {call} {more} {last} {rest}")
        return "\n  | ".join(lists)


def _relaxed(tool: Tool, level: int) -> Tool:
    """Level 0 drops only what is known to be in the way. Level 1 keeps the shape of the arguments,
    level 2 their names, and level 3 allows any object."""
    root = tool.parameters

    def is_in_the_way(schema: Json, key: str) -> bool:
        value = schema[key]
        if key == "type":
            return not ALL_TYPES.issuperset(map(str, value if isinstance(value, list) else [value]))
        if key == "$ref":
            return referred(schema, root) is None
        if key == "required":
            return not isinstance(value, list)
        return key == "pattern" and bool(_LOOKS_AROUND.search(str(value)))

    def change(schema: Json) -> Json:
        kept = (key for key in schema if key not in _REMARKS and (key in _SHAPE or not level))
        return {key: schema[key] for key in kept if tool.strict or not is_in_the_way(schema, key)}

    names = {"properties": dict.fromkeys(properties_of(root), True), "required": required_of(root)}
    return replace(tool, parameters=map_schemas([root, root, names, {}][level], change))


def compile_calls(
    syntax: Syntax,
    tools: Tools,
    special: Mapping[str, int],
    compile_lark: Callable[[str], T],
    *,
    alone: bool,
) -> T:
    """`special` has the ids of the tokens that a grammar cannot spell. `compile_lark` raises
    ValueError for what it cannot enforce. That is then relaxed, unless the tool is strict.
    With `alone`, the calls are the whole answer."""

    written = 0

    def compiled(chosen: Sequence[Tool]) -> T:
        nonlocal written
        writer = _Writer(special, alone=alone)
        try:
            start = writer.calls(syntax.forms, chosen, several=tools.parallel)
        except (TypeError, RecursionError, OverflowError):
            raise ValueError("it is no valid JSON schema, or is nested too deeply") from None
        finally:
            written += writer.length
        return compile_lark("\n".join([ANY_TOKENS, f"start: {start}", *writer.rules, _TERMINALS]))

    def enforceable(tool: Tool) -> Tool:
        for level in (0, 1, 2):
            if written > 3 * LONGEST:
                break
            try:
                compiled([_relaxed(tool, level)])
                return _relaxed(tool, level)
            except ValueError as error:
                if tool.strict:
                    raise InvalidArgument(
                        f"a strict tool's schema cannot be enforced: {tool.name!r:.80}: {error}"
                    ) from None
        return _relaxed(tool, 3 * (not tool.strict))

    offered = list(tools.callable.values())
    for choose in (
        lambda t: _relaxed(t, 0),
        enforceable,
        lambda t: _relaxed(t, 3 * (not t.strict)),
    ):
        try:
            return compiled(list(map(choose, offered)))
        except ValueError as error:
            if isinstance(error, InvalidArgument):
                raise
            reason = error
    raise InvalidArgument(f"the tools cannot be used: {reason}")

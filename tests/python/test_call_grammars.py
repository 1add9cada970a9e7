"""A grammar allows the valid calls of each syntax, and what it allows fits the schema."""

import ast
import random
from functools import partial
from pathlib import Path

import jsonschema
import llguidance
import pydantic
import pytest

import anybit
from answers import TWO_CALLS, WEATHER, read, read_at_every_cut, thinking_of
from anybit.text.dialect.grammar import compile_calls
from anybit.text.dialect.syntaxes import SYNTAXES, markers_of
from anybit.text.dialect.tools import Tool, Tools
from anybit.text.masks import compile_grammar
from checkpoints import byte_tokenizer


class Stop(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=3)
    next: "Stop | None" = None


TRIP = {
    "type": "object",
    "properties": {
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "code": {"type": "string", "pattern": "^[A-C]{2}$"},
        "note": {"anyOf": [{"type": "string", "maxLength": 9}, {"type": "null"}]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "maxItems": 2},
        "again": {"$ref": "#/properties/days"},
        "exact": {"type": "boolean"},
    },
    "required": ["code", "days"],
    "$defs": Stop.model_json_schema()["$defs"],
}
VALID = {
    "exact": True,
    "stops": [{"name": "a", "next": None}],
    "note": '<a>\n"',
    "code": "AB",
    "days": 3,
}


class Grammar:
    def __init__(self, family, tools, *, special=True):
        self.syntax, self.tools = SYNTAXES[family], tools
        self.thinking = thinking_of(family)
        self.tokenizer = byte_tokenizer()
        markers = [one for one in markers_of(self.syntax) if special and "DSML" not in one]
        self.tokenizer.add_special_tokens(["<end>", *markers])
        ids = {marker: self.tokenizer.token_to_id(marker) for marker in markers}
        vocabulary = llguidance.LLTokenizer(self.tokenizer.to_str(), eos_token=256)
        compile_lark = partial(compile_grammar, vocabulary)
        self.compiled = compile_calls(self.syntax, tools, ids, compile_lark, alone=True)

    def allows(self, text):
        matcher = self.compiled.deep_copy()
        return matcher.consume_tokens(self.tokenizer.encode(text).ids) and matcher.is_accepting()

    def allows_call(self, arguments):
        return self.allows(self.syntax.write([("f", arguments)]))

    def wander(self, choose):
        """A text of random tokens that it allows, which are all whole characters."""
        matcher, tokens = self.compiled.deep_copy(), []
        plain = self.tokenizer.encode("aABC19 \n\"'{}[]),:-_=<>/|").ids
        *exponents, digit = self.tokenizer.encode("eE1").ids  # 1e999 is no number.
        while not matcher.is_accepting():
            bits = int.from_bytes(matcher.compute_bitmask(), "little")
            allowed = [token for token in range(bits.bit_length()) if bits >> token & 1]
            few = [token for token in allowed if token in plain] if len(allowed) > 60 else allowed
            few = [token for token in few if token not in exponents or digit not in allowed]
            tokens.append(choose.choice(few + [t for t in allowed if t > 256]))
            assert matcher.consume_token(tokens[-1]), matcher.get_error()
        return self.tokenizer.decode(tokens, skip_special_tokens=False)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("family", SYNTAXES)
def test_what_a_family_writes_is_allowed(family, special):
    grammar, text = Grammar(family, WEATHER, special=special), TWO_CALLS[family]
    assert grammar.allows(text)
    for change in [("Rome", "Bonn"), ("city", "town"), ("weather", "whether")]:
        assert not grammar.allows(text.replace(*change))
    assert not Grammar(family, Tools(WEATHER.offered, parallel=False)).allows(text)


@pytest.mark.parametrize("family", SYNTAXES)
def test_arguments_come_in_any_order_and_fit_their_schemas(family):
    grammar = Grammar(family, Tools([Tool("f", "", TRIP, strict=True)]))
    assert grammar.allows_call(VALID)
    assert grammar.allows_call({"days": 1, "code": "CC", "note": None, "again": 9})
    assert not grammar.allows_call({"days": 1})
    assert grammar.allows(grammar.syntax.write([("f", VALID)]).replace("<a>", r"\u00e9"))
    for wrong in ({"days": 0}, {"code": "AD"}, {"exact": 1}, {"stops": [{}]}, {"other": 1}):
        assert not grammar.allows_call(VALID | wrong), wrong


@pytest.mark.parametrize("family", SYNTAXES)
def test_whatever_is_allowed_is_read_as_a_valid_call(family):
    grammar, choose = (
        Grammar(family, Tools([Tool("f", "", TRIP)], parallel=False)),
        random.Random(0),
    )
    for _ in range(25):
        text = grammar.wander(choose)
        ((name, arguments),) = read([text], grammar.syntax, grammar.tools, grammar.thinking)
        assert name == "f", text
        jsonschema.validate(arguments, TRIP)


class Awkward(pydantic.BaseModel):
    file: Path
    tags: set[str]
    count: int


@pytest.mark.parametrize("family", ["Hermes", "Gemma 4", "Qwen3-Coder and Qwen3.5", "LFM2"])
@pytest.mark.parametrize(
    "more",
    [
        {},
        {"pattern": "^(?!x).*$"},
        {"pattern": "("},
        {"$ref": "https://example.com/s"},
        {"$ref": "#/none"},
        {"type": "str"},
    ],
)
def test_what_cannot_be_enforced_is_relaxed_unless_the_tool_is_strict(family, more):
    schema = Awkward.model_json_schema()
    schema["properties"]["file"] |= more
    grammar = Grammar(family, Tools([Tool("f", "", schema), *WEATHER.offered]))
    arguments = {"file": "a/b", "tags": ["x"], "count": 1}
    assert grammar.allows_call(arguments)
    assert not grammar.allows(TWO_CALLS[family].replace("Rome", "Bonn"))
    assert not grammar.allows_call(arguments | {"count": "x"})
    assert not grammar.allows_call({"count": 1})
    if family == "Hermes":
        with pytest.raises(anybit.InvalidArgument, match=r"strict tool.*'f': .{9,200}$"):
            Grammar(family, Tools([Tool("f", "", schema, strict=True)]))


def test_a_choice_at_the_top_of_a_schema_and_many_tools():
    forms = [
        {"properties": {k: {"type": t}}, "required": [k]}
        for k, t in [("a", "integer"), ("b", "string")]
    ]
    for family in ("Hermes", "Gemma 4", "GLM"):
        grammar = Grammar(family, Tools([Tool("f", "", {"oneOf": forms})]))
        assert grammar.allows_call({"a": 1})
        assert grammar.allows_call({"b": "x"})
        assert not grammar.allows_call({"a": "x"})
    many = Grammar("Hermes", Tools([Tool(name, "", TRIP) for name in [*map(str, range(200)), "f"]]))
    assert many.allows_call(VALID)
    assert not many.allows_call({"days": 1})


def test_keywords_are_allowed_and_read_as_python_reads_them():
    kinds = {
        "text": "string",
        "exact": "boolean",
        "nothing": "null",
        "size": "number",
        "words": "array",
    }
    tools = Tools(
        [Tool("f", "", {"properties": {key: {"type": kind} for key, kind in kinds.items()}})]
    )
    call = r"""f(text='it\'s "a"\n\\d, (é\xa0\u00e9\b)', exact=True, nothing=None, """
    call += """size=-1.5, words=['a]', "b'", False, {"k": [1]}])"""
    wanted = {
        one.arg: ast.literal_eval(one.value) for one in ast.parse(call).body[0].value.keywords
    }
    for spelled in (call, call.replace("\\\\d", "\\d")):
        text = f"<|tool_call_start|>[{spelled}, f()]<|tool_call_end|>"
        assert Grammar("LFM2", tools).allows(text)
        assert read_at_every_cut(text, SYNTAXES["LFM2"], tools) == [("f", wanted), ("f", {})]

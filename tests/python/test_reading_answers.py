"""A model's text becomes the same reasoning, text and calls, however it is cut into pieces."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from answers import OSLO, TWO_CALLS, WEATHER, read, read_at_every_cut, thinking_of
from anybit.text.dialect import reasoning
from anybit.text.dialect.reader import Reader
from anybit.text.dialect.syntaxes import HERMES, SYNTAXES
from anybit.text.dialect.tools import Tool, Tools

XML, MISTRAL = SYNTAXES["Qwen3-Coder and Qwen3.5"], SYNTAXES["Mistral"]
IN_OSLO, IN_ROME = ("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})
ONE = f'<tool_call>{{"name": "weather", "arguments": {OSLO}}}</tool_call>'


@pytest.mark.parametrize("family", SYNTAXES)
def test_two_calls(family):
    found = read_at_every_cut(TWO_CALLS[family], SYNTAXES[family], thinking=thinking_of(family))
    assert found == [IN_OSLO, IN_ROME]


@pytest.mark.parametrize("family", SYNTAXES)
def test_a_call_that_is_cut_off_is_never_a_wrong_one(family):
    text = TWO_CALLS[family]
    for end in range(len(text)):
        found = read([text[:end]], SYNTAXES[family], thinking=thinking_of(family))
        calls = [part for part in found if part[0] != "text"]
        assert calls == [IN_OSLO, IN_ROME][: len(calls)]
        assert len(calls) < 2 or found == calls  # What closes a call is no text.


@pytest.mark.parametrize("family", SYNTAXES)
def test_a_long_argument_comes_while_it_is_written(family):
    tools = Tools([Tool("weather", "", {"properties": {"city": {"type": ["string", "null"]}}})])
    begun = TWO_CALLS[family].partition("Oslo")[0] + "a long text " * 9
    parts = Reader(thinking_of(family), SYNTAXES[family], tools).add(begun)
    found = [(part.name, part.text.count("long")) for part in parts if part.kind != "markup"]
    assert found == [("weather", 9)]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"<think>\nhm\n</think>\n\nSo.\n{ONE}", [("reasoning", "hm"), ("text", "So."), IN_OSLO]),
        (f"{ONE}\nThen:\n{ONE} Done.", [IN_OSLO, ("text", "Then:"), IN_OSLO, ("text", "Done.")]),
        (ONE.replace("Oslo", "</tool_call> }"), [("weather", {"city": "</tool_call> }"})]),
        (ONE[11:-12], [IN_OSLO]),
        (f"<think>hm\n{ONE}\n{ONE}\n", [("reasoning", "hm"), IN_OSLO, IN_OSLO]),
        (f"<think>As {ONE}?</think>{ONE}", [("reasoning", f"As {ONE}?"), IN_OSLO]),
        (
            "<think>In <tool_call> tags.</think>No.",
            [("reasoning", "In <tool_call> tags."), ("text", "No.")],
        ),
        ("<think>a <b </think", [("reasoning", "a <b </think")]),
    ],
)
def test_reasoning_text_and_calls(text, parts):
    assert read_at_every_cut(text, HERMES) == parts


@pytest.mark.parametrize(
    "text",
    [
        *(" a <tool <think> b \n", f"So\n{ONE[:-16]}", "<tool_call>[1]", "<thi"),
        *(
            '{"name": "Ada", "arguments": {}}',
            '{"name": "weather", "a": 1}',
            ONE.replace('"Oslo"', "NaN")[:-13],
        ),
    ],
)
def test_what_is_no_call_stays_text(text):
    assert read_at_every_cut(text, HERMES) == [("text", text)]


def test_drafts_in_the_reasoning_are_read_once():
    drafts = ONE * 3000 + "x"
    assert read([f"<think>{drafts}</think>{ONE}"], HERMES) == [("reasoning", drafts), IN_OSLO]


def test_other_ways_to_call():
    bare = TWO_CALLS["Qwen3-Coder and Qwen3.5"].replace("<tool_call>\n", "")
    assert read_at_every_cut(bare, XML) == [IN_OSLO, IN_ROME]
    assert read_at_every_cut(ONE, XML) == [IN_OSLO]
    assert read_at_every_cut(TWO_CALLS["FireFunction"], SYNTAXES["Phi-4-mini"]) == [
        IN_OSLO,
        IN_ROME,
    ]
    assert read_at_every_cut("[TOOL_CALLS]weather[ARGS]{}", MISTRAL) == [("weather", {})]
    single = Tools(WEATHER.offered, parallel=False)
    assert read_at_every_cut(ONE + ONE, HERMES, single) == [IN_OSLO]


def test_reasoning_between_special_tokens():
    wanted = [("reasoning", "hmm"), ("text", "Four.")]
    for text, thinking in [
        ("[THINK]hmm[/THINK]Four.", reasoning.MISTRAL),
        ("<|channel>thought\nhmm\n<channel|>Four.", reasoning.GEMMA),
        (
            "<|channel|>analysis<|message|>hmm<|end|><|start|>assistant<|channel|>final<|message|>Four.",
            reasoning.HARMONY,
        ),
    ]:
        assert read_at_every_cut(text, None, thinking=thinking) == wanted
        assert read_at_every_cut("and so on", None, thinking=thinking) == [("text", "and so on")]
    before = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    text = f"{before} to=functions.weather<|channel|>commentary json<|message|>{OSLO}"
    found = read_at_every_cut(text, SYNTAXES["gpt-oss"], thinking=reasoning.HARMONY)
    assert found == [("text", "Wait."), IN_OSLO]


def test_an_address_counts_only_where_a_message_begins():
    text = " to=self<|message|>Send to=me.<|eom|><|start|>assistant to=user<|message|>Set to=self."
    found = read_at_every_cut(text, None, thinking=reasoning.TO_SELF)
    assert found == [("reasoning", "Send to=me."), ("text", "Set to=self.")]


TEXT, LIST = {"type": "string"}, {"type": "array"}


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"anyOf": [TEXT, {"type": "null"}]}, "2025", "2025"),
        ({"anyOf": [TEXT, {"type": "null"}]}, "None", None),
        ({"anyOf": [TEXT, LIST]}, '["x"]', ["x"]),
        ({"anyOf": [TEXT, LIST]}, "[x", "[x"),
        ({"allOf": [{"$ref": "#/$defs/n"}]}, "3", 3),
        ({"type": "boolean"}, "True", True),
        ({"enum": ["1", 2]}, "2", 2),
        (TEXT, ' "a"\n<b>\n', ' "a"\n<b>\n'),
        ({"type": "object"}, '{"a": [1.5, "</parameter>"]}', {"a": [1.5, "</parameter>"]}),
    ],
)
@pytest.mark.parametrize("choice", [None, "oneOf"])
def test_an_argument_without_quotes_gets_a_type_that_its_schema_allows(
    schema, written, value, choice
):
    whole = {"properties": {"a": schema}}
    whole = {choice: [{"properties": {"b": TEXT}}, whole]} if choice else whole
    tools = Tools([Tool("f", "", whole | {"$defs": {"n": {"type": "integer"}}})])
    text = f"<tool_call>\n<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>"
    assert read_at_every_cut(text, XML, tools) == [("f", {"a": value})]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text('a"\\\n{:,é😀 '),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", min_size=1), inner),
    max_leaves=6,
)


@given(st.sampled_from(list(SYNTAXES)), st.dictionaries(st.text("ab_", min_size=1), VALUES))
def test_what_is_written_is_read_back(family, arguments):
    types = {key: TEXT if isinstance(value, str) else {} for key, value in arguments.items()}
    tools = Tools([Tool("f", "", {"properties": types})])
    text = SYNTAXES[family].write([("f", arguments)] * 2)
    for pieces in ([text], list(text)):
        found = read(pieces, SYNTAXES[family], tools, thinking_of(family))
        assert json.dumps(found) == json.dumps([("f", arguments)] * 2)

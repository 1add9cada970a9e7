"""What each family writes for the same two calls, and reading that in pieces."""
# ruff: noqa: RUF001

import json

from anybit.text.dialect.parts import settled
from anybit.text.dialect.reader import Reader
from anybit.text.dialect.reasoning import HARMONY, TAGS, TO_SELF
from anybit.text.dialect.tools import Tool, Tools

CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Rome"]}},
}
OSLO, ROME = '{"city": "Oslo"}', '{"city": "Rome"}'
WEATHER = Tools([Tool("weather", "", CITY)])
_OBJECT = '{"name": "weather", "arguments": {"city": "CITY"}}'
_DEEPSEEK = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_DSML = (
    '<｜DSML｜invoke name="weather">\n'
    '<｜DSML｜parameter name="city" string="true">CITY</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
)


def _two(call, between="", first="", last=""):
    return first + between.join(call.replace("CITY", city) for city in ("Oslo", "Rome")) + last


TWO_CALLS = {
    "gpt-oss": _two(
        '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"CITY"}',
        "<|end|><|start|>assistant",
    ),
    "Muse Glimmer": _two(
        ' to=weather<|message|><atem:function_calls>\n<atem:invoke name="weather">\n'
        '<atem:parameter name="city">CITY</atem:parameter>\n</atem:invoke>\n</atem:function_calls>',
        "<|eom|><|start|>assistant",
    ),
    "Nemotron Nano 2": _two(_OBJECT, ", ", "<TOOLCALL>[", "]</TOOLCALL>"),
    "LFM2": _two("weather(city='CITY')", ", ", "<|tool_call_start|>[", "]<|tool_call_end|>"),
    "Gemma 4": _two('<|tool_call>call:weather{city:<|"|>CITY<|"|>}<tool_call|>'),
    "Qwen3-Coder and Qwen3.5": _two(
        "<tool_call>\n<function=weather>\n<parameter=city>\nCITY\n</parameter>\n</function>\n"
        "</tool_call>",
        "\n",
    ),
    "GLM": _two("<tool_call>weather<arg_key>city</arg_key><arg_value>CITY</arg_value></tool_call>"),
    "Hermes": _two(f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n"),
    "Mistral": _two('[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "CITY"}'),
    "Mistral, before its 11th tokenizer": _two(_OBJECT, ", ", "[TOOL_CALLS] [", "]"),
    "DeepSeek R1 and V3": _two(
        '<｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{"city": "CITY"}\n```'
        "<｜tool▁call▁end｜>",
        "\n",
        *_DEEPSEEK,
    ),
    "DeepSeek V3.1": _two(
        '<｜tool▁call▁begin｜>weather<｜tool▁sep｜>{"city": "CITY"}<｜tool▁call▁end｜>',
        "",
        *_DEEPSEEK,
    ),
    "DeepSeek V3.2": _two(_DSML, "", "<｜DSML｜function_calls>\n", "</｜DSML｜function_calls>"),
    "DeepSeek V4": _two(_DSML, "", "<｜DSML｜tool_calls>\n", "</｜DSML｜tool_calls>"),
    "Phi-4-mini": _two(_OBJECT, ", ", "<|tool_call|>[", "]<|/tool_call|>"),
    "FireFunction": _two(_OBJECT, ", ", "functools[", "]"),
    "Apriel": _two(_OBJECT, ", ", "<tool_calls>[", "]</tool_calls>"),
    "Functionary 3.1": _two('<function=weather>{"city": "CITY"}</function>'),
    "Llama 3": _two(_OBJECT.replace("arguments", "parameters"), "; "),
}


def thinking_of(family):
    return {"gpt-oss": HARMONY, "Muse Glimmer": TO_SELF}.get(family, TAGS)


def read(pieces, syntax, tools=WEATHER, thinking=TAGS, **state):
    """The kind and the text of each part; for a call, its name and its arguments."""
    reader = Reader(thinking, syntax, tools, **state)
    parts = [part for piece in pieces for part in reader.add(piece)] + reader.add("", last=True)
    assert "".join(part.written for part in parts) == "".join(pieces)
    return [
        (part.name, json.loads(part.text)) if part.kind == "call" else (part.kind, part.text)
        for part in settled(parts)
    ]


def read_at_every_cut(text, *arguments, **options):
    whole = read([text], *arguments, **options)
    assert read(list(text), *arguments, **options) == whole
    for cut in range(len(text)):
        assert read([text[:cut], text[cut:]], *arguments, **options) == whole, cut
    return whole

"""Tool calls and reasoning, from models that say just what each family says."""

import json

import llguidance
import pytest

from anybit.server.call_grammar import grammar_of_calls
from anybit.server.parts import Splitter
from anybit.server.tools import HERMES, Tools, find_syntax
from anybit.text import reasoning
from checkpoints import byte_tokenizer
from command import anybit_command
from scripted import TEMPLATE, write_scripted
from serving import serve

SCHEMA = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Rome"]}},
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
OSLO, ROME = '{"city": "Oslo"}', '{"city": "Rome"}'
ONE, TWO = (f'{{"name": "weather", "arguments": {city}}}' for city in (OSLO, ROME))
#: What the template has, the special tokens, and the answer.
FAMILIES = {
    "qwen": (
        "<tool_call>",
        (),
        "<think>\nhm\n</think>\n\nWait."
        + "".join(f"\n<tool_call>\n{call}\n</tool_call>" for call in (ONE, TWO)),
    ),
    "llama": (
        '"parameters": ',
        ("<|python_tag|>",),
        f"{ONE}; {TWO}".replace("arguments", "parameters"),
    ),
    "mistral": ("[TOOL_CALLS]", ("[TOOL_CALLS]",), f"[TOOL_CALLS] [{ONE}, {TWO}]"),
    "mistral 11": (
        "[TOOL_CALLS][ARGS]",
        (),
        f"[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]weather[CALL_ID]abc[ARGS]{ROME}",
    ),
    "qwen 3.5": (
        "<tool_call> <function=",
        (),
        "\n".join(
            f"<tool_call>\n<function=weather>\n<parameter=city>\n{city}\n</parameter>\n</function>\n</tool_call>"
            for city in ("Oslo", "Rome")
        ),
    ),
    "gemma 4": (
        "<|tool_call>",
        ("<|tool_call>",),
        "".join(
            f'<|tool_call>call:weather{{city:<|"|>{city}<|"|>}}<tool_call|>'
            for city in ("Oslo", "Rome")
        ),
    ),
}


def scripted_family(folder, name):
    sign, special, text = FAMILIES[name]
    text = text.removeprefix(special[0]) if special else text
    pieces, rest = [*special], text
    while rest:  # Of growing lengths, so that no two are alike.
        pieces.append(rest[: len(pieces) + 2])
        rest = rest[len(pieces[-1]) :]
    return write_scripted(folder, {"1": pieces}, f"{{# {sign} #}}{TEMPLATE}", special)


@pytest.mark.parametrize("family", FAMILIES)
def test_two_calls_in_one_answer(tmp_path, family):
    ask = {"model": "any", "messages": [{"role": "user", "content": "1"}], "tools": TOOLS}
    with serve(scripted_family(tmp_path / "m", family)) as server:
        create = server.openai.chat.completions.create
        (whole,) = create(**ask).choices
        chunks = [chunk.choices[0] for chunk in create(**ask, stream=True)]
        (single,) = create(**ask, parallel_tool_calls=False).choices
        (forced,) = create(**ask, tool_choice="required", parallel_tool_calls=False).choices
        (plain,) = create(**ask, tool_choice="none").choices
    streamed = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
    assert [call.index for call in streamed] == [0, 1]
    for calls in (whole.message.tool_calls, streamed):
        assert [call.function.arguments for call in calls] == [OSLO, ROME]
        assert len({call.id for call in calls}) == 2
        assert (len(calls[0].id) == 9) == ("mistral" in family)
    assert whole.finish_reason == chunks[-1].finish_reason == "tool_calls"
    assert whole.message.content == ("Wait." if family == "qwen" else None)
    assert len(single.message.tool_calls) == 1
    assert [call.function.arguments in (OSLO, ROME) for call in forced.message.tool_calls] == [True]
    assert (plain.message.tool_calls, plain.finish_reason) == (None, "stop")


def test_reasoning_and_calls_in_the_other_protocols(tmp_path):
    with serve(scripted_family(tmp_path / "m", "qwen")) as server:
        tools = [{"name": "weather", "input_schema": SCHEMA}]
        ask = {"model": "any", "max_tokens": 99, "tools": tools}
        messages = [{"role": "user", "content": "1"}]
        with server.anthropic.messages.stream(**ask, messages=messages) as stream:
            message = stream.get_final_message()
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == ("hm", "Wait.", "tool_use")
        assert [call.input for call in calls] == [json.loads(OSLO), json.loads(ROME)]
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": "1"} for c in calls]
        messages += [{"role": "assistant", "content": message.content}]
        messages += [{"role": "user", "content": results}]
        assert len(server.anthropic.messages.create(**ask, messages=messages).content) == 4

        ask = {"model": "any", "tools": [{"type": "function"} | TOOLS[0]["function"]]}
        with server.openai.responses.stream(**ask, input="1") as stream:
            response = stream.get_final_response()
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == ("hm", "Wait.")
        assert [call.arguments for call in calls] == [OSLO, ROME]
        result = {"type": "function_call_output", "call_id": calls[0].call_id, "output": "1"}
        items = [*server.openai.responses.create(**ask, input="1").output, result]
        assert len(server.openai.responses.create(**ask, input=items).output) == 4


@pytest.mark.parametrize("opened", [False, True])
def test_a_model_may_reason_before_it_fits_a_schema(tmp_path, opened):
    tags = ("<think>", "</think>")
    model = write_scripted(tmp_path / "m", {"1": [tags[0], "hm", tags[1], "no json"]}, TEMPLATE)
    content = json.loads((model / "tokenizer.json").read_text())
    for tag in tags:
        added = {"id": content["model"]["vocab"][tag], "content": tag, "special": False}
        content["added_tokens"].append(content["added_tokens"][0] | added)
    (model / "tokenizer.json").write_text(json.dumps(content))
    (model / "chat_template.jinja").write_text(TEMPLATE + "<think>" * opened)
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    with serve(model) as server:
        made = server.openai.chat.completions.create(
            model="any", messages=[{"role": "user", "content": "1"}], response_format=form
        )
    assert made.choices[0].message.reasoning_content == "hm"
    assert made.choices[0].message.content in (OSLO, ROME)


def split(text, size, syntax=HERMES, **style):
    splitter, joined = Splitter(syntax, Tools([{"name": "weather"}]), thinking=False, **style), []
    parts = [part for i in range(0, len(text), size) for part in splitter.add(text[i : i + size])]
    for part in [*parts, *splitter.add("", last=True)]:
        if part.kind != "call" and joined and joined[-1][0] == part.kind:
            joined[-1] = (part.kind, joined[-1][1] + part.text)
        else:
            joined.append((part.kind, part.text))
    return joined


@pytest.mark.parametrize("size", [1, 2, 5, 999])
def test_the_parts_do_not_depend_on_the_cuts(size):
    for sign, _, text in FAMILIES.values():
        assert split(text, size, find_syntax(f"tools {sign}"))[-2:] == [
            ("call", OSLO),
            ("call", ROME),
        ]
    tricky = '{"name": "weather", "arguments": {"a": "</tool_call> }"}}'
    assert split(f"<tool_call>{tricky}</tool_call> Done.", size) == [
        ("call", '{"a": "</tool_call> }"}'),
        ("text", "Done."),
    ]
    two = f"<tool_call>{ONE}</tool_call>\nThen:\n<tool_call>{TWO}</tool_call>"
    assert split(two, size) == [("call", OSLO), ("text", "Then:"), ("call", ROME)]
    mistral = find_syntax("tools [TOOL_CALLS]")
    assert split(f"[TOOL_CALLS][{ONE}] Done.", size, mistral) == [("call", OSLO), ("text", "Done.")]
    assert split("<think>a <b </think", size) == [("reasoning", "a <b </think")]
    for text in (" a <tool <think> b \n", f"So\n<tool_call>\n{ONE[:-3]}", "<tool_call>[1]", "<thi"):
        assert split(text, size) == [("text", text)]
    llama = find_syntax('tools "parameters": ')
    assert split('{"name": "Ada"}', size, llama) == [("text", '{"name": "Ada"}')]


TYPED = {
    "type": "object",
    "properties": {
        "days": {"type": "integer"},
        "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "where": {"type": "object"},
        "city": {"$ref": "#/$defs/city"},
        "exact": {"type": "boolean"},
    },
    "required": ["city"],
    "$defs": SCHEMA["$defs"],
}
ARGUMENTS = {
    "days": 3,
    "zip": '12\n<a>: {"',
    "where": {"x": [1, "y"]},
    "city": "Oslo",
    "exact": True,
}
WRITTEN = {
    "qwen 3.5": "<tool_call>\n<function=weather>\n"
    + "".join(
        f"<parameter={key}>\n{value if type(value) is str else json.dumps(value)}\n</parameter>\n"
        for key, value in ARGUMENTS.items()
    )
    + "</function>\n</tool_call>",
    "gemma 4": '<|tool_call>call:weather{days:3,zip:<|"|>12\n<a>: {"<|"|>,where:{"x": [1, "y"]},'
    'city:<|"|>Oslo<|"|>,exact:true}<tool_call|>',
}


@pytest.mark.parametrize("family", WRITTEN)
def test_arguments_that_are_written_one_by_one_keep_their_types(family):
    syntax = find_syntax(f"tools {FAMILIES[family][0]}")
    tools, text = Tools([{"name": "weather", "parameters": TYPED}]), WRITTEN[family]
    bare = text.replace('{"x": [1, "y"]}', '{x:[1,<|"|>y<|"|>]}') if "gemma" in family else text
    for written in (text, bare, text.replace("\ntrue\n", "\nTrue\n")):
        (call,) = Splitter(syntax, tools, thinking=False).add(written, last=True)
        assert (call.name, json.loads(call.text)) == ("weather", ARGUMENTS)

    content = byte_tokenizer()
    vocabulary = llguidance.LLTokenizer(content.to_str(), eos_token=content.encode("\0").ids[0])
    grammar = llguidance.grammar_from("lark", grammar_of_calls(syntax, tools, {}))

    def fits(written):
        matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        return matcher.consume_tokens(content.encode(written).ids) and matcher.is_accepting()

    assert fits(text)
    assert not any(
        fits(text.replace(*change)) for change in [("Oslo", "Bonn"), ("3", "x"), ("city", "town")]
    )


HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
HARMONY_THOUGHT = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"


@pytest.mark.parametrize("size", [1, 3, 999])
def test_the_channels_of_gpt_oss_and_of_gemma(size):
    harmony = {"syntax": find_syntax("tools <|channel|>"), "style": reasoning.HARMONY}
    final = HARMONY_THOUGHT + "<|channel|>final<|message|>A <b"
    assert split(final, size, **harmony) == [("reasoning", "hm"), ("text", "A <b")]
    assert split("and so on", size, **harmony) == [("text", "and so on")]
    before = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    for header in (
        "<|channel|>commentary to=functions.weather <|constrain|>json",
        " to=functions.weather<|channel|>commentary json",
    ):
        text = f"{HARMONY_THOUGHT}{before}{header}<|message|>{OSLO}"
        assert split(text, size, **harmony) == [
            ("reasoning", "hm"),
            ("text", "Wait."),
            ("call", OSLO),
        ]
        assert split(text[:-2], size, **harmony)[-1] == ("text", "Wait." + OSLO[:-2])
    thought = "<|channel>thought\nhm\n<channel|>Yes."
    assert split(thought, size, style=reasoning.GEMMA) == [("reasoning", "hm"), ("text", "Yes.")]


def test_gpt_oss_reasons_before_a_schema_and_before_a_call(tmp_path):
    """After `<|message|>` this model ends a message, wherever a grammar lets it."""
    script = ["<|channel|>", "analysis", "<|message|>", "hm", "<|end|>", "<|start|>", "assistant"]
    template = "{# <|channel|> #}{{ reasoning_effort }}" + TEMPLATE
    model = write_scripted(tmp_path / "m", {"1": script}, template, HARMONY_MARKERS, end="<|call|>")
    ask = {"model": "any", "messages": [{"role": "user", "content": "1"}], "max_tokens": 200}
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    with serve(model) as server:
        create = server.openai.chat.completions.create
        shaped = create(**ask, response_format=form).choices[0].message
        called = create(**ask, tools=TOOLS, tool_choice="required").choices[0].message
        longer = create(**ask, reasoning_effort="high").usage.prompt_tokens
    assert (shaped.reasoning_content, shaped.content in (OSLO, ROME)) == ("hm", True)
    assert (called.reasoning_content, called.content) == ("hm", None)
    assert [call.function.arguments in (OSLO, ROME) for call in called.tool_calls] == [True]
    assert longer == len("high1")
    shown = anybit_command("run", model, "1")
    assert (shown.stdout, shown.stderr[:2]) == (b"\n", b"hm")

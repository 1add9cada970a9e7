"""Tool calls and reasoning, from models that say just what each family says."""

import json

import pytest

from anybit.server.parts import Splitter
from anybit.server.tools import HERMES, Tools, find_syntax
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


def split(text, size, syntax=HERMES):
    splitter, joined = Splitter(syntax, Tools([{"name": "weather"}]), thinking=False), []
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

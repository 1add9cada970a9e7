"""Tool calls and reasoning, from models that say just what each family says."""

import json

import pytest

import anybit
from answers import CITY as SCHEMA
from answers import OSLO, ROME, TWO_CALLS
from command import anybit_command, anybit_json
from scripted import TEMPLATE, in_pieces, write_scripted
from serving import CHAT, HI, serve

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
#: What the template has, the special tokens, and the answer.
FAMILIES = {
    "qwen": ("<tool_call>", (), "<think>\nhm\n</think>\n\nWait.\n" + TWO_CALLS["Hermes"]),
    "llama": ('"parameters": ', ("<|python_tag|>",), TWO_CALLS["Llama 3"]),
    "mistral": ("[TOOL_CALLS]", ("[TOOL_CALLS]",), TWO_CALLS["Mistral, before its 11th tokenizer"]),
    "mistral 11": ("[TOOL_CALLS][ARGS]", (), TWO_CALLS["Mistral"]),
    "qwen 3.5": ("<tool_call> <function=", (), TWO_CALLS["Qwen3-Coder and Qwen3.5"]),
    "gemma 4": ("<|tool_call>", (), TWO_CALLS["Gemma 4"]),
    "phi": ("<|tool|>", ("<|tool_call|>",), TWO_CALLS["Phi-4-mini"]),
}


def scripted_family(folder, name, text=None):
    sign, special, usual = FAMILIES[name]
    pieces = [*special, *in_pieces((text or usual).removeprefix("".join(special)))]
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
    assert [(call.index, call.function.name) for call in streamed if call.id] == [
        (0, "weather"),
        (1, "weather"),
    ]
    pieces = [[call.function.arguments for call in streamed if call.index == i] for i in (0, 1)]
    assert list(map("".join, pieces)) == [OSLO, ROME]
    assert len(pieces[0]) > 1
    assert [call.function.arguments for call in whole.message.tool_calls] == [OSLO, ROME]
    assert len({call.id for call in whole.message.tool_calls}) == 2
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


HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")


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


def test_a_call_that_a_model_begins_is_held_to_the_schema(tmp_path):
    wrong = TWO_CALLS["Hermes"].replace("weather", "whether").replace("Oslo", "Bonn")
    model = anybit.load(scripted_family(tmp_path / "m", "qwen", f"Wait.\n{wrong}"))
    answer = model.generate("1", tools=TOOLS)
    assert answer.finish() == "Wait."
    ((_, name, arguments),) = answer.tool_calls
    assert (name, json.dumps(arguments) in (OSLO, ROME)) == ("weather", True)


def test_a_call_that_is_cut_off_is_text_unless_it_has_been_streamed(tmp_path):
    ask = HI | {"tools": TOOLS, "max_tokens": 11}
    with serve(scripted_family(tmp_path / "m", "qwen")) as server:
        (whole,) = server.http.post(CHAT, json=ask).json()["choices"]
        *_, call, last = (event["choices"][0] for event in server.events(CHAT, ask))
        ask = {"input": "1", "tools": TOOLS, "max_tokens": 11}
        response = server.events("/v1/responses", ask)[-1]["response"]
    assert whole["message"]["content"].startswith('Wait.\n<tool_call>\n{"name": "weather"')
    assert "tool_calls" not in whole["message"]
    assert OSLO.startswith(call["delta"]["tool_calls"][0]["function"]["arguments"])
    assert whole["finish_reason"] == last["finish_reason"] == "length"
    answer = anybit.load(tmp_path / "m").generate("1", tools=TOOLS, max_tokens=11)
    assert answer.finish().endswith(whole["message"]["content"])
    assert (response["status"], response["output"][-1]["status"]) == ("incomplete", "incomplete")


def test_tools_with_a_schema_give_a_call_or_text_that_fits(tmp_path):
    scripts = {"1": in_pieces(TWO_CALLS["Hermes"]), "2": ['{"ok"', ": true}"], "3": ["No JSON."]}
    scripts["4"] = ["I will call.", "\n\n" + TWO_CALLS["Hermes"]]
    model = anybit.load(write_scripted(tmp_path / "m", scripts, "{# <tool_call> #}" + TEMPLATE))
    schema = {"type": "object", "properties": {"ok": {"const": True}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    called, shaped, prose, announced = model.generate_many(
        list(scripts), tools=TOOLS, schema=schema
    )
    for answer in (called, announced):
        assert [call.arguments["city"] for call in answer.tool_calls] == ["Oslo", "Rome"]
    for answer in (shaped, prose):
        assert (answer.text, answer.tool_calls) == ('{"ok": true}', [])
    assert (shaped.reasoning, prose.reasoning) == ("", "No JSON.")
    assert (announced.reasoning, announced.text) == ("I will call.", "")
    assert model.generate("3", tools=TOOLS, schema=schema).finish() == '{"ok": true}'
    assert json.dumps(schema) in model.tokenizer.decode(shaped.prompt)


def test_tools_in_python_and_on_the_command_line(tmp_path):
    folder = scripted_family(tmp_path / "m", "qwen")
    model = anybit.load(folder)
    answer = model.generate("1", tools=[TOOLS[0]["function"]])
    assert answer.finish() == "<think>\nhm\n</think>\n\nWait."
    assert (answer.reasoning, answer.message["content"]) == ("hm", "Wait.")
    assert [call[1:] for call in answer.tool_calls] == [
        ("weather", json.loads(c)) for c in (OSLO, ROME)
    ]
    again = model.generate([answer.message], tools=TOOLS, tool_choice="weather")
    again.finish()
    assert len(again.tool_calls) == 1
    assert TWO_CALLS["Hermes"] in model.tokenizer.decode(again.prompt)

    (tmp_path / "tools.json").write_text(json.dumps(TOOLS), "utf-8-sig")
    flags = ("--tools", tmp_path / "tools.json")
    lines = anybit_command("run", folder, "1", *flags).stdout.decode().splitlines()
    assert [json.loads(line)["arguments"]["city"] for line in lines[-2:]] == ["Oslo", "Rome"]
    assert len(anybit_json("run", folder, "1", *flags)["message"]["tool_calls"]) == 2
    typed = f"1\nrain\nsun\n/save {tmp_path}/chat.json\n".encode()
    assert anybit_command("chat", folder, *flags, stdin=typed).returncode == 0
    _, calling, *results, _ = json.loads((tmp_path / "chat.json").read_text())["messages"]
    assert [(one["tool_call_id"], one["content"]) for one in results] == [
        (call["id"], text)
        for call, text in zip(calling["tool_calls"], ("rain", "sun"), strict=True)
    ]


@pytest.mark.parametrize("held", [{"tool_choice": "required"}, {"schema": SCHEMA}, {}])
def test_an_answer_with_tools_has_the_same_bits_in_a_crowd(smollm, held):
    model = anybit.load(smollm)
    options = {"tools": TOOLS, "temperature": 1, "seed": 0, "max_tokens": 30, "logprobs": 1} | held
    prompts = ["Is it warm in Oslo?", "Call weather for Rome.", "Hi"]
    for prompt, together in zip(prompts, model.generate_many(prompts, **options), strict=True):
        alone = model.generate(prompt, speculate=False, **options)
        assert (alone.finish(), alone.logprobs) == (together.text, together.logprobs)

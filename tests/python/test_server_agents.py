"""What agents send, and what they wait for."""

import json
import re

import openai
import pytest

from agents import CLIENTS, converse, write_agent
from anybit.protocols.memory import Memory, Store
from anybit.text.dialect.reasoning import TAGS
from anybit.text.dialect.syntaxes import HERMES
from scripted import TEMPLATE, in_pieces, write_scripted
from serving import CHAT, ENDLESS, HI, connection, serve

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
PATCH = '*** Begin Patch\n+é "😀"\n'
CALLS = {
    "2": ("apply_patch", {"input": PATCH}),
    "3": ("mcp.find", {"text": "x"}),
    "4": ("shell", {"commands": ["ls"]}),
}
CODEX_TOOLS = [
    {"type": "web_search", "external_web_access": False},
    {
        "type": "custom",
        "name": "apply_patch",
        "format": {"type": "grammar", "definition": "start: PATCH"},
    },
    {
        "type": "namespace",
        "name": "mcp",
        "description": "A server.",
        "tools": [{"type": "function", "name": "find"}],
    },
    {"type": "shell"},
]
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aGk="}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    scripts = {"1": ["red", " green"]}
    for key, (name, arguments) in CALLS.items():
        call = f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
        scripts[key] = in_pieces(call) if key == "2" else [call]
    folder = tmp_path_factory.mktemp("scripted") / "m"
    model = write_scripted(folder, scripts, "{# <tool_call> #}" + TEMPLATE)
    with serve(model, "--api-key", "key", "--api-key", "other") as started:
        started.http.headers["x-api-key"] = "key"
        yield started


def test_codexs_tools_are_called_in_their_own_forms(server):
    ask = {"model": "any", "tools": CODEX_TOOLS}
    with server.openai.responses.stream(**ask, input="2") as stream:
        deltas = [e.delta for e in stream if e.type == "response.custom_tool_call_input.delta"]
        (custom,) = stream.get_final_response().output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert ("".join(deltas), len(set(deltas)) > 2) == (PATCH, True)
    (found,) = server.openai.responses.create(**ask, input="3").output
    assert (found.namespace, found.name, found.arguments) == ("mcp", "find", '{"text": "x"}')
    (shell,) = server.openai.responses.create(**ask, input="4").output
    assert (shell.type, shell.action.commands) == ("shell_call", ["ls"])

    history = [
        {"type": "web_search_call", "id": "ws", "action": {"type": "search", "query": "cats"}}
    ]
    for call, output in [(custom, "patched"), (found, "found"), (shell, [{"stdout": "a.txt"}])]:
        result = {"type": f"{call.type}_output", "call_id": call.call_id, "output": output}
        history += [call.model_dump(exclude_none=True), result]
    prompt = server.prompt(ask | {"input": history}, f"{RESPONSES}/apply-template")
    order = "start: PATCH.*A server.*cats.*Begin Patch.*patched.*mcp.find.*found.*ls.*a.txt"
    assert re.search(order, prompt, re.DOTALL)
    assert "external_web_access" not in prompt


def test_allowed_tools_stay_in_the_prompt_and_only_they_are_called(server):
    tools = [{"type": "function", "function": {"name": name}} for name in ("shell", "other")]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    ask = {"messages": [{"role": "user", "content": "3"}], "tools": tools}
    assert server.prompt(ask | {"tool_choice": allowed}) == server.prompt(ask)
    message = server.http.post(CHAT, json=ask | {"tool_choice": allowed}).json()["choices"][0][
        "message"
    ]
    assert [call["function"]["name"] for call in message["tool_calls"]] == ["other"]
    ask = {"input": "3", "tools": CODEX_TOOLS, "tool_choice": {"type": "web_search"}}
    assert "'web_search', a hosted tool" in server.http.post(RESPONSES, json=ask).text


def test_the_blocks_of_a_result(server):
    document = {"type": "document", "source": {"type": "text", "data": "A letter."}}
    blocks = [PICTURE, {"type": "tool_reference", "tool_name": "later"}, document]
    result = {"type": "tool_result", "tool_use_id": "t", "content": blocks, "is_error": True}
    ask = {
        "tools": [
            {
                "name": "later",
                "description": "Found late.",
                "input_schema": {},
                "defer_loading": True,
            }
        ],
        "messages": [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "t", "name": "s", "input": {}}],
            },
            {"role": "user", "content": [result]},
        ],
    }
    prompt = server.prompt(ask, f"{MESSAGES}/apply-template")
    assert re.search(r"Error: \[image left out.*Found late.*A letter", prompt, re.DOTALL)
    assert prompt.count("Found late") == 1
    refused = server.http.post(
        MESSAGES, json={"messages": [{"role": "user", "content": [PICTURE]}]}
    )
    assert re.fullmatch(r"image: the model reads only text.*", refused.json()["error"]["message"])


def test_what_a_request_repeats_or_nests_reaches_the_prompt_once(server):
    inner = {"type": "namespace", "name": "b", "tools": [{"type": "function", "name": "mcp__f"}]}
    found = {"type": "function", "name": "wait", "description": "Found."}
    searched = {"type": "tool_search_output", "tools": [found, found]}
    hosted = {"type": "mcp_call", "arguments": {"id": "Its id"}, "output": "<tool_call>"}
    ask = {
        "input": [searched, hosted],
        "tools": [{"type": "namespace", "name": "a", "tools": [inner]}],
    }
    ask["tool_choice"] = {"type": "allowed_tools", "mode": "required", "tools": [found]}
    prompt = server.prompt(ask, f"{RESPONSES}/apply-template")
    assert [prompt.count(text) for text in ("a.b.mcp__f", "Found.", "Its id", "<tool_call>")] == [
        1,
        1,
        1,
        0,
    ]
    assert server.http.post(RESPONSES, json=ask).json()["output"][0]["name"] == "wait"
    calling = {"role": "user", "content": "1", "tool_calls": [{"function": {"name": "f"}}]}
    assert "only an assistant" in server.http.post(CHAT, json={"messages": [calling]}).text


def test_a_prompt_past_the_context_in_each_protocols_words(server):
    long = [{"role": "user", "content": "x" * 100_001}]
    error = server.http.post(CHAT, json={"messages": long}).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith("This model's maximum context length is 100000 tokens.")
    error = server.http.post(MESSAGES, json={"messages": long}).json()["error"]
    assert error["message"].startswith("prompt is too long: 100001 tokens > 100000 maximum")
    assert server.http.post(RESPONSES, json={"input": long, "stream": True}).status_code == 400
    failed = server.events(RESPONSES, {"input": long}, headers={"originator": "codex_exec"})[-1]
    assert failed["type"] == "response.failed"
    assert failed["response"]["error"]["code"] == "context_length_exceeded"


def test_thousands_of_choices(server):
    made = server.http.post(CHAT, json=HI | {"choices": [*map(str, range(9000)), "red green"]})
    assert made.json()["choices"][0]["message"]["content"] == "red green"


def test_a_response_goes_on_from_an_earlier_one_of_its_scope(server):
    create = server.openai.responses.create
    first = create(model="any", instructions="Not kept.", input="First 1")
    second = create(model="any", input="Second 1", previous_response_id=first.id)
    ask = {"input": "Third", "previous_response_id": second.id}
    shown = f"{RESPONSES}/apply-template"
    assert server.prompt(ask, shown) == "First 1red greenSecond 1red greenThird"
    referring = {"input": [{"type": "item_reference", "id": first.output[0].id}]}
    assert server.prompt(referring, shown) == "red green"
    assert server.openai.responses.retrieve(second.id).output_text == "red green"

    unstored = create(model="any", input="1", store=False)
    for body, key in [
        *[(ask, "other"), (referring, "other"), (ask | {"cache_salt": "x"}, "key")],
        (ask | {"previous_response_id": unstored.id}, "key"),
    ]:
        refused = server.http.post(RESPONSES, json=body, headers={"x-api-key": key})
        assert refused.json()["error"]["code"] == "previous_response_not_found"
    assert (
        server.http.get(f"{RESPONSES}/{first.id}", headers={"x-api-key": "other"}).status_code
        == 404
    )
    salted = create(model="any", input="1", extra_body={"cache_salt": "x"})
    assert server.http.delete(f"{RESPONSES}/{salted.id}").status_code == 404
    assert server.http.delete(f"{RESPONSES}/{salted.id}?cache_salt=x").json()["deleted"]
    server.openai.responses.delete(first.id)
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        create(model="any", **ask)


def test_stored_responses_stay_within_their_memory_and_a_live_conversation_stays_whole():
    store = Store(100_000)
    own, other = Memory(store, "own"), Memory(store, "other")
    for i in range(40):
        own.keep(str(i), str(i - 1) if i else None, {"turn": i})
        other.keep(str(i), None, {"text": "x" * 20_000})
        assert sum(len(text) for _, text in store.entries.values()) < store.bytes <= 100_000
    assert own.turns("39") == [{"turn": i} for i in range(40)]
    assert (other.turns("0"), bool(other.turns("39"))) == (None, True)


def test_a_stream_is_not_silent_while_it_waits(tmp_path):
    asks = {
        CHAT: (HI, ": waiting"),
        MESSAGES: (HI, "event: ping"),
        RESPONSES: ({"input": "1"}, '"sequence_number": 2'),
    }
    with (
        serve(write_scripted(tmp_path / "m", {}), "--parallel", 1) as server,
        connection(server, ENDLESS),
    ):
        server.wait_until(running=1)
        streams = [
            server.http.send(
                server.http.build_request("POST", path, json=ask | {"stream": True}), stream=True
            )
            for path, (ask, _) in asks.items()
        ]
        for stream, (_, sign) in zip(streams, asks.values(), strict=True):
            assert any(sign in line for line in stream.iter_lines())
            stream.close()
        assert server.metrics()["anybit_running"] == 1


def test_the_log_has_a_line_for_each_request_and_never_its_text(tmp_path):
    secret = [{"role": "user", "content": "SECRET 1"}]
    template = "{{ raise_exception(messages[0].content) if refuse }}" + TEMPLATE
    with serve(write_scripted(tmp_path / "m", {"1": ["SECRET", " too"]}, template)) as server:
        for body in (
            {"messages": [{"role": "user", "content": "x" * 40}, *secret], "stream": True},
            {"messages": [{"role": "user", "content": "x" * 40}, *secret]},
            {"messages": secret, "temperature": "SECRET"},
            {"messages": secret, "regex": "(SECRET"},
            {"messages": secret, "chat_template_kwargs": {"refuse": True}},
            {"messages": secret, "tool_choice": {"function": {"name": "SECRET"}}},
            {"messages": [{"role": "user", "content": [{"type": "SECRET"}]}]},
        ):
            server.http.post(CHAT, json=body)
        server.http.post(RESPONSES, json={"input": "1", "metadata": {"SECRET": 1}})
        server.http.get("/health")
        server.http.get("/a%0Ab%1B")
    assert len(server.log) == 9
    assert "SECRET" not in "".join(server.log)
    figures = (
        r"200 \| prompt: 48 tokens, 32 reused, \d+/s \| output: 2 tokens, [\d.]+/s \| end_token"
    )
    assert re.search(f"POST {CHAT} {figures}", server.log[1])
    reasons = [
        "temperature: Input should be",
        "regex cannot be used",
        "template refuses",
        "tool_choice",
        "a block of the type",
    ]
    for line, reason in zip(server.log[2:7], reasons, strict=True):
        assert " 400 | " in line
        assert reason in line
    assert "GET /a\\nb\\x1b 404" in server.log[8]


#: It drops the reasoning of earlier turns, and lists the tools before the last user's message.
REWRITING = """{% set last = namespace(user=0) %}
{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}
{% endfor %}{% for m in messages %}{{ tools | tojson if loop.index == last.user }}<{{ m.role }}>
{%- if m.reasoning_content and loop.index > last.user %}<think>{{ m.reasoning_content }}</think>
{%- endif %}{{ m.content }}
{%- for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %};
{% endfor %}<assistant>"""


@pytest.mark.parametrize("kind", ["llama", "windowed", "hybrid"])
def test_a_turn_computes_only_what_is_new(tmp_path, kind):
    scripts = write_agent(tmp_path / "m", REWRITING, HERMES, TAGS, kind=kind)
    with serve(tmp_path / "m") as server:
        for client in CLIENTS:
            for computed, new in converse(server, client(), *scripts, turns=12):
                assert computed <= 1.1 * new + 32, client

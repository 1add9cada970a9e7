"""Ollama's API, through its own Python client."""

import json

import numpy as np
import ollama
import pytest

import anybit
from answers import CITY, OSLO, ROME, TWO_CALLS
from checkpoints import MINILM, SMOLLM
from scripted import TEMPLATE, in_pieces, write_scripted
from serving import serve

ONE = [{"role": "user", "content": "1"}]
#: The client drops most keywords of a tool's schema.
PLAIN = {"type": "object", "required": ["city"], "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PLAIN}}]


@pytest.fixture(scope="module")
def served():
    for name in (SMOLLM, MINILM):
        anybit.hub.resolve(name)
    with serve([SMOLLM, MINILM]) as server:
        yield ollama.Client(server.url), server


def test_options_give_pythons_tokens(served):
    client, _ = served
    model, question = anybit.load(SMOLLM), [{"role": "user", "content": "Name a fish."}]
    same = {"temperature": 0.9, "top_k": 30, "top_p": 0.9, "seed": 5, "stop": ["?"]}
    wanted = model.generate(question, max_tokens=24, repetition_penalty=1.3, logprobs=2, **same)
    wanted.finish()
    options = same | {"num_predict": 24, "repeat_penalty": 1.3, "num_ctx": 2, "num_gpu": 0}
    whole = client.chat(SMOLLM, question, options=options, logprobs=True, top_logprobs=2)
    *pieces, last = client.generate(SMOLLM, "Name a fish.", options=options, stream=True)
    assert whole.message.content == "".join(piece.response for piece in pieces) == wanted.text
    assert [one.logprob for one in whole.logprobs] == [one.logprob for one in wanted.logprobs]
    for end in (whole, last):
        assert (end.done, end.done_reason == "length") == (True, wanted.stop_reason == "max_tokens")
        assert (end.prompt_eval_count, end.eval_count) == (len(wanted.prompt), len(wanted.tokens))
        assert end.total_duration > end.eval_duration > 0
    assert not any(piece.done for piece in pieces)

    later = client.generate(SMOLLM, "Another.", context=last.context, options=options)
    turns = [*question, whole.message, {"role": "user", "content": "Another."}]
    assert later.response == client.chat(SMOLLM, turns, options=options).message.content
    raw = client.generate(SMOLLM, "1, 2,", raw=True, options={"temperature": 0, "num_predict": 4})
    assert raw.response == model.generate("1, 2,", raw=True, max_tokens=4).finish()


def test_format(served):
    client, _ = served
    options, prompt = {"temperature": 0, "num_predict": 200}, "Give a city in JSON."
    assert "city" in json.loads(
        client.generate(SMOLLM, prompt, format=CITY, options=options).response
    )
    assert client.generate(SMOLLM, prompt, format="json", options=options).response[0] == "{"


def test_embeddings(served):
    client, _ = served
    model, texts = anybit.load(MINILM), ["a fish", "a bicycle"]
    np.testing.assert_array_equal(client.embed(MINILM, texts).embeddings, model.embed(texts))
    np.testing.assert_array_equal(
        client.embeddings(MINILM, texts[0]).embedding, model.embed(texts[0], normalize=False)
    )
    assert len(client.embed(MINILM, texts[0], dimensions=8).embeddings[0]) == 8
    assert client.embed(MINILM, "").embeddings == []


def test_nothing_is_cut_or_left_out_in_silence(served):
    client, server = served
    long = "fish " * 9000
    assert len(client.embed(MINILM, long, truncate=True).embeddings) == 1
    refused = {
        "truncate": lambda: client.embed(MINILM, long),
        "context length": lambda: client.chat(SMOLLM, [{"role": "user", "content": long}]),
        "images": lambda: client.generate(SMOLLM, "Hi", images=[b"png"]),
        "template": lambda: client.generate(SMOLLM, "Hi", template="{{ .Prompt }}"),
        "context: ": lambda: client.generate(SMOLLM, "Hi", context=[1, 2]),
        "options.temperature": lambda: client.chat(SMOLLM, ONE, options={"temperature": -1}),
        "keep_alive": lambda: client.chat(SMOLLM, ONE, keep_alive="soon"),
        "generates no text": lambda: client.chat(MINILM, ONE),
    }
    for cause, ask in refused.items():
        with pytest.raises(ollama.ResponseError, match=rf"{cause}.*400"):
            ask()
    with pytest.raises(ollama.ResponseError, match=r"not found.*404"):
        client.show("llama3")
    lines = server.http.post("/api/generate", json={"prompt": "Hi", "options": {"num_predict": 2}})
    assert (lines.headers["content-type"], lines.text.count("\n")) == ("application/x-ndjson", 3)


def test_listing_loading_and_unloading(served):
    client, _ = served
    assert [model.model for model in client.list().models] == [SMOLLM, MINILM]
    client.generate(MINILM, keep_alive=0)
    assert client.show(MINILM).modelinfo["bert.context_length"] == 256
    shown = client.show(SMOLLM)
    assert (shown.details.family, shown.details.parameter_size) == ("llama", "135M")
    assert shown.modelinfo["llama.context_length"] == 8192
    assert (shown.capabilities, client.show(MINILM).capabilities) == (
        ["completion", "tools"],
        ["embedding"],
    )
    for name in (SMOLLM, MINILM):
        assert client.generate(name, keep_alive=0).done_reason == "unload"
    assert client.ps().models == []
    assert client.chat(SMOLLM, [], keep_alive="1h").done_reason == "load"
    assert [(model.model, model.size_vram) for model in client.ps().models] == [(SMOLLM, 0)]


def test_thinking_and_tools(tmp_path):
    answer = in_pieces("<think>\nhm\n</think>\n\nWait.\n" + TWO_CALLS["Hermes"])
    template = "{# <tool_call> <think> #}{{ enable_thinking }} {{ reasoning_effort }} " + TEMPLATE
    with serve(write_scripted(tmp_path / "m", {"1": answer}, template)) as server:
        client = ollama.Client(server.url)
        assert "thinking" in client.show("any").capabilities
        whole = client.chat("any", ONE, tools=TOOLS, think=True).message
        pieces = [chunk.message for chunk in client.chat("any", ONE, tools=TOOLS, stream=True)]
        for messages in ([whole], pieces):
            assert "".join(one.thinking or "" for one in messages) == "hm"
            assert "".join(one.content for one in messages) == "Wait."
            calls = [call.function for one in messages for call in one.tool_calls or ()]
            assert [call.arguments for call in calls] == [json.loads(OSLO), json.loads(ROME)]

        results = [{"role": "tool", "tool_name": "weather", "content": text} for text in ("x", "y")]
        ours = client.chat("any", [*ONE, whole, *results], tools=TOOLS, think="low")
        calls = [{"function": dict(call.function)} for call in whole.tool_calls]
        turns = [
            *ONE,
            {"role": "assistant", "content": "Wait.", "reasoning": "hm", "tool_calls": calls},
        ]
        turns += [{"role": "tool", "name": "weather", "content": text} for text in ("x", "y")]
        tools = [ollama.Tool(**TOOLS[0]).model_dump(exclude_none=True)]
        body = {"messages": turns, "tools": tools, "reasoning_effort": "low"}
        assert server.prompt(body).startswith("True low")
        assert ours.prompt_eval_count == server.http.post("/tokenize", json=body).json()["count"]

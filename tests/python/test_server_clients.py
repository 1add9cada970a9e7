"""`anybit serve` under the official clients, lm-eval and a browser."""

import json
import sys
from pathlib import Path

import anthropic
import pydantic
import pytest
import torch
from transformers import AutoTokenizer

from command import run
from oracle import load_oracle, oracle_logits
from serving import serve

HI = [{"role": "user", "content": "What is a computer?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


class Label(pydantic.BaseModel):
    urgent: bool


@pytest.fixture(scope="module")
def server(smollm):
    with serve(smollm, "--quant", "none", "--precision", "exact") as started:
        yield started


@pytest.fixture(scope="module")
def answer(smollm):
    """The first 12 tokens of transformers' greedy answer."""
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    given = tokenizer.apply_chat_template(HI, add_generation_prompt=True, return_tensors="pt")
    made = load_oracle(smollm).generate(**given, max_new_tokens=12, do_sample=False)
    return tokenizer.decode(made[0, -12:])


def valid(result):
    """The clients do not check what they get against their own types."""
    type(result).model_validate(result.model_dump(by_alias=True, warnings=False))
    return result


def test_chat_completions(server, answer):
    (model,) = map(valid, server.openai.models.list())
    ask = {"model": model.id, "messages": HI, "max_tokens": 12, "temperature": 0, "logprobs": True}
    whole = valid(server.openai.chat.completions.create(**ask, top_logprobs=2))
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (answer, "length")
    stream = server.openai.chat.completions.create(
        **ask, top_logprobs=2, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = map(valid, stream)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer
    scored = [c.choices[0].logprobs.content for c in chunks if c.choices[0].logprobs]
    assert [one for some in scored for one in some] == choice.logprobs.content
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert all(chunk.usage is None for chunk in chunks)


def test_several_choices_and_cached_tokens(server):
    messages = [{"role": "user", "content": "Tell me a story. " * 30}]
    ask = {"model": "any", "messages": messages, "max_tokens": 8, "seed": 1}
    three = server.openai.chat.completions.create(**ask, n=3)
    second = server.openai.chat.completions.create(**ask | {"seed": 2})
    assert second.choices[0].message == three.choices[1].message
    assert three.usage.prompt_tokens_details.cached_tokens == 0
    assert second.usage.prompt_tokens_details.cached_tokens >= 128
    with server.openai.chat.completions.stream(**ask, n=3, stop="zzz") as stream:
        texts = dict.fromkeys(range(3), "")
        for event in stream:
            for choice in event.chunk.choices if event.type == "chunk" else ():
                texts[choice.index] += choice.delta.content or ""
    assert list(texts.values()) == [choice.message.content for choice in three.choices]
    assert len(set(texts.values())) > 1


def test_completions_score_a_prompt(server, smollm):
    tokens = AutoTokenizer.from_pretrained(smollm)("The capital of France is Paris").input_ids
    expected = torch.as_tensor(oracle_logits(load_oracle(smollm), tokens)).log_softmax(-1)
    ask = {"model": "any", "echo": True, "logprobs": 1, "max_tokens": 0}
    (choice,) = server.openai.completions.create(prompt=tokens, **ask).choices
    assert choice.text == "".join(choice.logprobs.tokens) == "The capital of France is Paris"
    assert choice.logprobs.text_offset == [0, 3, 11, 14, 21, 24]
    wanted = [float(expected[i, token]) for i, token in enumerate(tokens[1:])]
    assert choice.logprobs.token_logprobs == pytest.approx([None, *wanted], abs=1e-3)
    both = server.openai.completions.create(prompt=["\n", choice.text], **ask)
    assert both.choices[1].logprobs == choice.logprobs
    (special,) = server.openai.completions.create(prompt="<|im_start|>user\nHi", **ask).choices
    assert special.logprobs.text_offset == [0, 12, 16, 17]
    # A harness drops the last entry, so an end token must have one too.
    ended = ask | {"max_tokens": 1, "logit_bias": {"2": 100}}
    (choice,) = server.openai.completions.create(prompt=tokens, **ended).choices
    assert (choice.logprobs.tokens[-2:], choice.finish_reason) == ([" Paris", "<|im_end|>"], "stop")


def test_responses(server, answer):
    ask = {"model": "any", "input": HI[0]["content"], "max_output_tokens": 12, "temperature": 0}
    whole = valid(server.openai.responses.create(**ask))
    assert (whole.output_text, whole.status) == (answer, "incomplete")
    events = list(map(valid, server.openai.responses.create(**ask, stream=True)))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == answer
    assert events[-1].response.output_text == answer
    after = valid(server.openai.responses.create(**ask, previous_response_id=whole.id))
    assert after.usage.input_tokens > whole.usage.total_tokens


def test_messages(server, answer):
    ask = {"model": "any", "messages": HI, "max_tokens": 12, "extra_body": {"temperature": 0}}
    whole = valid(server.anthropic.messages.create(**ask))
    assert (whole.content[0].text, whole.stop_reason) == (answer, "max_tokens")
    counted = server.anthropic.messages.count_tokens(model="any", messages=HI)
    assert counted.input_tokens == whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    with server.anthropic.messages.stream(**ask, stop_sequences=[" is "]) as stream:
        assert "".join(stream.text_stream) == answer.partition(" is ")[0]
        final = stream.get_final_message()
    assert (final.stop_reason, final.stop_sequence) == ("stop_sequence", " is ")
    begun = [*HI, {"role": "assistant", "content": "A computer"}]
    rest = server.anthropic.messages.create(**ask | {"messages": begun, "max_tokens": 10})
    assert "A computer" + rest.content[0].text == answer
    with pytest.raises(anthropic.BadRequestError) as refused:
        server.anthropic.messages.create(**ask | {"max_tokens": -2})
    assert refused.value.body["error"]["type"] == "invalid_request_error"


def test_structured_output_in_each_protocol(server):
    ask = {"model": "any", "extra_body": {"seed": 0}}
    parsed = [
        server.openai.chat.completions.parse(**ask, messages=HI, response_format=Label)
        .choices[0]
        .message.parsed,
        server.openai.responses.parse(**ask, input=HI, text_format=Label).output_parsed,
        server.anthropic.messages.parse(
            **ask, messages=HI, max_tokens=50, output_format=Label
        ).parsed_output,
    ]
    assert [type(label) for label in parsed] == [Label] * 3


def test_a_required_call_and_its_result_with_a_template_that_knows_no_tools(server):
    tools = [{"type": "function", "function": {"name": n, "parameters": CITY}} for n in ("a", "b")]
    ask = {"model": "any", "tools": tools, "temperature": 0}
    choice = {"type": "function", "function": {"name": "b"}}
    made = valid(server.openai.chat.completions.create(**ask, messages=HI, tool_choice=choice))
    (call,) = made.choices[0].message.tool_calls
    assert (call.function.name, made.choices[0].finish_reason) == ("b", "tool_calls")
    assert json.loads(call.function.arguments) in ({"city": "Oslo"}, {"city": "Rome"})
    result = {"role": "tool", "tool_call_id": call.id, "content": "It rains."}
    messages = [*HI, made.choices[0].message, result]
    after = server.openai.chat.completions.create(**ask, messages=messages, max_tokens=1)
    assert after.usage.prompt_tokens > made.usage.total_tokens


def test_lm_eval(server, smollm, tmp_path):
    rows = [
        {"question": "The capital of France is", "options": ["Paris", "a fish"], "right": 0},
        {"question": "One, two, three,", "options": ["banana bread", "four"], "right": 1},
    ]
    (tmp_path / "rows.json").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.json")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "options",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    settings = f"model={smollm},base_url={server.url}/v1/completions,tokenizer_backend=huggingface"
    run(
        Path(sys.executable).with_name("lm_eval"),
        *("--model", "local-completions", "--model_args", settings, "--batch_size", 2),
        *("--tasks", tmp_path / "local.yaml", "--log_samples", "--output_path", tmp_path / "out"),
        HF_HUB_OFFLINE="1",
        HF_DATASETS_CACHE=str(tmp_path / "datasets"),
    )
    (samples,) = tmp_path.glob("out/*/samples_*.jsonl")
    oracle, tokenizer = load_oracle(smollm), AutoTokenizer.from_pretrained(smollm)
    for row, sample in zip(rows, map(json.loads, samples.read_text().splitlines()), strict=True):
        assert sample["acc"] == 1
        start = len(tokenizer(row["question"]).input_ids)
        for option, (logprob, _) in zip(row["options"], sample["filtered_resps"], strict=True):
            tokens = tokenizer(f"{row['question']} {option}").input_ids
            scores = torch.as_tensor(oracle_logits(oracle, tokens)).log_softmax(-1)
            wanted = sum(float(scores[i - 1, tokens[i]]) for i in range(start, len(tokens)))
            assert float(logprob) == pytest.approx(wanted, abs=1e-3)

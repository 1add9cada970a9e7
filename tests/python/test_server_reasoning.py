"""Reasoning stands apart from the answer, and has a budget."""

import pytest

import anybit
from command import anybit_command
from scripted import TEMPLATE, write_scripted
from serving import CHAT, HI, serve

SCRIPTS = {"1": ["[THINK]", "hmm", " so.", "[/THINK]", "Four", ". And", " more"]}
TAGS = ("[THINK]", "[/THINK]")
ENDLESS = [{"role": "user", "content": "2"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("scripted") / "m", SCRIPTS, TEMPLATE, TAGS)


@pytest.fixture(scope="module")
def server(model):
    with serve(model) as started:
        yield started


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    scripts = {"2": ["[THINK]", "on", " and on", "on"], "[/THINK]": ["Done."]}
    folder = tmp_path_factory.mktemp("endless") / "m"
    with serve(write_scripted(folder, scripts, TEMPLATE, TAGS)) as started:
        yield started


def test_mistrals_reasoning_stands_apart_everywhere(model, server):
    message = server.http.post(CHAT, json=HI).json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("hmm so.", "Four. And more")
    answer = anybit.load(model).generate("1")
    assert (answer.finish(), answer.reasoning) == ("Four. And more", "hmm so.")
    shown = anybit_command("run", model, "1")
    assert (shown.stdout, shown.stderr[:8]) == (b"Four. And more\n", b"hmm so.\n")


def test_only_the_answer_is_stopped_and_scored(model, server):
    ask = HI | {"stop": ".", "logprobs": True}
    (choice,) = server.http.post(CHAT, json=ask).json()["choices"]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == (
        "hmm so.",
        "Four",
    )
    assert [one["token"] for one in choice["logprobs"]["content"]] == ["Four"]
    scored = (event["choices"][0]["logprobs"] for event in server.events(CHAT, ask))
    assert [one for some in scored if some for one in some["content"]] == choice["logprobs"][
        "content"
    ]
    answer = anybit.load(model).generate("1", stop="[/THINK]")
    assert (answer.finish(), answer.reasoning, answer.stop_reason) == ("", "hmm so.", "stop_string")


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"thinking_token_budget": 1}),
        (CHAT, {"reasoning_budget_tokens": 1}),
        (CHAT, {"reasoning": {"max_tokens": 1}}),
        (CHAT, {"reasoning_budget": 1, "choices": ["Four. And more"]}),
        ("/v1/messages", {"thinking": {"type": "enabled", "budget_tokens": 1}}),
    ],
)
def test_a_budget_ends_the_reasoning(server, path, fields):
    text = server.http.post(path, json=HI | fields).text
    assert '"hmm"' in text
    assert '"Four. And more"' in text


@pytest.mark.parametrize(
    ("path", "fields", "tokens"),
    [
        (CHAT, {"messages": ENDLESS, "reasoning_effort": "minimal"}, 256),
        (CHAT, {"messages": ENDLESS, "reasoning_effort": "none"}, 0),
        ("/v1/responses", {"input": "2", "reasoning": {"effort": "low"}}, 1024),
        ("/v1/messages", {"messages": ENDLESS, "output_config": {"effort": "low"}}, 1024),
        ("/v1/messages", {"messages": ENDLESS, "thinking": {"type": "disabled"}}, 0),
    ],
)
def test_an_effort_is_a_budget_if_the_template_knows_none(endless, path, fields, tokens):
    made = endless.http.post(path, json=fields | {"max_tokens": 2000})
    usage = made.json()["usage"]
    assert usage.get("output_tokens", usage.get("completion_tokens")) == tokens + 3
    assert '"Done."' in made.text


@pytest.mark.parametrize(("thought", "tokens"), [("hmm", 5), ("hmm\n", 4)])
def test_one_line_break_stands_before_a_forced_end_tag(tmp_path, thought, tokens):
    scripts = {"1": ["<think>", thought, " and", " so on"], "</think>": ["Done."]}
    folder = write_scripted(tmp_path / "m", scripts, TEMPLATE, ("<think>", "</think>"))
    with serve(folder) as server:
        made = server.http.post(CHAT, json=HI | {"thinking_token_budget": 1}).json()
    message = made["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("hmm", "Done.")
    assert made["usage"]["completion_tokens"] == tokens

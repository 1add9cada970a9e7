"""Requests that are drawn from the types of the `openai` and `anthropic` packages.

Each is answered in a form that the package's own types accept, with its texts in the prompt. Or
it is refused, by the name of something that is in it.
"""

import itertools
import json
import random
import re
import types
from typing import Annotated, Literal, Union, get_args, get_origin

import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent, message_create_params
from openai.types import chat, responses
from typing_extensions import (
    NotRequired,
    Required,
    get_type_hints,
    is_typeddict,
)

from answers import TWO_CALLS
from conversations import words_in
from scripted import TEMPLATE, choosing, write_scripted
from serving import serve

ANSWER = "<think>hm</think>Wait." + TWO_CALLS["Hermes"]
#: A request's type, the member with its conversation, and the types of its answer and its events.
PROTOCOLS = {
    "/v1/chat/completions": (
        chat.completion_create_params.CompletionCreateParamsBase,
        "messages",
        chat.ChatCompletion,
        chat.ChatCompletionChunk,
    ),
    "/v1/responses": (
        responses.response_create_params.ResponseCreateParamsBase,
        "input",
        responses.Response,
        responses.ResponseStreamEvent,
    ),
    "/v1/messages": (
        message_create_params.MessageCreateParamsBase,
        "messages",
        Message,
        RawMessageStreamEvent,
    ),
}
#: The members whose texts a model must be shown, unless they are within one of the second kind.
SHOWN = """content text output input arguments instructions system refusal stdout stderr query
    queries code diff commands command""".split()  # noqa: SIM905
NOT_SHOWN = """tools tool_choice prediction prompt citations annotations logprobs format metadata
    response_format pending_safety_checks environment""".split()  # noqa: SIM905
REASONS = "does not support|only text|lacks|no stored|cannot be|needs its schema|tool_choice.tools"
_HINTS = {}


def members_of(kind):
    if kind not in _HINTS:
        _HINTS[kind] = get_type_hints(kind, include_extras=True)
    return _HINTS[kind]


class Drawing:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self._words = itertools.count()

    def draw(self, kind, shown=False, *, hidden=False):
        origin, inner, choose = get_origin(kind), get_args(kind), self.random
        if origin in (Required, NotRequired, Annotated):
            return self.draw(inner[0], shown, hidden=hidden)
        if origin in (Union, types.UnionType):
            plain = [one for one in inner if not _is_model(one) and one is not type(None)]
            return self.draw(choose.choice(plain), shown, hidden=hidden)
        if origin is Literal:
            return choose.choice(inner)
        if origin is dict:
            return {"1": self.draw(inner[1], shown, hidden=hidden)}
        if origin and inner[0] is not bytes:
            return [self.draw(inner[0], shown, hidden=hidden) for _ in range(choose.randint(1, 2))]
        if is_typeddict(kind):
            return {
                name: self.member(kind, name, hidden=hidden)
                for name, own in members_of(kind).items()
                if get_origin(own) is Required or choose.random() < 0.4
            }
        if kind is object:
            return {"1": self.draw(str, shown, hidden=hidden)}
        if kind in (bool, int, float):
            return {bool: choose.random() < 0.5, int: 2, float: 0.5}[kind]
        return f"{'Word' if shown and not hidden else 'other'}{next(self._words)}"

    def member(self, kind, name, *, hidden=False):
        return self.draw(members_of(kind)[name], name in SHOWN, hidden=hidden or name in NOT_SHOWN)


def _is_model(kind):
    """The packages also take what they have answered, which has the same members."""
    if get_origin(kind) in (Annotated, Union):
        return _is_model(get_args(kind)[0])
    return isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)


def without_reasoning(value):
    """Whether that is shown is the template's choice."""
    if isinstance(value, list):
        return list(map(without_reasoning, value))
    if not isinstance(value, dict):
        return value
    return (
        {}
        if value.get("type") == "reasoning"
        else {k: without_reasoning(v) for k, v in value.items()}
    )


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted") / "m"
    write_scripted(folder, {"answer": [ANSWER]}, "{# <tool_call> #}." + TEMPLATE)
    with serve(folder) as server:
        yield server, choosing(folder, ANSWER) | {"max_tokens": 40}


@pytest.mark.parametrize("path", PROTOCOLS)
def test_a_request_is_answered_or_refused_by_name(served, path):
    (server, usual), answered = served, 0
    request, conversation, *answers = PROTOCOLS[path]
    whole, event = map(pydantic.TypeAdapter, answers)
    for seed, name in zip(range(500), itertools.cycle(members_of(request))):
        drawing = Drawing(seed)
        body = {one: drawing.member(request, one) for one in (conversation, "tools", name)}
        body = usual | body
        response = server.http.post(path, json=body)
        if response.status_code != 200:
            assert response.status_code == 400, response.text
            reason = response.json()["error"]["message"]
            names = set(re.findall(r'"(\w+)"', json.dumps(body))) - {
                conversation,
                "content",
                "text",
                "type",
            }
            assert names & set(re.findall(r"\w+", reason)), (reason, body)
            assert re.search(REASONS, reason), (reason, body)
            continue
        answered += 1
        whole.validate_python(response.json())
        for one in server.events(path, body):
            event.validate_python(one)
        prompt = server.prompt(body, re.sub("/v1/chat/completions", "", path) + "/apply-template")
        assert words_in(without_reasoning(body)) - words_in(prompt) == set(), (body, prompt)
    assert answered > 150

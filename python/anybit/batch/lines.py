"""From a line of the input to a line of the output."""

import hashlib
import json
from dataclasses import dataclass

from anybit._core import InvalidArgument
from anybit.files import parse_object
from anybit.server.answers import explain, whole_answer
from anybit.server.calls import CALLS
from anybit.server.guard import LARGEST_BODY
from anybit.server.service import Service
from anybit.server.tools import Json

ID_PREFIX = "batch_req_"


@dataclass(frozen=True)
class Line:
    #: From 1.
    number: int
    text: str
    #: The model's name, so that another model's answers are not taken for this one's.
    model: str

    @property
    def _digest(self) -> str:
        return hashlib.sha256(json.dumps([self.model, self.number, self.text]).encode()).hexdigest()

    @property
    def id(self) -> str:
        return ID_PREFIX + self._digest[:24]

    @property
    def seed(self) -> int:
        """For a request that has none, so that a job's answers are the same in each run."""
        return int(self._digest[-8:], 16)


def _plain_request(service: Service, given: Json) -> tuple[str, Json]:
    """A prompt is a user's message, as for `anybit run`."""
    opening = [{"role": "system", "content": given["system"]}] if "system" in given else []
    if isinstance(given.get("messages"), list):
        return "/v1/chat/completions", given | {"messages": opening + given["messages"]}
    if "prompt" not in given:
        raise InvalidArgument("a line must have a prompt, a list of messages, or a url and a body")
    templated = service.engine.model.tokenizer.has_chat_template and not given.get("raw")
    if not (templated and isinstance(given["prompt"], str)):
        return "/v1/completions", {"max_tokens": 256} | given
    if not given["prompt"].strip():
        raise InvalidArgument("the prompt is empty")
    messages = [*opening, {"role": "user", "content": given["prompt"]}]
    return "/v1/chat/completions", given | {"messages": messages}


def _request(service: Service, given: Json) -> tuple[str, Json]:
    if "body" not in given:
        return _plain_request(service, given)
    url, body = given.get("url"), given["body"]
    if not isinstance(url, str) or url not in CALLS or given.get("method", "POST") != "POST":
        raise InvalidArgument(f"a line must POST to one of these: {', '.join(CALLS)}")
    if not isinstance(body, dict):
        raise InvalidArgument("the body must be a JSON object")
    return url, body


async def answer(service: Service, line: Line) -> Json:
    """In the form of OpenAI's batch output. A plain line also gets its `text`."""
    result: Json = {"id": line.id, "custom_id": None, "line": line.number}
    try:
        if len(line.text) > LARGEST_BODY:
            raise InvalidArgument(f"the line is too long: the limit is {LARGEST_BODY:,} characters")
        if any("\udc80" <= character <= "\udcff" for character in set(line.text)):
            raise InvalidArgument("the line is not UTF-8 text")
        given = parse_object(line.text, f"line {line.number}")
        name = given.get("custom_id", given.get("id"))
        result["custom_id"] = name if isinstance(name, str | int) else None
        url, body = _request(service, given)
        seed = {"seed": line.seed} if body.get("seed") is None else {}
        made = await whole_answer(service, CALLS[url].model_validate(body | seed))
    except Exception as error:
        refusal = explain(error)
        reason = {"code": refusal.code or "invalid_request", "message": str(refusal)}
        return result | {"response": None, "error": reason}
    if "body" not in given:
        first = made["choices"][0]
        result["text"] = first["message"]["content"] if "message" in first else first["text"]
    response = {"status_code": 200, "request_id": made.get("id", line.id), "body": made}
    return result | {"response": response, "error": None}

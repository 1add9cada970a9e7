"""From a line of the input to a line of the output."""

import hashlib
import json
from dataclasses import dataclass

from anybit._core import InvalidArgument
from anybit.host.service import Service
from anybit.llm.request import OverBudget
from anybit.protocols.call import Call
from anybit.protocols.limits import TOKEN_LIMITS
from anybit.protocols.routes import CALLS
from anybit.server.answers import check_items, explain, whole_answer
from anybit.server.guard import LARGEST_BODY
from anybit.system.files import parse_object
from anybit.text.dialect.tools import Json

ID_PREFIX = "batch_req_"
#: The codes of the errors that are no fault of the line's, so that the next run tries it again.
PASSING_ERRORS = ("out_of_memory", "server_error")


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


@dataclass(frozen=True)
class Line:
    #: From 1.
    number: int
    text: str

    @property
    def id(self) -> str:
        return ID_PREFIX + _digest(self.number, self.text)[:24]

    def unchecked_id(self, model: str) -> str:
        """What an output without fingerprints has for `id`, given its model's name."""
        return ID_PREFIX + _digest(model, self.number, self.text)[:24]

    @property
    def seed(self) -> int:
        """For a request that has none, so that a job's answers are the same in each run."""
        return int(_digest(self.number, self.text)[-8:], 16)


def _plain_request(service: Service, given: Json) -> tuple[str, Json]:
    """A prompt is a user's message, as for `anybit run`."""
    body = dict(given)
    system, raw = body.pop("system", None), body.pop("raw", False)
    if not isinstance(raw, bool):
        raise InvalidArgument(f"raw is {raw!r:.60}, but must be true or false")
    if isinstance(prompts := body.get("prompt"), list) and set(map(type, prompts)) != {int}:
        raise InvalidArgument("a line has one prompt, which is a string or a list of token ids")
    opening = [] if system is None else [{"role": "system", "content": system}]
    if "prompt" not in body and not isinstance(body.get("messages"), list):
        raise InvalidArgument("a line must have a prompt, a list of messages, or a url and a body")
    if "images" in body:
        raise InvalidArgument("a picture is a part of a message, with its data in an image_url")
    if "messages" in body and (raw or "prompt" in body):
        raise InvalidArgument("a line with messages cannot be raw, or have a prompt too")
    if "messages" in body:
        return "/v1/chat/completions", body | {"messages": opening + body["messages"]}
    templated = service.engine.model.tokenizer.has_chat_template
    if raw or not templated or not isinstance(body["prompt"], str):
        if system:
            raise InvalidArgument(
                "system needs the chat template, but this prompt is continued as it is: it is "
                "raw or token ids, or the model has no template"
            )
        limited = any(name in body for name in TOKEN_LIMITS)
        return "/v1/completions", body | ({} if limited else {"max_tokens": 256})
    if not body["prompt"].strip():
        raise InvalidArgument("the prompt is empty")
    messages = [*opening, {"role": "user", "content": body.pop("prompt")}]
    return "/v1/chat/completions", body | {"messages": messages}


def _request(service: Service, given: Json) -> tuple[str, Json]:
    if "body" not in given:
        return _plain_request(service, given)
    url, body = given.get("url"), given["body"]
    if not isinstance(url, str) or url not in CALLS or given.get("method", "POST") != "POST":
        raise InvalidArgument(f"a line must POST to one of these: {', '.join(CALLS)}")
    if not isinstance(body, dict):
        raise InvalidArgument("the body must be a JSON object")
    if reason := CALLS[url].misplaced(given):
        raise InvalidArgument(f"beside the body, {reason}")
    return url, body


async def answer(service: Service, line: Line) -> Json:
    """In the form of OpenAI's batch output. A plain line also gets its `text`."""
    result: Json = {"id": line.id, "custom_id": None, "line": line.number}
    result["fingerprint"] = service.fingerprint
    try:
        if len(line.text) > LARGEST_BODY:
            raise InvalidArgument(f"the line is too long: the limit is {LARGEST_BODY:,} characters")
        if any("\udc80" <= character <= "\udcff" for character in set(line.text)):
            raise InvalidArgument("the line is not UTF-8 text")
        check_items(line.text.encode(errors="replace"))
        given = parse_object(line.text, f"line {line.number}")
        given = {name: value for name, value in given.items() if value is not None}
        name = given.get("custom_id", given.get("id"))
        result["custom_id"] = name if isinstance(name, str | int) else None
        url, body = _request(service, given)
        seed = {"seed": line.seed} if body.get("seed") is None else {}
        call = CALLS[url].model_validate(body | seed)
        if isinstance(call, Call) and call.without_work():
            raise InvalidArgument("the prompt is empty")
        made = await whole_answer(service, call, "batch", uncut=True)
    except Exception as error:
        refusal = explain(error)
        code = "out_of_memory" if isinstance(error, OverBudget) else refusal.code
        reason = {"code": code or "invalid_request", "message": str(refusal)}
        return result | {"response": None, "error": reason}
    if "body" not in given:
        first = made["choices"][0]
        result["text"] = first["message"]["content"] if "message" in first else first["text"]
    response = {"status_code": 200, "request_id": made.get("id", line.id), "body": made}
    return result | {"response": response, "error": None}

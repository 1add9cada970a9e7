"""Reads a call, and sends its answer, whole or as a stream, for as long as its client listens.

What takes longer for a larger body or answer runs in a thread, and not on the event loop.
"""

import asyncio
import json
import traceback
from collections.abc import Iterator, Sequence
from typing import TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from anybit.llm.request import OverBudget
from anybit.server.errors import Refusal, refusal_for
from anybit.server.fields import Fields
from anybit.server.protocol import Call
from anybit.server.search import Search
from anybit.server.service import Reply, Service
from anybit.server.tools import Json
from anybit.system.terminal import tell

_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
#: Where the guard leaves, in a request's ASGI scope, its body and who has sent it.
BODY, SENDER = "anybit.body", "anybit.sender"
F = TypeVar("F", bound=Fields)


async def read_body(kind: type[F], scope: Scope) -> F:
    def read() -> F:
        try:
            content = json.loads(scope[BODY])
        except ValueError as error:
            raise Refusal(400, f"the body is not valid JSON: {error}") from None
        return kind.model_validate(content)

    return await asyncio.to_thread(read)


def _in_pieces(content: object, depth: int) -> Iterator[str]:
    """Its JSON, taken apart down to `depth`. `json.dumps` keeps the GIL until it returns."""
    if depth and isinstance(content, dict) and content:
        for i, (key, value) in enumerate(content.items()):
            yield f"{', ' if i else '{'}{json.dumps(key)}: "
            yield from _in_pieces(value, depth - 1)
        yield "}"
    elif depth and isinstance(content, list) and content and isinstance(content[0], dict):
        for i, item in enumerate(content):
            yield ", " if i else "["
            yield from _in_pieces(item, depth - 1 if len(content) < 256 else 0)
        yield "]"
    else:
        yield json.dumps(content)


async def _large_json(content: Json) -> str:
    return await asyncio.to_thread("".join, _in_pieces(content, depth=7))


def as_json(content: object, status: int = 200) -> Response:
    """In ASCII, since a client may send half a surrogate pair, and get it back."""
    return Response(json.dumps(content), status, media_type="application/json")


def refuse(path: str, refusal: Refusal) -> Response:
    form = refusal.for_anthropic if path.startswith("/v1/messages") else refusal.for_openai
    response = as_json(form(), refusal.status)
    if refusal.status in (429, 503):
        response.headers["retry-after"] = "1"
    return response


def explain(error: Exception) -> Refusal:
    if refusal := refusal_for(error):
        return refusal
    # The error's own text is left out, as it may quote a prompt.
    place = "".join(traceback.format_tb(error.__traceback__))
    tell(f"anybit: a bug: {type(error).__name__} in\n{place}", end="")
    return Refusal(500, f"a bug in anybit: {type(error).__name__}")


def _name(service: Service, call: Call) -> str:
    return service.adapter_for(call.model) or service.name


async def whole_answer(
    service: Service, call: Call | Search, sender: str, *, uncut: bool = False
) -> Json:
    """With `uncut`, it is an error if the memory budget ends an answer before the context does."""
    if isinstance(call, Search):
        found = await service.search(call.model, call.find)
        usage = {"prompt_tokens": found.tokens, "total_tokens": found.tokens}
        return await asyncio.to_thread(call.whole, found) | {"model": service.name, "usage": usage}
    async with service.answering(call.ask, (sender, call.cache_salt)) as replies:
        for reply in replies:
            await reply.finish()
            short = service.context_length < service.model.context_length
            if uncut and short and reply.generation.stop_reason == "context_full":
                raise OverBudget(
                    f"the memory budget limits the context length to {service.context_length}, "
                    "and the answer needs more"
                )
        return await asyncio.to_thread(call.whole, _name(service, call), replies)


class Answer(Response):
    def __init__(self, service: Service, kind: type[Call] | type[Search]) -> None:
        super().__init__()
        self._service = service
        self._kind = kind

    async def _stream(self, call: Call, replies: Sequence[Reply], send: Send) -> None:
        async def write(text: str, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        async def write_event(event: Json) -> None:
            name = f"event: {event['type']}\n" if call.names_events else ""
            data = await _large_json(event) if scored else json.dumps(event)
            await write(f"{name}data: {data}\n\n")
            await asyncio.sleep(0)  # Events that have piled up would keep the loop to themselves.

        scored = replies[0].generation.is_scored
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM})
        try:
            async for event in call.events(_name(self._service, call), replies):
                await write_event(event)
        except Exception as error:
            await write_event(call.error_event(explain(error)))
        await write("" if call.names_events else "data: [DONE]\n\n", more=False)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            call: Call | Search = await read_body(self._kind, scope)
            sender = scope[SENDER]
            if isinstance(call, Call) and call.stream:
                async with self._service.answering(call.ask, (sender, call.cache_salt)) as replies:
                    return await self._stream(call, replies, send)
            text = await _large_json(await whole_answer(self._service, call, sender))
            response = Response(text, media_type="application/json")
        except Exception as error:
            response = refuse(scope["path"], explain(error))
        return await response(scope, receive, send)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so all that can still be received is the client's leaving.
        tasks = [asyncio.ensure_future(w) for w in (self._answer(scope, receive, send), receive())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()

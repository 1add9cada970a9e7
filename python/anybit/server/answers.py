"""Sends the answer to a call, whole or as a stream, for as long as its client listens."""

import asyncio
import json
import traceback
from collections.abc import Sequence

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from anybit.server.errors import Refusal, refusal_for
from anybit.server.protocol import Call
from anybit.server.search import Search
from anybit.server.service import Reply, Service
from anybit.server.tools import Json
from anybit.terminal import tell

_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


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


async def whole_answer(service: Service, call: Call | Search) -> Json:
    if isinstance(call, Search):
        found = await service.search(call.model, call.find)
        usage = {"prompt_tokens": found.tokens, "total_tokens": found.tokens}
        return call.whole(found) | {"model": service.name, "usage": usage}
    async with service.answering(call.ask()) as replies:
        for reply in replies:
            await reply.finish()
        return await asyncio.to_thread(call.whole, _name(service, call), replies)


class Answer(Response):
    def __init__(self, service: Service, call: Call | Search) -> None:
        super().__init__()
        self._service = service
        self._call = call

    async def _stream(self, call: Call, replies: Sequence[Reply], send: Send) -> None:
        async def write(text: str, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        def framed(event: Json) -> str:
            name = f"event: {event['type']}\n" if call.names_events else ""
            return f"{name}data: {json.dumps(event)}\n\n"

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM})
        try:
            async for event in call.events(_name(self._service, call), replies):
                await write(framed(event))
        except Exception as error:
            await write(framed(call.error_event(explain(error))))
        await write("" if call.names_events else "data: [DONE]\n\n", more=False)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if isinstance(self._call, Call) and self._call.stream:
                async with self._service.answering(self._call.ask()) as replies:
                    return await self._stream(self._call, replies, send)
            response = as_json(await whole_answer(self._service, self._call))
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

"""Reads a call, and sends its answer, whole or as a stream, for as long as its client listens.

What takes longer for a larger body or answer runs in a thread, and not on the event loop.
"""

import asyncio
import contextlib
import json
import time
import traceback
from collections.abc import AsyncIterator, Iterator
from typing import TypeVar

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from anybit.host.scheduler import Scheduler
from anybit.host.service import Service
from anybit.llm.request import OverBudget
from anybit.protocols.call import Call, Streamed
from anybit.protocols.errors import Refusal, refusal_for
from anybit.protocols.fields import Fields, ForModel
from anybit.protocols.search import Search
from anybit.server.log import Entry
from anybit.system.terminal import tell
from anybit.text.chat_template import TooLong
from anybit.text.dialect.tools import Json

_EVENTS, _LINES = b"text/event-stream; charset=utf-8", b"application/x-ndjson"
#: Where a request's ASGI scope has its body, who has sent it, and its entry in the log.
BODY, SENDER, ENTRY = "anybit.body", "anybit.sender", "anybit.entry"
#: A stream is silent for no longer than this. Clients and proxies give up on one that is.
SILENT_SECONDS = 5
_MOST_ITEMS = 2**22
F = TypeVar("F", bound=Fields)


def check_items(text: bytes) -> None:
    """A large body must be large for its pictures. Many small values take far more to read."""
    if len(text) > _MOST_ITEMS and sum(map(text.count, b",[{")) > _MOST_ITEMS:
        raise Refusal(413, f"the body is too large: the limit is {_MOST_ITEMS:,} values")


async def read_body(kind: type[F], scope: Scope) -> F:
    def read() -> F:
        check_items(scope[BODY])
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


def refuse(scope: Scope, refusal: Refusal) -> Response:
    scope[ENTRY].refusal = refusal
    forms = {"/v1/messages": refusal.for_anthropic, "/api/": refusal.for_ollama}
    form = next((forms[p] for p in forms if scope["path"].startswith(p)), refusal.for_openai)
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
    service: Service,
    call: Call | Search,
    sender: str,
    entry: Entry | None = None,
    *,
    uncut: bool = False,
) -> Json:
    """With `uncut`, it is an error if the memory budget ends an answer before the context does."""
    entry = entry or Entry("", "")
    if isinstance(call, Search):
        found = await service.search(call.model, call.find)
        entry.tokens = found.tokens
        usage = {"prompt_tokens": found.tokens, "total_tokens": found.tokens}
        fingerprint = await asyncio.to_thread(lambda: service.system_fingerprint)
        rest = {"model": service.name, "system_fingerprint": fingerprint, "usage": usage}
        return await asyncio.to_thread(call.whole, found) | rest
    async with service.answering(call, sender) as replies:
        entry.generations = [reply.generation for reply in replies]
        for reply in replies:
            await reply.finish()
            short = service.context_length < service.model.context_length
            if uncut and short and reply.generation.stop_reason == "context_full":
                raise OverBudget(
                    f"the memory budget limits the context length to {service.context_length}, "
                    "and the answer needs more"
                )
        return await asyncio.to_thread(call.whole, _name(service, call), replies)


class Stream:
    """Server-sent events, or lines of JSON."""

    def __init__(self, call: Streamed, send: Send) -> None:
        self._call = call
        self._send = send
        self._count = 0
        self._last = time.monotonic()
        self._turn = asyncio.Lock()
        #: Until then, a failure can still have a status of its own.
        self.has_begun = False
        self._has_events = False

    async def _write(self, text: str, *, more: bool = True) -> None:
        self._last = time.monotonic()
        if not self.has_begun:
            self.has_begun = True
            kind = _LINES if self._call.streams_lines else _EVENTS
            headers = [(b"content-type", kind), (b"cache-control", b"no-cache")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": more})

    async def _write_event(self, event: Json, *, is_large: bool = False) -> None:
        async with self._turn:
            event, self._count = self._call.numbered(event, self._count), self._count + 1
            name = f"event: {event['type']}\n" if self._call.names_events else ""
            data = await _large_json(event) if is_large else json.dumps(event)
            await self._write(
                f"{data}\n" if self._call.streams_lines else f"{name}data: {data}\n\n"
            )
        await asyncio.sleep(0)  # Events that have piled up would keep the loop to themselves.

    async def keep_alive(self) -> None:
        """Also while the request waits for its model. Named events must not precede the first."""
        while True:
            await asyncio.sleep(self._last + SILENT_SECONDS - time.monotonic())
            if time.monotonic() >= self._last + SILENT_SECONDS:
                is_early = self._call.names_events and not self._has_events
                event = None if is_early else self._call.sign_of_life(self._call.model or "")
                await (self._write(": waiting\n\n") if event is None else self._write_event(event))

    async def send(self, events: AsyncIterator[Json], entry: Entry, *, is_large: bool) -> None:
        self._has_events = True
        await self._write("")
        try:
            async for event in events:
                await self._write_event(event, is_large=is_large)
        except Exception as error:
            entry.refusal = explain(error)
            for event in self._call.error_events(self._call.model or "", entry.refusal):
                await self._write_event(event)
        last = self._call.last_data
        await self._write(f"data: {last}\n\n" if last else "", more=False)


async def _failing(refusal: Refusal) -> AsyncIterator[Json]:
    raise refusal
    yield


class WhileListened(Response):
    """An answer whose work ends if its client leaves."""

    def __init__(self, models: Scheduler) -> None:
        super().__init__()
        self._models = models

    @contextlib.asynccontextmanager
    async def _service(self, call: ForModel, entry: Entry) -> AsyncIterator[Service]:
        async with self._models.using(call) as service:
            entry.model = None if self._models.offers.is_single else call.model
            yield service

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so all that can still be received is the client's leaving.
        tasks = [asyncio.ensure_future(w) for w in (self._answer(scope, receive, send), receive())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()


class Answer(WhileListened):
    def __init__(self, models: Scheduler, kind: type[Call] | type[Search]) -> None:
        super().__init__(models)
        self._kind = kind

    async def _stream(self, call: Call, scope: Scope, send: Send) -> None:
        entry, stream = scope[ENTRY], Stream(call, send)
        keeping_alive = asyncio.ensure_future(stream.keep_alive())
        try:
            async with (
                self._service(call, entry) as service,
                service.answering(call, scope[SENDER]) as replies,
            ):
                entry.generations = [reply.generation for reply in replies]
                events = call.events(_name(service, call), replies)
                await stream.send(events, entry, is_large=replies[0].generation.is_scored)
        except Exception as error:
            # Codex, which sends this header, knows of a full context only from a stream's event.
            for_codex = isinstance(error, TooLong) and "originator" in Headers(scope=scope)
            if not (stream.has_begun or for_codex):
                raise
            await stream.send(_failing(explain(error)), entry, is_large=False)
        finally:
            keeping_alive.cancel()

    async def _whole(self, call: Call | Search, scope: Scope) -> Json:
        only_loads = call.without_work() if isinstance(call, Call) else None
        if only_loads and call.keep_alive == 0:
            await self._models.stop(call)
            return only_loads
        async with self._service(call, scope[ENTRY]) as service:
            return only_loads or await whole_answer(service, call, scope[SENDER], scope[ENTRY])

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            call: Call | Search = await read_body(self._kind, scope)
            if isinstance(call, Call) and call.stream and not call.without_work():
                return await self._stream(call, scope, send)
            made = await self._whole(call, scope)
            response = Response(await _large_json(made), media_type="application/json")
        except Exception as error:
            response = refuse(scope, explain(error))
        return await response(scope, receive, send)

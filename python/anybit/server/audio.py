"""Reads a form with a recording, and sends its transcript."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Message, Receive, Scope, Send

from anybit.host.scheduler import Scheduler
from anybit.media.transcript import Transcript
from anybit.protocols.audio import Transcription, Translation
from anybit.protocols.errors import Refusal
from anybit.server.answers import (
    BODY,
    ENTRY,
    SENDER,
    Stream,
    WhileListened,
    as_json,
    explain,
    refuse,
)

AUDIO_CALLS = {"/v1/audio/transcriptions": Transcription, "/v1/audio/translations": Translation}


async def _read_form(scope: Scope) -> dict[str, Any]:
    async def body() -> Message:
        return {"type": "http.request", "body": bytes(scope[BODY])}

    fields: dict[str, Any] = {}
    try:
        async with Request(scope, body).form(max_files=1, max_fields=64) as form:
            for name, value in form.multi_items():
                given = value if isinstance(value, str) else await value.read()
                if name.endswith("[]"):
                    fields.setdefault(name[:-2], []).append(given)
                elif given != "":
                    fields[name] = given
    except Exception as error:
        raise Refusal(
            400, f"the body is no valid form: {getattr(error, 'detail', error)}"
        ) from None
    if not isinstance(fields.get("file"), bytes):
        raise Refusal(400, "file: send the recording itself, in multipart/form-data", "file")
    return fields


class Transcribing(WhileListened):
    def __init__(self, models: Scheduler, kind: type[Transcription]) -> None:
        super().__init__(models)
        self._kind = kind

    async def _stream(
        self, call: Transcription, growing: AsyncIterator[Transcript], scope: Scope, send: Send
    ) -> None:
        stream = Stream(call, send)
        keeping_alive = asyncio.ensure_future(stream.keep_alive())
        try:
            await stream.send(call.events(growing), scope[ENTRY], is_large=False)
        finally:
            keeping_alive.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        response: Response
        try:
            call = self._kind.model_validate(await _read_form(scope))
            async with (
                self._service(call, scope[ENTRY]) as service,
                aclosing(service.transcribe(call, scope[SENDER])) as growing,
            ):
                transcript = await anext(
                    growing
                )  # A file that is no sound gets a status of its own.
                if call.stream:
                    return await self._stream(call, growing, scope, send)
                async for _ in growing:
                    pass
            made = await asyncio.to_thread(call.whole, transcript)
            response = PlainTextResponse(made) if isinstance(made, str) else as_json(made)
        except Exception as error:
            response = refuse(scope, explain(error))
        return await response(scope, receive, send)

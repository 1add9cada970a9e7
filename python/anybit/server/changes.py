"""Ollama's routes that download and remove models, which the owner has to allow."""

import asyncio
import contextlib
import json
import threading
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request
from starlette.responses import Response, StreamingResponse

from anybit import hub
from anybit.host.scheduler import Scheduler
from anybit.hub import catalog, removal
from anybit.protocols.errors import Refusal
from anybit.server.answers import ENTRY, SILENT_SECONDS, as_json, explain, read_body
from anybit.server.guard import Access
from anybit.server.listings import Named
from anybit.text.dialect.tools import Json


class Pull(Named):
    stream: bool = True


async def _pulling(name: str) -> AsyncIterator[Json]:
    """If this is left, the download stops, and keeps what it has."""
    loop, left = asyncio.get_running_loop(), threading.Event()
    events = asyncio.Queue[Json | Exception]()

    def report(digest: str, done: int, total: int) -> None:
        if left.is_set():
            raise InterruptedError
        event = {"status": f"pulling {digest[:12]}", "digest": f"sha256:{digest}"}
        loop.call_soon_threadsafe(events.put_nowait, event | {"total": total, "completed": done})

    def pull() -> None:
        last: Json | Exception = {"status": "success"}
        try:
            hub.pull(name, report=report)
        except Exception as error:
            last = error
        if not left.is_set():
            loop.call_soon_threadsafe(events.put_nowait, last)

    # The loop's own threads are few, and answers need them.
    threading.Thread(target=pull, daemon=True).start()
    event: Json | Exception = {"status": "pulling manifest"}
    try:
        while isinstance(event, dict):
            yield event
            if event["status"] == "success":
                return
            with contextlib.suppress(asyncio.TimeoutError):
                event = await asyncio.wait_for(events.get(), SILENT_SECONDS)
        raise Refusal(400, str(explain(event)))
    finally:
        left.set()


def add_changes(app: FastAPI, models: Scheduler, access: Access) -> None:
    @app.post("/api/pull")
    async def pull(request: Request) -> Response:
        """Many apps pull a model only to be sure that it is there."""
        body = await read_body(Pull, request.scope)
        name = body.model or ""
        offers = await asyncio.to_thread(models.offers.all)
        here = [offers[one].named for one in catalog.matching(name, offers)]
        if here and not (access.may_pull and here[0].source == "hub"):
            return as_json({"status": "success"})
        if not access.may_pull:
            raise Refusal(
                403,
                f"{name!r:.80} is not served here, and this server downloads nothing; get it with "
                "`anybit pull`, or start the server with --allow-pull",
            )
        events = _pulling(here[0].name if len(here) == 1 else name)
        if not body.stream:
            return as_json([event async for event in events][-1])

        async def lines() -> AsyncIterator[str]:
            try:
                async for event in events:
                    yield json.dumps(event) + "\n"
            except Refusal as refusal:
                request.scope[ENTRY].refusal = refusal
                yield json.dumps(refusal.for_ollama()) + "\n"

        return StreamingResponse(lines(), media_type="application/x-ndjson")

    @app.delete("/api/delete")
    async def delete(request: Request) -> Response:
        body = await read_body(Named, request.scope)
        if not access.may_delete:
            raise Refusal(
                403,
                "this server removes no models; use `anybit rm`, or start it with --allow-delete",
            )
        offers = await asyncio.to_thread(models.offers.all)
        if not (names := catalog.matching(body.model or "", offers, loosely=False)):
            raise Refusal(404, f"no model is named {body.model!r:.80}", "model")
        if not (offer := offers[names[0]]).fault:
            await models.stop(body)
        await asyncio.to_thread(removal.remove, offer.named)
        await asyncio.to_thread(models.offers.all)
        return Response()
